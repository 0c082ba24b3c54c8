"""What a plan says of clients that wait, and of their caches."""

from typing import TypedDict


class WaitingClients(TypedDict):
    """Of the recommended fleet in a closed loop."""

    concurrency: int | None  # None if they follow the trace's sessions
    requests_per_s: float
    throughput_given_up: float | None  # the share, against an idle fleet
    default_objective: str | None  # that the plan added, for want of one on sessions


class SessionCapacity(TypedDict):
    active_sessions: int  # the most that were found to meet the SLO, with no replica lost
    at_slow_end: int  # of the error band
    limit_found: bool  # False if it holds the most that were tried
    replay_command: str


class SessionCapacities(TypedDict):
    recommended: SessionCapacity
    current: SessionCapacity | None


class CacheOption(TypedDict):
    router: str
    kv_offloading_size: float
    host_gib_per_node: float  # in a node whose GPUs are all used
    gpus: int | None  # None if it misses on `most_gpus`
    prefix_hit_rate: float | None
    recommended: bool


class CacheSearch(TypedDict):
    """The recommended design and margins, with each router and size of host memory."""

    host_gib_per_node: float | None  # the most that was allowed; None if it was not searched
    most_gpus: int  # that were tried
    options: list[CacheOption]
