"""What the simulator is told, as plain numbers. Times are nanoseconds unless named otherwise."""

from typing import NamedTuple

ROUND_ROBIN, LEAST_LOADED, RANDOM, POWER_OF_TWO, PREFIX_AWARE = range(5)  # router
SESSION_AFFINITY, APPROXIMATE_PREFIX, WEIGHTED_PREFIX = range(5, 8)
REMEMBERS_PROMPTS = (APPROXIMATE_PREFIX, WEIGHTED_PREFIX)
IN_TURN, FEWEST_REQUESTS, KV_PRESSURE = range(3)  # balancer: the choice among a replica's ranks
RUNNING_FIRST, DECODE_FIRST, SGLANG, TGI, WHOLE_BATCH = range(5)  # policy
FCFS, PRIORITY, SHORTEST_PROMPT, FAIR_SHARE, LONGEST_PREFIX = range(5)  # order of the queue
CHUNK, PROMPT, LIMIT = range(3)  # allocation: what a request gets blocks for when it is admitted
COLOCATED, PREFILL_POOL, DECODE_POOL = range(3)  # role
ALL_REQUESTS, WAITING_REQUESTS, KV_USE = range(3)  # metric: what an autoscaler watches

PERCENT = 100  # acceptance is held in hundredths of a token, so that it is exact


class Settings(NamedTuple):
    """One pool and its scheduler."""

    role: int
    replicas: int
    ranks: int  # of each, which step together. The scheduler's limits are for one.
    router: int
    # Of the approximate prefix router.
    cache_threshold: float
    balance_abs_threshold: int
    balance_rel_threshold: float
    tree_tokens: int  # that it remembers for each rank
    balancer: int
    max_queued: int  # on a rank
    max_concurrent: int  # on a replica
    policy: int
    order: int
    tenants: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    long_prefill_token_threshold: int
    chunked_prefill: bool
    reserve_full_isl: bool
    watermark_blocks: int
    allocation: int
    swap: float  # time to move a token's KV to or from the host; 0 to recompute instead
    overlap: bool  # async scheduling: the next batch is chosen while this one runs
    stages: int
    waits_for_tokens: bool  # whether the first stage waits for the last one's sampled tokens
    drafts: int
    acceptance: int  # tokens that a hundred verify steps emit
    # Of particular policies.
    batch_window: int
    last_arrival: int
    pad_prompts: bool
    mixed_chunk: bool
    prefills_apart: bool  # no rank decodes while another prefills
    new_token_ratio: float
    ignore_eos: bool
    waiting_served_ratio: float
    max_waiting_tokens: int
    # What is recorded.
    log_from: int  # steps that start in this stretch are logged
    log_until: int
    explain: bool
    fast_forward: bool
    keeps_sums: bool  # of the requests that decode steadily, as nothing needs them one by one
    runs_ahead: bool  # may deliver a decode early, as nothing from outside depends on it meanwhile


class Pricing(NamedTuple):
    """What `Rates` and the curve leave out, and the range that the profile covers."""

    token: float  # beyond the tabulated curve
    shared_token: float  # likewise, for what ranks do together
    window: int
    covered_tokens: int
    covered_sequences: int
    covered_kv_tokens: int


class FleetSettings(NamedTuple):
    """Who sends the requests, and what befalls the fleet."""

    samples: int  # consecutive requests that are samples of one prompt, and go to one replica
    timeout: int  # 0 for none
    failure: int  # when the main pool loses a replica
    frontend_ms: float
    frontend_token_ms: float
    frontend_sequence_ms: float


class Scaling(NamedTuple):
    """The main pool's autoscaling rule. The default is a fixed size."""

    floor: int = 0
    ceiling: int = 0
    metric: int = ALL_REQUESTS
    target: int = 0  # in thousandths
    origin: int = 0  # when the fleet starts
    startup: int = 0
    interval: int = 0
    cooldown: int = 0
