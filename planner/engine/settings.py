"""What the engine is told, as plain numbers."""

from typing import NamedTuple

ROUND_ROBIN, LEAST_LOADED = range(2)


class Settings(NamedTuple):
    replicas: int
    router: int
    max_num_seqs: int
    max_num_batched_tokens: int
    long_prefill_token_threshold: int
    block_size: int
    blocks: int  # usable ones
    watermark_blocks: int
    tokens_per_hash: int
    chunked_prefill: bool
    prefix_caching: bool
    reserve_full_isl: bool
    by_priority: bool
    overlap: bool  # async scheduling: the next batch is chosen while this one runs
    concurrency: int  # if not 0, a closed loop: each finish lets the next request arrive
    turnaround: int  # nanoseconds from that finish to the arrival
    keep_steps: bool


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
