"""What the engine is told, as plain numbers."""

from typing import NamedTuple

ROUND_ROBIN, LEAST_LOADED, RANDOM, POWER_OF_TWO, PREFIX_AWARE = range(5)  # router
RUNNING_FIRST, DECODE_FIRST, SGLANG, TGI, WHOLE_BATCH = range(5)  # policy
FCFS, PRIORITY, SHORTEST_PROMPT, FAIR_SHARE = range(4)  # order of the queue
CHUNK, PROMPT, LIMIT = range(3)  # allocation: what a request gets blocks for when it is admitted


class Settings(NamedTuple):
    replicas: int
    router: int
    samples: int  # consecutive requests that are samples of one prompt, and go to one replica
    max_queued: int
    max_concurrent: int
    policy: int
    order: int
    tenants: int
    max_num_seqs: int
    max_num_batched_tokens: int
    long_prefill_token_threshold: int
    block_size: int
    blocks: int  # usable ones
    watermark_blocks: int
    allocation: int
    swap: float  # nanoseconds to move a token's KV to or from the host; 0 to recompute instead
    tokens_per_hash: int
    chunked_prefill: bool
    prefix_caching: bool
    reserve_full_isl: bool
    overlap: bool  # async scheduling: the next batch is chosen while this one runs
    batch_window: int
    last_arrival: int
    pad_prompts: bool
    mixed_chunk: bool
    new_token_ratio: float
    waiting_served_ratio: float
    max_waiting_tokens: int
    concurrency: int  # if not 0, a closed loop: each finish lets the next request arrive
    turnaround: int  # nanoseconds from that finish to the arrival
    log_from: int  # steps that start in this stretch are logged
    log_until: int
    explain: bool
    fast_forward: bool


class Rates(NamedTuple):
    """The terms of `StepCost` in nanoseconds, and the range that its profile covers."""

    token: float  # beyond the tabulated curve
    sequence: float
    kv_token: float
    pair: float
    prefill: float
    window_kv_token: float
    window_pair: float
    host: float
    host_sequence: float
    window: int
    covered_tokens: int
    covered_sequences: int
    covered_kv_tokens: int
