"""What would break the recommended fleet, and what other traffic would need."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from planner.metrics.attribution import attribution
from planner.metrics.buckets import as_sent, usual_window_s
from planner.metrics.groups import counts
from planner.metrics.results import BACKLOG
from planner.metrics.verdict import judge
from planner.sizing.bounds import clients_wait
from planner.sizing.fleets import FleetDescriber
from planner.sizing.promises import with_spares
from planner.sizing.results.stress import (
    BreakingPoint,
    GrowthRow,
    LoadSweep,
    ReplicaLoss,
    ScalingSchedule,
    SchedulePeriod,
    StressResults,
)
from planner.sizing.search import Search
from planner.sizing.trial import Outcome, Trial
from planner.trace.active import ActiveSessions
from planner.trace.shape import fullest
from planner.trace.trace import NS

GROWTH = (1.5, 2.0, 4.0)
CURVE = (0.25, 0.5, 0.75, 0.9, 1, 1.1)  # loads to chart, as shares of the last one that holds
SHORTEST_PERIOD_S = 60  # a shorter one, replayed from an empty fleet, would look too easy
HOUR_S, DAY_S = 3600, 86_400
QUESTIONS_AT_ONCE = 32


def stress_test(
    search: Search, fleet: Trial, robust: Trial, describer: FleetDescriber
) -> StressResults:
    """`robust` is `fleet` without its spares, under the conditions that it was sized for."""
    trace = describer.trace
    # A period of a closed loop has no fixed traffic, and sessions that are kept active no peak.
    steady = clients_wait(trace, fleet.deployment) or isinstance(trace, ActiveSessions)
    periods = [] if steady else _periods(search)
    busiest = max((count for _, _, count in periods), default=1)
    spare = describer.question.spare
    # Each job is a chain of replays. These threads only wait for the workers.
    pool = ThreadPoolExecutor(QUESTIONS_AT_ONCE)
    try:
        sweep = pool.submit(_load_sweep, search, fleet, describer)
        grown = [pool.submit(_needed, search, robust, load, None, load) for load in GROWTH]
        hourly = [
            pool.submit(_for_period, search, robust, spare, (start, end), n / busiest)
            for start, end, n in periods
        ]
        least = 0 if "replicas" in describer.question.given() else fleet.replicas
        return {
            **sweep.result(),
            "replica_loss": _loss(fleet, describer),
            "growth": _growth([*_grown(search, [job.result() for job in grown], spare, least)]),
            "schedule": _schedule(search, fleet, periods, [job.result() for job in hourly]),
        }
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _growth(needed: list[Trial | None]) -> list[GrowthRow]:
    return [
        {"load": load, "replicas": found.replicas, "gpus": found.gpus}
        if found
        else {"load": load, "replicas": None, "gpus": None}
        for load, found in zip(GROWTH, needed, strict=True)
    ]


def _loss(fleet: Trial, describer: FleetDescriber) -> ReplicaLoss:
    """One replica goes as the busiest stretch begins, and does not come back."""
    sent = describer.trace
    if clients_wait(sent, fleet.deployment):
        sent = as_sent(describer.replay(fleet))
    arrival = sent.arrival_ns
    first, _ = fullest(arrival, round(usual_window_s(sent) * NS))
    at_s = round(int(arrival[first] - arrival[0]) / NS, 3)
    failing = replace(fleet, design=fleet.design.changed(fail_replica_at_s=at_s))
    after = describer.replay(failing)
    checks, _ = judge(after, describer.question.objectives())
    return {
        "at_s": at_s,
        "met": all(check["met"] for check in checks),
        "slo": checks,
        "unserved": counts(after.completed)["rejected"],
        "replay_command": describer.replay_command(failing),
    }


def _load_sweep(search: Search, fleet: Trial, describer: FleetDescriber) -> LoadSweep:
    """The multiple of the traffic at which the fleet first misses, at the central step cost."""
    holds, breaks = search.breaking_load(fleet)
    loads = {1.0, breaks or holds, *(round(share * holds, 2) for share in CURVE)}
    curve = search.run(fleet.loaded(load).to_completion() for load in sorted(loads))
    found = None
    if breaks:
        broken = fleet.loaded(breaks).to_completion()
        found = _breaking_point(broken, curve[broken], describer)
    return {
        "holds_to_load": holds,
        "breaks": found,
        "load_curve": [
            {"load": trial.conditions.load, "met": o.met, "slo": [c.to_json() for c in o.checks]}
            for trial, o in curve.items()
        ],
    }


def _breaking_point(broken: Trial, outcome: Outcome, describer: FleetDescriber) -> BreakingPoint:
    worst = max(outcome.checks, key=lambda check: check.use)
    of_requests = [] if worst.objective.of_sessions else [worst.to_json()]
    cause = attribution(describer.replay(broken, explain=True), of_requests)
    return {
        "load": broken.conditions.load,
        "first": BACKLOG if worst.met else str(worst.objective),
        "binding": cause["binding"] if cause else None,
        "sentence": cause["sentence"] if cause else None,
    }


def _needed(
    search: Search, robust: Trial, load: float, period_s: tuple[float, float] | None, share: float
) -> Trial | None:
    """The fewest replicas for other traffic, about `share` of the trace's, at the same margins."""
    design = robust.design
    if load > 1 and (pool := design.deployment.prefill_replicas):
        design = design.changed(prefill_replicas=math.ceil(pool * load))
    conditions = replace(robust.conditions, load=robust.conditions.load * load, period_s=period_s)
    return search.fewest(Trial(design, math.ceil((robust.replicas - 0.5) * share), conditions))


def _grown(
    search: Search, needed: list[Trial | None], spare: int, least: int
) -> Iterator[Trial | None]:
    for found in needed:
        if found:
            # Played fast enough, a short trace is a burst that fewer replicas survive.
            enough = replace(found, replicas=max(found.replicas, least - spare))
            found = with_spares(search, enough, spare, [found.conditions])
        least = found.replicas if found else least
        yield found


def _for_period(
    search: Search, robust: Trial, spare: int, period_s: tuple[float, float], share: float
) -> Trial | None:
    if not share:
        return Trial(robust.design, 1 + spare)
    found = _needed(search, robust, 1.0, period_s, share)
    return with_spares(search, found, spare, [found.conditions]) if found else None


def _periods(search: Search) -> list[tuple[float, float, int]]:
    """Each hour's start, end and requests. A short trace has shorter periods, a long one days."""
    trace = search.evaluator.trace
    width = HOUR_S if trace.span_s > 1.5 * HOUR_S else usual_window_s(trace)
    if trace.span_s > 31 * DAY_S:
        width = DAY_S * math.ceil(trace.span_s / (366 * DAY_S))
    if width < SHORTEST_PERIOD_S:
        return []
    starts = np.arange(round(trace.span_s / width)) * int(width)  # a short rest joins the last one
    firsts = np.searchsorted(trace.arrival_ns, trace.arrival_ns[0] + starts * NS)
    ends, sizes = [*starts[1:].tolist(), trace.span_s + 1], np.diff(firsts, append=len(trace))
    return list(zip(starts.tolist(), ends, sizes.tolist(), strict=True))


def _schedule(
    search: Search,
    fleet: Trial,
    periods: list[tuple[float, float, int]],
    needed: list[Trial | None],
) -> ScalingSchedule | None:
    if not periods:
        return None
    span, used = search.evaluator.trace.span_s, 0.0
    rows: list[SchedulePeriod] = []
    for (start, end, count), found in zip(periods, needed, strict=True):
        seconds = min(end, span) - start
        used += (found or fleet).gpus * seconds
        rows.append(
            {
                "start_s": start,
                "end_s": start + seconds,
                "requests_per_s": count / seconds,
                "replicas": found.replicas if found else None,
            }
        )
    return {"period_s": periods[0][1], "periods": rows, "saving": 1 - used / span / fleet.gpus}
