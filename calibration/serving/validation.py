"""Predicted against measured, for a set of runs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

import numpy as np

from calibration.serving.predict import Pricing, for_each, predict, predict_all
from calibration.serving.runs import METRICS, BenchmarkRun
from planner.engines import deploy
from planner.errors import InputError

WORST_SHOWN = 5


RunGroup = Literal["unsaturated", "saturated", "unscored"]


class MetricError(TypedDict):
    """Over a set of runs, as fractions."""

    runs: int
    error: float  # mean absolute
    median: float
    bias: float


Errors = dict[str, MetricError]  # by metric


class WorstRun(TypedDict):
    run_id: str
    metric: str
    error: float | None


class PassedOver(TypedDict):
    run_id: str
    reason: str


class ValidationRow(TypedDict):
    run_id: str
    server: str
    group: RunGroup
    measured: dict[str, float]  # by metric
    predicted: dict[str, float]


class Validation(TypedDict):
    """The result of `validate --json`."""

    errors: dict[RunGroup, Errors]
    servers: dict[str, Errors]
    inside_band: float | None  # the share of scored runs
    worst: list[WorstRun]
    profiles: dict[str, str]  # each one's source, by name
    runs: list[ValidationRow]
    passed_over: list[PassedOver]
    warnings: list[str]


@dataclass(frozen=True)
class Compared:
    run: BenchmarkRun
    predicted: dict[str, float]

    def error(self, metric: str) -> float | None:
        """Relative to the measurement. A figure that the replay could not produce is all wrong."""
        if metric not in self.run.measured:
            return None
        return self.predicted.get(metric, 0.0) / self.run.measured[metric] - 1

    @property
    def lead(self) -> str:
        """The metric that says most about step cost. Past saturation, latency is queueing."""
        first = "throughput_rps" if self.run.saturated else "tpot_mean_ms"
        return next(metric for metric in (first, *METRICS) if metric in self.run.measured)

    @property
    def miss(self) -> float:
        return abs(self.error(self.lead) or 0.0)

    @property
    def group(self) -> RunGroup:
        if not self.run.scored:
            return "unscored"
        return "saturated" if self.run.saturated else "unsaturated"


def compare(
    runs: Sequence[BenchmarkRun],
    pricing: Pricing,
    progress: Callable[[float], None] = lambda _: None,
) -> list[Compared]:
    return list(map(Compared, runs, predict_all(runs, pricing, progress)))


def compare_or_pass(
    runs: Sequence[BenchmarkRun],
    pricing: Pricing,
    progress: Callable[[float], None] = lambda _: None,
) -> tuple[list[Compared], list[PassedOver]]:
    """The runs that can be modelled, and the reason for each of the others."""

    def attempt(run: BenchmarkRun) -> Compared | PassedOver:
        try:
            return Compared(run, predict(run, pricing))
        except InputError as error:
            return {"run_id": run.name, "reason": str(error).removeprefix(f"{run.name}: ")}

    found = for_each(runs, attempt, progress)
    compared = [one for one in found if isinstance(one, Compared)]
    return compared, [one for one in found if not isinstance(one, Compared)]


def errors(compared: Iterable[Compared]) -> Errors:
    found = defaultdict(list)
    for one in compared:
        for metric in one.run.measured:
            found[metric].append(one.error(metric))
    return {
        metric: {
            "runs": len(values),
            "error": float(np.abs(values).mean()),
            "median": float(np.median(np.abs(values))),
            "bias": float(np.mean(values)),
        }
        for metric in METRICS
        if len(values := np.array(found[metric]))
    }


def row_of(one: Compared) -> ValidationRow:
    return {
        "run_id": one.run.name,
        "server": one.run.server,
        "group": one.group,
        "measured": dict(one.run.measured),
        "predicted": one.predicted,
    }


def report(
    compared: Sequence[Compared],
    pricing: Pricing,
    notes: Sequence[str],
    passed_over: Sequence[PassedOver] = (),
) -> Validation:
    if not compared:
        raise InputError(f"{passed_over[0]['run_id']}: {passed_over[0]['reason']}")
    notes = [*notes, *dict.fromkeys(note for one in compared for note in one.run.assumed)]
    reasons = Counter(one["reason"] for one in passed_over)
    notes += [
        f"Passed over {n:,} run{'s' if n > 1 else ''}: {why}" for why, n in reasons.most_common()
    ]
    deployments = [deploy(one.run.settings) for one in compared]
    costs = {deployment: pricing(deployment) for deployment in dict.fromkeys(deployments)}
    scored = [(c, costs[d]) for c, d in zip(compared, deployments, strict=True) if c.run.scored]
    groups, servers = defaultdict(list), defaultdict(list)
    for one in compared:
        groups[one.group].append(one)
        if one.group == "unsaturated":
            servers[one.run.server].append(one)
    worst = sorted((one for one, _ in scored), key=lambda one: -one.miss)[:WORST_SHOWN]
    inside = [one.miss <= cost.band for one, cost in scored]
    caveats = [caveat for cost in costs.values() for caveat in cost.caveats]
    caveats += [note for d in costs if d.model for note in d.model.approximations]
    return {
        "errors": {group: errors(members) for group, members in groups.items()},
        "servers": {server: errors(members) for server, members in servers.items()},
        "inside_band": float(np.mean(inside)) if scored else None,
        "worst": [
            {"run_id": c.run.name, "metric": c.lead, "error": c.error(c.lead)} for c in worst
        ],
        "profiles": {cost.profile.name: cost.profile.source for cost in costs.values()},
        "runs": list(map(row_of, compared)),
        "passed_over": list(passed_over),
        "warnings": [*notes, *dict.fromkeys(caveats)],
    }
