"""How far the count could move on another sample of the traffic."""

from typing import TypedDict


class UnseenBursts(TypedDict):
    """What bursts within the intervals of metrics would do, at the central step cost."""

    interval_s: float
    burstiness: float  # the CV of the gaps that was tried; the plan's own traffic has 1
    gpus: int | None  # the minimum then, at the same settings; None if no number meets the SLO
    recommended_holds: bool


class DecidingStretch(TypedDict):
    start_s: float
    end_s: float
    requests: int
    gpus_without: int  # the minimum's design, replayed on the rest of the trace


class Sampling(TypedDict):
    measured: bool  # False if the requests come at too few moments to compare stretches
    bounded: bool  # False if another sample may miss on any number of replicas
    recommended_covers: bool  # the high end of the range for the traffic
    log_multiple: int  # about how many times as much log would settle the count; 1 if this does
    deciding_stretch: DecidingStretch | None


class TrafficRange(TypedDict):
    gpus_range_traffic: list[int]
    gpus_range_overall: list[int]
    sampling: Sampling
