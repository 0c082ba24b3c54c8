"""A given fleet under the margins that a plan promises, for `replay` to guard them."""

from collections.abc import Sequence
from dataclasses import replace

from planner.cost.profile import Cost
from planner.deployment import Deployment
from planner.deployment.slo import Objective
from planner.errors import InputError, check_range
from planner.metrics.results import MarginCase
from planner.sizing.design import Design
from planner.sizing.fleets import verdicts
from planner.sizing.promises import cases, check_can_grow, each_and_all
from planner.sizing.question import read_share
from planner.sizing.trial import Conditions, Evaluator, Trial
from planner.sizing.workers import workers
from planner.trace.trace import Trace


def check_margins(
    trace: Trace,
    deployment: Deployment,
    cost: Cost,
    objectives: Sequence[Objective],
    slower_steps: str | float,
    headroom: str | float,
    spare: int,
) -> list[MarginCase]:
    """Each margin alone and all together. Empty without any."""
    slower, more = read_share(slower_steps, "--slower-steps"), read_share(headroom, "--headroom")
    if not (slower or more or spare):
        return []
    if not objectives:
        raise InputError("A margin needs an objective to hold, such as --slo ttft.p99=500ms.")
    if spare and deployment.autoscale:
        raise InputError("--spare is for a fixed fleet. With --autoscale, use --fail-replica-at-s.")
    check_range("--spare", spare, 0, deployment.replicas - 1)
    check_can_grow(trace, 1 + more, deployment.concurrency)
    fleet = Trial(Design({}, deployment, replace(cost, band=slower)), deployment.replicas)
    promised = each_and_all(Conditions(1 + more, 1.0 if slower else 0.0))
    trials = [case.to_completion() for each in promised for case in cases(fleet, spare, each)]
    with workers(Evaluator(trace, objectives)) as run:
        return [
            {
                "replicas": trial.replicas,
                "load": trial.conditions.load,
                "slowdown": trial.conditions.band_position * slower,
                "met": outcome.met,
                "slo": verdicts(outcome),
            }
            for trial, outcome in zip(trials, run(trials), strict=True)
        ]
