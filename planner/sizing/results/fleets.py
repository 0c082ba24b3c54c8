"""A fleet as a plan describes it, and the layout that such a description holds."""

from typing import Any, Literal, NotRequired, TypedDict

from planner.catalog.split import Split
from planner.metrics.results import (
    ReplaySummary,
    SloRow,
)

POOLS = "pools"  # the setting of the alternatives of --search split, which lists no sizes


Role = Literal[
    "recommended",
    "minimum",
    "misses",
    "less simple",
    "less sure",
    "less headroom",
    "costs more",
    "unpriced",
]


class FleetSpec(TypedDict):
    gpus: int
    gpu: str | None
    gpu_label: str
    scheduler: str
    replicas: int
    tp: int
    # Plans that were saved by release 1 lack these.
    dp: NotRequired[int]
    ep: NotRequired[int]
    pp: NotRequired[int]
    nodes: NotRequired[int | None]  # of both pools; None without a GPU
    prefill_tp: NotRequired[int | None]  # None without a prefill pool
    prefill_dp: NotRequired[int | None]
    prefill_ep: NotRequired[int | None]
    prefill_pp: NotRequired[int | None]
    prefill_nodes: NotRequired[int | None]
    kv_offloading_size: NotRequired[float | None]
    max_num_seqs: int
    max_num_batched_tokens: int
    router: str
    prefill_replicas: int
    cost_per_month: float | None
    settings: dict[str, Any]  # the flags that give this fleet


class JudgedFleet(FleetSpec):
    met: bool
    use: float | None
    slo: list[SloRow]


class Candidate(JudgedFleet):
    role: Role


class AlternativeFleet(JudgedFleet):
    """Its verdicts are at the central step cost, with every spare in service."""

    slowdown: float  # that it covers: the same share of its own error band
    launch_command: str
    check_command: str


class Alternative(TypedDict):
    """A value that was searched, and the fleet to buy with it under the plan's margins."""

    setting: str
    value: Any
    chosen: bool
    recommended: AlternativeFleet | None
    reason: str | None  # why there is none


class ChangedLimit(TypedDict):
    """A limit of the recommended fleet that is not the default, and what putting it back does."""

    setting: str
    value: int
    instead_of: int | None  # None if that would not start, or not hold the longest request
    listed: bool  # the values were the user's, and `instead_of` is the nearest to the default
    gpus_without: int | None  # under the same margins; None if no number does
    holds_to_load_without: float | None  # if it takes no more GPUs


class PredictedFleet(FleetSpec):
    model: str | None
    met: bool
    price_per_gpu_hour: float | None
    price_is_example: bool
    cost_per_million_tokens: float | None
    cost_per_million_output_tokens: float | None
    cost_is_of_whole_log: NotRequired[bool]  # of which only the busiest stretch was replayed
    launch_command: str
    replay_command: str
    predicted: ReplaySummary  # what `replay_command` prints with --json


class CurrentFleet(PredictedFleet):
    holds_at_slow_end: bool
    fix: PredictedFleet | None


def parallelism(split: Split) -> str:
    """How a replica is spread over its GPUs, as in TP 2 × DP 4 + EP 8."""
    sizes = {"TP": split.tp, "DP": split.dp, "PP": split.pp}
    text = " × ".join(f"{name} {size}" for name, size in sizes.items() if size > 1) or "TP 1"
    return f"{text} + EP {split.ep}" if split.ep > 1 else text


def split_of(fleet: FleetSpec) -> Split:
    dealt = fleet["tp"] if fleet["settings"].get("enable_expert_parallel") else 1
    return Split(fleet["tp"], fleet.get("dp", 1), fleet.get("ep", dealt), fleet.get("pp", 1))


def prefill_split_of(fleet: FleetSpec) -> Split | None:
    if not fleet["prefill_replicas"]:
        return None
    main, settings = split_of(fleet), fleet["settings"]
    return Split(
        fleet.get("prefill_tp") or settings.get("prefill_tp", main.tp),
        fleet.get("prefill_dp") or 1,
        fleet.get("prefill_ep") or 1,
        fleet.get("prefill_pp") or settings.get("prefill_pipeline_parallel_size", main.pp),
    )
