"""Whether a replay meets its SLO."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from planner.deployment.slo import Objective
from planner.metrics import backlog
from planner.metrics.buckets import Buckets, as_sent, buckets_of, check_scope, figures, windowed
from planner.metrics.notices import Code, Notice
from planner.metrics.results import BACKLOG, SloRow
from planner.replay import Replay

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

    def to_json(self) -> SloRow:
        objective = self.objective
        row: SloRow = {
            "slo": str(objective),
            "limit_ms": None if objective.attainment else objective.limit_ms,
            "value_ms": None if objective.attainment else finite(self.value),
            "use": finite(self.use),
            "met": self.met,
        }
        if objective.attainment:
            row["attained"] = self.value
        if objective.metric == "slowdown":
            row["limit_ms"], row["value_ms"], row["slowdown"] = None, None, finite(self.value)
        if objective.scope == "tenant":
            row["tenant"] = self.member
        elif objective.scope == "priority":
            row["priority"] = self.member
        if objective.window_s:
            row["start_s"], row["window_s"] = self.start_s, objective.window_s
        return row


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
    return [worst(replay, buckets_of(replay, objective)) for objective in objectives]


def judge(replay: Replay, objectives: Sequence[Objective]) -> tuple[list[SloRow], list[Notice]]:
    """A row for each objective, and one more if the backlog grows; and warnings about them."""
    if not objectives:
        return [], []
    sent, results, rows = as_sent(replay), check(replay, objectives), []
    for result in results:
        by_window = windowed(sent, result.objective)
        window = result if by_window == result.objective else check(replay, [by_window])[0]
        row = result.to_json()
        row["worst_window"] = window.to_json()
        rows.append(row)
    notices = _too_few(results)
    if growth := backlog.growth_per_s(replay):
        rows.append(backlog_row(growth))
        text = (
            f"The fleet does not keep up: its backlog grows by {growth:.3g} requests a second, "
            "and latency is bounded only because the trace ends. That counts as missing the SLO."
        )
        notices.append(Notice(Code.BACKLOG_GROWS, text, "Add replicas."))
    elif backlog.too_short(sent, replay.deployment, replay.cost.step):
        text = (
            "The trace is too short to show whether the fleet keeps up with its rate. It is "
            "judged as a single burst, and figures for more traffic are optimistic."
        )
        notices.append(Notice(Code.BURST, text, "Use a longer trace."))
    return rows, notices


def backlog_row(growth_per_s: float) -> SloRow:
    return SloRow(
        slo=BACKLOG, limit_ms=None, value_ms=None, use=None, growth_per_s=growth_per_s, met=False
    )


def _too_few(results: Sequence[SloCheck]) -> list[Notice]:
    found, short = [], []
    for result in results:
        objective = result.objective
        if not result.samples and objective.of_sessions:
            text = f"{objective} tests nothing: no session starts with a request that it covers."
            found.append(Notice(Code.NO_SAMPLES, text, "Leave out its scope.", str(objective)))
        elif not result.samples:
            text = f"{objective} tests nothing: no request that it covers makes a second token."
            found.append(Notice(Code.NO_SAMPLES, text, "Limit TTFT instead.", str(objective)))
        elif result.samples < _steady_samples(objective):
            short.append(result)
    if short:
        by_window = any(result.objective.window_s for result in short)
        where, longer = (
            ("Its worst window", "--slo-window") if by_window else ("The trace", "trace")
        )
        each = "; ".join(
            f"{result.objective}: {result.samples:,} of the {_steady_samples(result.objective):,}"
            for result in short
        )
        text = f"{where} is too short for {each} samples that a steady figure needs."
        found.append(
            Notice(Code.FEW_SAMPLES, text, f"Use a longer {longer} or a lower percentile.")
        )
    return found


def _steady_samples(objective: Objective) -> int:
    percentile = 50 if objective.percentile is None else objective.percentile
    return 0 if percentile == 100 else math.ceil(round(TAIL_SAMPLES / (1 - percentile / 100), 3))
