"""A plan's scaling rule."""

from typing import TypedDict

from planner.metrics.results import (
    ReplaySummary,
    ReplicaCount,
)


class RuleTried(TypedDict):
    min: int
    max: int
    target: float
    mean_replicas: float
    cost_per_month: float | None
    use: float  # of the tightest limit, in the worst window and under the worst margin


class Autoscaling(TypedDict):
    """The recommended design under a scaling rule, beside the fixed size that does as well."""

    rule: str  # as `--autoscale` takes it
    met: bool  # in every window, with and without the plan's margins
    window_s: float
    gpu_hours: float  # over the trace, at the central step cost
    replica_count: ReplicaCount
    start_replicas: int  # the size at which to start it
    fixed_replicas: int
    fixed_gpu_hours: float
    reserved_replicas: int | None  # None without a reserved price
    reserved_gpus: int | None
    cost_per_month: float | None
    fixed_cost_per_month: float | None  # at the lower of the two prices
    saving_per_month: float | None
    saving: float  # as a share of that cost, or without a price of those GPU-hours
    replay_command: str
    predicted: ReplaySummary  # what that prints with --json --no-explain
    series: dict[str, list[float]]
    rules_tried: list[RuleTried]  # the last few of the search, all of which hold
    replays: int
