"""What would break the recommended fleet, and what other traffic would need."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from planner.metrics.cells import usual_window_s
from planner.sizing.fleets import Fleets, brief
from planner.sizing.search import Search
from planner.sizing.trial import Conditions, Trial
from planner.trace.trace import NS

GROWTH = (1.5, 2.0, 4.0)
MOST_LOAD = 64.0
LOAD_PRECISION = 1.02
CURVE = (0.25, 0.5, 0.75, 1.15)  # loads to chart, as shares of the one that breaks
SHORTEST_PERIOD_S = 60  # a shorter one, replayed from an empty fleet, would look too easy
HOUR_S, DAY_S = 3600, 86_400
QUESTIONS_AT_ONCE = 32


def outlook(search: Search, fleet: Trial, robust: Trial, fleets: Fleets) -> dict[str, Any]:
    """`robust` is `fleet` without its spares, under the conditions that it was sized for."""
    spare = fleets.question.spare
    periods = _periods(search)
    jobs: list[Callable[[], Any]] = [partial(_breaking_point, search, fleet, fleets)]
    jobs += [partial(_needed, search, robust, spare, load, None, load) for load in GROWTH]
    busiest = max((count for _, _, count in periods), default=1)
    jobs += [
        partial(_needed, search, robust, spare, 1.0, (start, end), count / busiest)
        for start, end, count in periods
    ]
    # Each job is a chain of replays. These threads only wait for the workers.
    pool = ThreadPoolExecutor(QUESTIONS_AT_ONCE)
    try:
        breaking, *needed = pool.map(lambda job: job(), jobs)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    tp = fleet.deployment.tp
    return breaking | {
        "growth": [
            {"load": load, "replicas": replicas, "gpus": replicas and replicas * tp}
            for load, replicas in zip(GROWTH, needed, strict=False)
        ],
        "schedule": _schedule(search, fleet, periods, needed[len(GROWTH) :]),
    }


def _breaking_point(search: Search, fleet: Trial, fleets: Fleets) -> dict[str, Any]:
    """The multiple of the traffic at which the fleet first misses, at the central step cost."""
    loads: set[float] = set()

    def at(load: float) -> Trial:
        loads.add(load)
        return replace(fleet, conditions=Conditions(load)).whole()

    holds, breaks = 1.0, 2.0
    while breaks <= MOST_LOAD and search.outcome(at(breaks)).met:
        holds, breaks = breaks, breaks * 2
    found = None
    if breaks <= MOST_LOAD:
        while breaks / holds > LOAD_PRECISION:
            middle = round(math.sqrt(holds * breaks), 2)
            holds, breaks = (middle, breaks) if search.outcome(at(middle)).met else (holds, middle)
        checks = brief(at(breaks), search.outcome(at(breaks)))["slo"]
        missed = [check for check in checks if not check["met"]]
        found = {"load": breaks, "first": max(missed, key=lambda c: c["use"] or math.inf)["slo"]}
    loads |= {1.0, *(round(share * holds, 2) for share in CURVE)}
    curve = search.run([at(load) for load in sorted(loads) if load <= max(CURVE) * breaks])
    return {
        "holds_to_load": holds,
        "breaks": found,
        "load_curve": [
            {"load": trial.conditions.load, "met": o.met, "slo": [c.to_json() for c in o.checks]}
            for trial, o in curve.items()
        ],
    }


def _needed(
    search: Search,
    robust: Trial,
    spare: int,
    load: float,
    period_s: tuple[float, float] | None,
    share: float,
) -> int | None:
    """Replicas for other traffic, about `share` of the trace's, with the same margins."""
    if not share:
        return 1 + spare
    conditions = replace(robust.conditions, load=robust.conditions.load * load, period_s=period_s)
    guess = math.ceil((robust.replicas - 0.5) * share)
    found = search.fewest(Trial(robust.design, guess, conditions))
    return found and found.replicas + spare


def _periods(search: Search) -> list[tuple[float, float, int]]:
    """Each hour's start, end and requests. A short trace has shorter periods, a long one days."""
    trace = search.bench.trace
    width = HOUR_S if trace.span_s > 1.5 * HOUR_S else usual_window_s(trace)
    if trace.span_s > 31 * DAY_S:
        width = DAY_S * math.ceil(trace.span_s / (366 * DAY_S))
    if width < SHORTEST_PERIOD_S:
        return []
    starts = np.arange(round(trace.span_s / width)) * int(width)  # a short rest joins the last one
    firsts = np.searchsorted(trace.arrival_ns, trace.arrival_ns[0] + starts * NS)
    ends, counts = [*starts[1:].tolist(), trace.span_s + 1], np.diff(firsts, append=len(trace))
    return list(zip(starts.tolist(), ends, counts.tolist(), strict=True))


def _schedule(
    search: Search, fleet: Trial, periods: list[tuple[float, float, int]], needed: list[int | None]
) -> dict[str, Any] | None:
    if not periods:
        return None
    span, rows, used = search.bench.trace.span_s, [], 0.0
    for (start, end, count), replicas in zip(periods, needed, strict=True):
        seconds = min(end, span) - start
        used += (replicas or fleet.replicas) * seconds
        rows.append(
            {
                "start_s": start,
                "end_s": start + seconds,
                "requests_per_s": count / seconds,
                "replicas": replicas,
            }
        )
    return {"period_s": periods[0][1], "periods": rows, "saving": 1 - used / span / fleet.replicas}
