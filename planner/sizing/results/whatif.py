"""What the dashboard shows of one fleet."""

from typing import Any, TypedDict

from planner.metrics.results import (
    LabelledAttribution,
)
from planner.sizing.results.fleets import PredictedFleet


class Quantile(TypedDict):
    slower: float  # the share of samples above `ms`
    ms: float


class SlowestRequest(TypedDict):
    request: int
    arrival_s: float
    first_token_s: float


class ExaminedFleet(PredictedFleet):
    """What the dashboard shows of one fleet."""

    distributions: dict[str, list[Quantile]]  # by metric
    slowest: SlowestRequest | None
    largest_step: dict[str, int]  # by the fields of a profile's coverage
    reserved_replicas: int | None  # in its cost; None without a reserved price


class Explanation(TypedDict):
    attribution: LabelledAttribution | None  # its sentence is of the latency that misses, if any
    series: dict[str, list[Any]]
    longest_wait_ms: float


class Headroom(TypedDict):
    holds_to_load: float | None  # None if it misses even under the lightest load tried
    breaks_at_load: float | None
    active_sessions: int | None  # to which it holds, where so many are kept active
    steady: bool | None  # whether the verdict survives the error band; None without a band
