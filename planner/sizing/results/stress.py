"""What would break the recommended fleet, and what other loads would need."""

from typing import TypedDict

from planner.metrics.results import (
    SloRow,
)


class BreakingPoint(TypedDict):
    load: float
    first: str  # the `slo` of the row that is missed by most
    binding: str | None
    sentence: str | None


class LoadPoint(TypedDict):
    load: float
    met: bool
    slo: list[SloRow]


class LoadSweep(TypedDict):
    holds_to_load: float
    breaks: BreakingPoint | None
    load_curve: list[LoadPoint]


class ReplicaLoss(TypedDict):
    at_s: float
    met: bool
    slo: list[SloRow]
    unserved: int
    replay_command: str


class GrowthRow(TypedDict):
    load: float
    replicas: int | None  # None if no fleet meets the SLO
    gpus: int | None


class SchedulePeriod(TypedDict):
    start_s: float
    end_s: float
    requests_per_s: float
    replicas: int | None


class ScalingSchedule(TypedDict):
    period_s: float
    periods: list[SchedulePeriod]
    saving: float


class StressResults(LoadSweep):
    replica_loss: ReplicaLoss
    growth: list[GrowthRow]
    schedule: ScalingSchedule | None
