"""Whether a replay meets its SLO."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from planner.deployment.slo import Objective
from planner.metrics import backlog
from planner.metrics.buckets import Buckets, check_scope, figures, split_into_buckets, windowed
from planner.replay import Replay

BACKLOG = "backlog"
TAIL_SAMPLES = 10  # a percentile with fewer samples beyond it is mostly chance


@dataclass(frozen=True)
class SloCheck:
    """An objective in the bucket where it fares worst."""

    objective: Objective
    value: float  # as in `BucketFigures`; infinite where unserved requests decide it
    use: float  # the share of the limit that is used up
    samples: int = 0
    start_s: float = 0.0
    member: str = ""

    @property
    def met(self) -> bool:
        return self.use <= 1

    def to_json(self) -> dict[str, Any]:
        objective = self.objective
        if objective.attainment:
            figure = {"limit_ms": None, "value_ms": None, "attained": self.value}
        else:
            figure = {"limit_ms": objective.limit_ms, "value_ms": finite(self.value)}
        found = {"slo": str(objective), **figure, "use": finite(self.use), "met": self.met}
        if objective.scope:
            found[objective.scope] = self.member
        if objective.window_s:
            found |= {"start_s": self.start_s, "window_s": objective.window_s}
        return found


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def worst(replay: Replay, buckets: Buckets) -> SloCheck:
    if not len(buckets):
        return SloCheck(buckets.objective, 0.0, 0.0)
    found = figures(replay, buckets)
    bucket = int(found.use.argmax())
    if buckets.objective.attainment and found.value.min() < 1:
        bucket = int(found.value.argmin())
    return SloCheck(
        buckets.objective,
        float(found.value[bucket]),
        float(found.use.max()),
        int(found.samples[bucket]),
        float(buckets.start_s[bucket]),
        str(buckets.member[bucket]),
    )


def check(replay: Replay, objectives: Sequence[Objective]) -> list[SloCheck]:
    for objective in objectives:
        check_scope(replay.trace, objective)
    return [worst(replay, split_into_buckets(replay.trace, objective)) for objective in objectives]


def judge(
    replay: Replay, objectives: Sequence[Objective]
) -> tuple[list[dict[str, Any]], list[str]]:
    """A row for each objective, and one more if the backlog grows; and warnings about them."""
    if not objectives:
        return [], []
    rows, warnings = [], []
    for result in check(replay, objectives):
        by_window = windowed(replay.trace, result.objective)
        window = result if by_window == result.objective else check(replay, [by_window])[0]
        rows.append(result.to_json() | {"worst_window": window.to_json()})
        warnings += _too_few(result)
    if growth := backlog.growth_per_s(replay):
        rows.append(backlog_row(growth))
        warnings.append(
            f"The fleet does not keep up: its backlog grows by {growth:.3g} requests a second, "
            "and latency is bounded only because the trace ends. That counts as missing the SLO."
        )
    elif backlog.too_short(replay.trace, replay.cost.step):
        warnings.append(
            "The trace is too short to show whether the fleet keeps up with its rate. It is "
            "judged as a single burst."
        )
    return rows, warnings


def backlog_row(growth_per_s: float) -> dict[str, Any]:
    blank = dict.fromkeys(("limit_ms", "value_ms", "use"))
    return {"slo": BACKLOG, **blank, "growth_per_s": growth_per_s, "met": False}


def _too_few(result: SloCheck) -> list[str]:
    objective = result.objective
    if not result.samples:
        return [f"{objective} tests nothing: no request that it covers makes a second token."]
    percentile = 50 if objective.percentile is None else objective.percentile
    needed = 0 if percentile == 100 else math.ceil(round(TAIL_SAMPLES / (1 - percentile / 100), 3))
    if result.samples >= needed:
        return []
    where = "Its worst window" if objective.window_s else "The trace"
    remedy = "a longer --slo-window" if objective.window_s else "a longer trace"
    return [
        f"{where} is too short for {objective}: {result.samples:,} of the {needed:,} samples that "
        f"a steady figure needs. Use {remedy} or a lower percentile."
    ]
