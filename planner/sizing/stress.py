"""What would break the recommended fleet, and what other traffic would need."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from planner.metrics.attribution import attribution
from planner.metrics.buckets import usual_window_s
from planner.sizing.fleets import FleetDescriber, judged_fleet
from planner.sizing.search import Search
from planner.sizing.trial import Trial
from planner.trace.shape import fullest
from planner.trace.trace import NS

GROWTH = (1.5, 2.0, 4.0)
CURVE = (0.25, 0.5, 0.75, 0.9, 1, 1.1)  # loads to chart, as shares of the last one that holds
SHORTEST_PERIOD_S = 60  # a shorter one, replayed from an empty fleet, would look too easy
HOUR_S, DAY_S = 3600, 86_400
QUESTIONS_AT_ONCE = 32


def stress_test(
    search: Search, fleet: Trial, robust: Trial, describer: FleetDescriber
) -> dict[str, Any]:
    """`robust` is `fleet` without its spares, under the conditions that it was sized for."""
    spare = describer.question.spare
    periods = _periods(search)
    jobs: list[Callable[[], Any]] = [partial(_breaking_point, search, fleet, describer)]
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
    # Played fast enough, a short trace is a burst that fewer replicas survive.
    least, grown = 0 if "replicas" in describer.question.given() else fleet.replicas, []
    for load, found in zip(GROWTH, needed, strict=False):
        least = max(least, found.replicas if found else 0)
        gpus = found and found.design.gpus(least)
        grown.append({"load": load, "replicas": found and least, "gpus": gpus})
    schedule = _schedule(search, fleet, periods, needed[len(GROWTH) :])
    return {
        **breaking,
        "replica_loss": _loss(fleet, describer),
        "growth": grown,
        "schedule": schedule,
    }


def _loss(fleet: Trial, describer: FleetDescriber) -> dict[str, Any]:
    """One replica goes as the busiest stretch begins, and does not come back."""
    arrival = describer.trace.arrival_ns
    first, _ = fullest(arrival, round(usual_window_s(describer.trace) * NS))
    at_s = round(int(arrival[first] - arrival[0]) / NS, 3)
    after = describer.describe(replace(fleet, design=fleet.design.changed(fail_replica_at_s=at_s)))
    return {
        "at_s": at_s,
        "met": after["met"],
        "slo": after["predicted"]["slo"],
        "unserved": after["predicted"]["requests"]["rejected"],
        "replay_command": after["replay_command"],
    }


def _breaking_point(search: Search, fleet: Trial, describer: FleetDescriber) -> dict[str, Any]:
    """The multiple of the traffic at which the fleet first misses, at the central step cost."""
    holds, breaks = search.breaking_load(fleet)
    loads = {1.0, breaks or holds, *(round(share * holds, 2) for share in CURVE)}
    curve = search.run(fleet.loaded(load).to_completion() for load in sorted(loads))
    found = None
    if breaks:
        broken = fleet.loaded(breaks).to_completion()
        missed = [check for check in judged_fleet(broken, curve[broken])["slo"] if not check["met"]]
        first = max(missed, key=lambda check: check["use"] or math.inf)["slo"]
        causes = attribution(describer.replay(broken, explain=True))
        cause = causes["ttft" if first.startswith("ttft") else "e2e"] if causes else {}
        cause = causes if causes and "%:" in first else cause
        found = {"load": breaks, "first": first} | {
            k: cause.get(k) for k in ("binding", "sentence")
        }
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
) -> Trial | None:
    """The fleet for other traffic, about `share` of the trace's, with the same margins."""
    if not share:
        return Trial(robust.design, 1 + spare)
    design = robust.design
    if load > 1 and (pool := design.deployment.prefill_replicas):
        design = design.changed(prefill_replicas=math.ceil(pool * load))
    conditions = replace(robust.conditions, load=robust.conditions.load * load, period_s=period_s)
    found = search.fewest(Trial(design, math.ceil((robust.replicas - 0.5) * share), conditions))
    return found and Trial(design, found.replicas + spare)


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
    ends, counts = [*starts[1:].tolist(), trace.span_s + 1], np.diff(firsts, append=len(trace))
    return list(zip(starts.tolist(), ends, counts.tolist(), strict=True))


def _schedule(
    search: Search,
    fleet: Trial,
    periods: list[tuple[float, float, int]],
    needed: list[Trial | None],
) -> dict[str, Any] | None:
    if not periods:
        return None
    span, rows, used = search.evaluator.trace.span_s, [], 0.0
    for (start, end, count), found in zip(periods, needed, strict=True):
        seconds = min(end, span) - start
        used += (found or fleet).gpus * seconds
        rows.append(
            {
                "start_s": start,
                "end_s": start + seconds,
                "requests_per_s": count / seconds,
                "replicas": found and found.replicas,
            }
        )
    return {"period_s": periods[0][1], "periods": rows, "saving": 1 - used / span / fleet.gpus}
