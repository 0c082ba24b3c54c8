"""One given fleet, examined: its verdict, how far that holds, and what its replay looked like."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from planner.cost.select import Costs
from planner.deployment.slo import METRICS
from planner.metrics.attribution import labelled_attribution
from planner.metrics.groups import waits_ms
from planner.metrics.results import SloRow
from planner.metrics.samples import Samples, samples
from planner.metrics.scaling import paid_seconds
from planner.metrics.series import series
from planner.replay import Replay
from planner.sizing import aimed
from planner.sizing.billing import Tariff
from planner.sizing.clients import heaviest
from planner.sizing.design import design_of
from planner.sizing.fleets import HOURS_PER_MONTH, FleetDescriber
from planner.sizing.question import Origin, Question
from planner.sizing.results.whatif import (
    ExaminedFleet,
    Explanation,
    Headroom,
    Quantile,
    SlowestRequest,
)
from planner.sizing.search import Search
from planner.sizing.trial import Conditions, Evaluator, Trial, multiplied
from planner.trace.active import ActiveSessions
from planner.trace.trace import NS, Trace

POINTS = 90
# The shares of samples that are slower than each point of a distribution.
SLOWER = np.array(
    [1, 0.99, 0.9, 0.8, 0.7, 0.6, *np.outer([1, 0.1, 0.01], (0.5, 0.3, 0.2, 0.1)).flat]
)


def examine(trace: Trace, question: Question, costs: Costs, origin: Origin) -> ExaminedFleet:
    """The fleet of `question.settings` as a plan would describe it, with evidence of fixed size."""
    trial, describer = _trial(question, costs), FleetDescriber(trace, question, origin)
    result = describer.replay(trial)
    fleet, totals = describer.describe_replay(trial, result)[0], result.measured.totals
    reserved = None
    if question.reserved_price:
        tariff, paid_s = Tariff.of(question, trial.design), paid_seconds(result).tolist()
        reserved = tariff.to_reserve(paid_s)
        ratio = tariff.hourly(paid_s) * HOURS_PER_MONTH / (fleet["cost_per_month"] or 1)
        for cost in ("cost_per_month", "cost_per_million_tokens", "cost_per_million_output_tokens"):
            fleet[cost] = (on_demand := fleet[cost]) and on_demand * ratio
    return {
        **fleet,
        "reserved_replicas": reserved,
        "distributions": {m: _distribution(samples(result, m).served()) for m in METRICS},
        "slowest": _slowest(result),
        "largest_step": {
            "tokens": int(totals.peak_tokens),
            "sequences": int(totals.peak_running),
            "kv_tokens": int(totals.peak_blocks)
            * result.kv.block_size
            // max(1, result.kv.full_groups),
        },
    }


def explain(trace: Trace, question: Question, costs: Costs, checks: list[SloRow]) -> Explanation:
    """Why it fared as `checks` say. This replay takes three times as long, so it comes second."""
    result = FleetDescriber(trace, question, Origin()).replay(_trial(question, costs), explain=True)
    of_sessions = {str(each) for each in question.objectives() if each.of_sessions}
    checks = [check for check in checks if check["slo"] not in of_sessions]
    return {
        "attribution": labelled_attribution(result, checks),
        "series": series(result, POINTS),
        "longest_wait_ms": float(waits_ms(result).max()),
    }


def headroom(
    trace: Trace, question: Question, costs: Costs, met: bool, tick: Callable[[], None]
) -> Headroom:
    """The multiple of the traffic to which the fleet holds, and whether its verdict is safe.

    `met` is that verdict. `tick` is called after each replay, and may raise to stop them.
    """
    trial, evaluator = _trial(question, costs), Evaluator(trace, question.objectives())
    search = Search(evaluator, [trial.design], lambda trials: map(evaluator.run, trials), tick=tick)
    if aimed.can_aim(search, trial):
        holds, breaks = aimed.load_limits(search, trial, met)
    else:
        holds, breaks = search.breaking_load(trial) if met else search.load_limits(trial)
    other_end = replace(trial, conditions=Conditions(band_position=1.0 if met else -1.0))
    steady = search.outcome(other_end).met == met if trial.design.cost.band else None
    sessions = None
    if isinstance(trace, ActiveSessions) and not trial.deployment.concurrency:
        most = heaviest(search, trial, trace.active)
        sessions = multiplied(trace.active, most.conditions.load) if most else None
    return {
        "holds_to_load": holds,
        "breaks_at_load": breaks,
        "active_sessions": sessions,
        "steady": steady,
    }


def _trial(question: Question, costs: Costs) -> Trial:
    design = design_of(question.given() | {"autoscale": question.rule()}, question, costs)
    return Trial(design, design.deployment.replicas)


def _distribution(pool: Samples) -> list[Quantile]:
    """As far into the tail as there are samples."""
    count = int(pool.counts.sum())
    slower = SLOWER[count * SLOWER >= 1]
    values = pool.at((1 - slower) * (count - 1))
    return [{"slower": s, "ms": ms} for s, ms in zip(slower.tolist(), values.tolist(), strict=True)]


def _slowest(result: Replay) -> SlowestRequest | None:
    """The completed request that waited longest for its first token."""
    if not result.completed.any():
        return None
    index = int(np.where(result.completed, result.latency_ms("ttft"), -1).argmax())
    origin, row = int(result.requests["arrival"].min()), result.requests[index]
    return {
        "request": index,
        "arrival_s": (int(row["arrival"]) - origin) / NS,
        "first_token_s": (int(row["first_token"]) - origin) / NS,
    }
