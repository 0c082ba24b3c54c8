"""An SLO that no fleet can meet: why, and how close one can come."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from planner.deployment import NO_BUDGET, flag
from planner.metrics.notices import Code, sentences
from planner.metrics.verdict import SloCheck
from planner.metrics.warnings import warnings
from planner.sizing.clients import session_capacity
from planner.sizing.fleets import FleetDescriber, fleet_spec, judged_fleet
from planner.sizing.limits import BUDGET
from planner.sizing.results.fleets import parallelism
from planner.sizing.results.plan import NoPlan
from planner.sizing.search import Search
from planner.sizing.trial import Conditions, Trial


class Unattainable(Exception):
    """The message gives the reason and the best attainable value. `details` has them as JSON."""

    def __init__(self, details: NoPlan) -> None:
        super().__init__(details)
        self.details = details

    def __str__(self) -> str:
        return self.details["reason"]

    @classmethod
    def of(
        cls,
        search: Search,
        conditions: Conditions,
        describer: FleetDescriber,
        left_out: Sequence[str],
    ) -> Self:
        outcomes = search.run(search.best_attainable(conditions))
        closest = min(outcomes, key=lambda trial: outcomes[trial].use)
        best = []
        for index in range(len(search.evaluator.objectives)):
            uses = {trial: outcome.checks[index].use for trial, outcome in outcomes.items()}
            trial = min(uses, key=uses.__getitem__)
            best.append((trial, outcomes[trial].checks[index]))
        nearest = describer.replay(closest)
        missed = [(trial, check) for trial, check in best if not check.met]
        reasons = _too_slow(missed, search) + _unserved(missed, float(nearest.completed.mean()))
        if not reasons and outcomes[closest].growth_per_s:
            reasons = ["The fleet cannot keep up: its backlog grows for as long as traffic lasts."]
        elif not reasons:
            short = [check for check in outcomes[closest].checks if not check.met]
            reasons = [
                "Each objective can be met alone, but no settings meet them together. The closest "
                f"give {', '.join(f'{_value(check)} for {check.objective}' for check in short)}."
            ]
        # Some other fleet served the log, so its distribution says nothing of this one's.
        doubts = [notice for notice in warnings(nearest) if notice.code != Code.LOG_DIFFERS]
        size = ""
        if search.replicas:
            size = f" of {search.replicas:,} {'replica' if search.replicas == 1 else 'replicas'}"
        load = f" at {conditions.load:g}× the traffic" if conditions.load != 1 else ""
        carried = session_capacity(search, closest, describer) if search.replicas else None
        if carried and carried["active_sessions"]:
            reasons.append(
                f"On {closest.gpus:,} GPUs the closest fleet meets it with "
                f"{carried['active_sessions']:,} active sessions."
            )
        return cls(
            {
                "minimum": None,
                "recommended": None,
                "gpus_range": None,
                "gpus_range_traffic": None,
                "reason": f"No fleet{size} meets the SLO{load}. {' '.join(reasons)}",
                "best_attainable": [
                    {**check.to_json(), "fleet": fleet_spec(t)} for t, check in best
                ],
                "closest": judged_fleet(closest, outcomes[closest]),
                "session_capacity": carried,
                "warnings": [*sentences(doubts), *left_out],
            }
        )


def why_none(search: Search, margins: Conditions) -> str:
    """From the one of the largest fleets that held out longest."""
    stopped = search.run(replace(t, stop_early=True) for t in search.best_attainable(margins))

    def distance(trial: Trial) -> tuple[float, int]:
        miss = stopped[trial].clear_miss
        return stopped[trial].use, -miss.ended if miss else 0

    closest = min(stopped, key=distance)
    outcome, slower = search.outcome(closest.to_completion()), margins.slowdown(closest.design) - 1
    short = [f"{_value(check)} for {check.objective}" for check in outcome.checks if not check.met]
    under = f" with steps {slower:.0%} slower" if slower else ""
    under += f" at {margins.load:g}× the traffic" if margins.load != 1 else ""
    if outcome.met:
        return f"A fleet meets the SLO{under}, but none also does without that margin."
    fleet = "The closest" if search.replicas else "Even the closest with replicas to spare"
    result = f"gives {' and '.join(short)}" if short else "falls ever further behind"
    return f"No fleet meets the SLO{under}. {fleet} {result}."


def _value(check: SloCheck) -> str:
    if check.objective.attainment:
        return _share(check.value)
    unit = "×" if check.objective.metric == "slowdown" else " ms"
    return f"{check.value:,.2f}{unit}" if math.isfinite(check.value) else "no bound"


def _too_slow(missed: Sequence[tuple[Trial, SloCheck]], search: Search) -> list[str]:
    found = []
    for deployment, check in ((t.deployment, c) for t, c in missed if math.isfinite(c.use)):
        gpu = f"{deployment.gpu.label} at " if deployment.gpu else ""
        limit = "max_num_seqs" if deployment.max_num_batched_tokens == NO_BUDGET else BUDGET
        found.append(
            f"For {check.objective} the best attainable is {_value(check)} ({gpu}"
            f"{parallelism(deployment.split)}, "
            f"{flag(limit)} {getattr(deployment, limit)})."
        )
    remedy = (
        "Leave out --replicas to let the search add more."
        if search.replicas
        else "More replicas cannot help, not even one for each request. Loosen the SLO, or try a "
        "faster GPU or a smaller model."
    )
    return [*found, remedy] if found else []


def _unserved(missed: Sequence[tuple[Trial, SloCheck]], served: float) -> list[str]:
    names = " and ".join(str(check.objective) for _, check in missed if math.isinf(check.use))
    text = (
        f"Too many requests are never served for {names}: at best {_share(served)} complete. "
        "Raise the limit that rejects them, or ask for a lower percentile."
    )
    return [text] if names else []


def _share(share: float) -> str:
    """Rounded down, so that a miss never reads as its target."""
    return f"{math.floor(round(share * 1e4, 6)) / 100:g}%"
