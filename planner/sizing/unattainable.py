"""An SLO that no fleet can meet: why, and how close one can come."""

import math
from collections.abc import Sequence
from typing import Any, Self

from planner.metrics.verdict import Check
from planner.metrics.warnings import warnings
from planner.sizing.fleets import Fleets, brief, shape
from planner.sizing.search import Search
from planner.sizing.trial import Conditions, Trial


class Unattainable(Exception):
    """The message gives the reason and the best attainable value. `details` has them as JSON."""

    def __init__(self, details: dict[str, Any]) -> None:
        super().__init__(details)
        self.details = details

    def __str__(self) -> str:
        return str(self.details["reason"])

    @classmethod
    def of(
        cls, search: Search, conditions: Conditions, fleets: Fleets, left_out: Sequence[str]
    ) -> Self:
        outcomes = search.run(search.utmost(conditions))
        closest = min(outcomes, key=lambda trial: outcomes[trial].use)
        best = []
        for index in range(len(search.bench.objectives)):
            uses = {trial: outcome.checks[index].use for trial, outcome in outcomes.items()}
            trial = min(uses, key=uses.__getitem__)
            best.append((trial, outcomes[trial].checks[index]))
        reasons = [_reason(trial, check, search) for trial, check in best if not check.met]
        if not reasons and outcomes[closest].growth_per_s:
            reasons = ["The fleet cannot keep up: its backlog grows for as long as traffic lasts."]
        elif not reasons:
            missed = [check for check in outcomes[closest].checks if not check.met]
            reasons = [
                "Each objective can be met alone, but no settings meet them together. The closest "
                f"give {', '.join(f'{_value(check)} for {check.objective}' for check in missed)}."
            ]
        size = (
            f" of {search.replicas:,} replica{'s' * (search.replicas > 1)}"
            if search.replicas
            else ""
        )
        load = f" at {conditions.load:g}× the traffic" if conditions.load != 1 else ""
        return cls(
            {
                "minimum": None,
                "recommended": None,
                "gpus_range": None,
                "reason": f"No fleet{size} meets the SLO{load}. {' '.join(reasons)}",
                "best_attainable": [check.to_json() | {"fleet": shape(t)} for t, check in best],
                "closest": brief(closest, outcomes[closest]),
                "warnings": [*warnings(fleets.replay(closest)), *left_out],
            }
        )


def _value(check: Check) -> str:
    if check.objective.attainment:
        return f"{math.floor(check.value * 1e4) / 100:g}%"
    return f"{check.value:,.2f} ms" if math.isfinite(check.value) else "no bound"


def _reason(trial: Trial, check: Check, search: Search) -> str:
    deployment = trial.deployment
    if math.isinf(check.use):
        best = f" At best {_value(check)} meet it." if check.objective.attainment else ""
        return (
            f"{check.objective} is missed because too many requests are never served.{best} "
            "Raise the limit that rejects them, or ask for a lower percentile."
        )
    gpu = f"{deployment.gpu.label} at " if deployment.gpu else ""
    why = (
        "Leave out --replicas to let the search add more."
        if search.replicas
        else "Requests take that long even on a replica of their own, so more replicas cannot "
        "help. Loosen the SLO, or try a faster GPU or a smaller model."
    )
    return (
        f"For {check.objective} the best attainable is {_value(check)} ({gpu}TP {deployment.tp}, "
        f"--max-num-batched-tokens {deployment.max_num_batched_tokens}). {why}"
    )
