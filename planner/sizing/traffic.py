"""A plan's range for the traffic, the stretch that decides its count, and what to warn of."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from planner.metrics.guesses import synthesized
from planner.metrics.notices import Code, Notice
from planner.sizing.bursts import search_of
from planner.sizing.results.sampling import DecidingStretch, TrafficRange, UnseenBursts
from planner.sizing.sampling import Ends, ends
from planner.sizing.search import Search
from planner.sizing.stretches import Stretches
from planner.sizing.trial import Trial
from planner.trace.trace import NS, Trace

FEWEST_STRETCHES = 6  # that hold requests
SETTLED = 0.1  # of the minimum; an end that is so near, or one replica away, is settled


def traffic_range(
    search: Search,
    minimum: Trial,
    recommended: Trial,
    cost_range: list[int],
    bursts: UnseenBursts | None,
) -> TrafficRange:
    """Of the minimum's design, at the central step cost."""
    stretches, least, gpus = Stretches(search, minimum), minimum.replicas, minimum.design.gpus
    measured = bool(np.count_nonzero(np.bincount(stretches.of_request)) >= FEWEST_STRETCHES)
    low, high, bounded = ends(stretches) if measured else Ends(least, least, True)
    low = least if search.replicas else low  # as in the range for step costs
    moves, each = max(high - least, least - low), gpus(1) - gpus(0)
    if bursts:
        high = least + _together(high - least, ((bursts["gpus"] or 0) - minimum.gpus) / each)
        bounded = bounded and bursts["gpus"] is not None
    below, above = (abs(end - minimum.gpus) / each for end in cost_range)
    overall = max(1, least - _together(least - low, below)), least + _together(high - least, above)
    # An end's distance falls with the root of the log's length.
    longer = math.ceil(round((moves / max(1, SETTLED * least)) ** 2, 6))
    paid = replace(search, spare=0).expense
    return {
        "gpus_range_traffic": [gpus(low), gpus(high)],
        "gpus_range_overall": [
            min(gpus(overall[0]), cost_range[0]),
            max(gpus(overall[1]), cost_range[1]) if high > least else cost_range[1],
        ],
        "sampling": {
            "measured": measured,
            "bounded": bounded,
            "recommended_covers": paid(recommended) >= paid(replace(minimum, replicas=high)),
            "log_multiple": max(1, longer),
            "deciding_stretch": _deciding(search, stretches) if low < least else None,
        },
    }


def _together(one: float, other: float) -> int:
    """Independent errors add as squares."""
    return round(math.hypot(one, max(other, 0)))


def _deciding(search: Search, stretches: Stretches) -> DecidingStretch | None:
    """The stretch that one replica fewer fails worst, if the rest of the trace needs fewer."""
    fleet = stretches.fleet
    if not len(excess := stretches.at(fleet.replicas - 1).excess):
        return None
    worst = int(excess[excess.sum(axis=1).argmax()].argmax())
    others = np.delete(np.arange(len(stretches)), worst)
    guess = min(
        (n for n, at in stretches.scored.items() if (at.excess[:, others].sum(axis=1) <= 0).all()),
        default=fleet.replicas,
    )
    rest = search_of(stretches.trace.take(np.flatnonzero(stretches.of_request != worst)), search)
    found = rest.fewest(replace(fleet, replicas=min(guess, fleet.replicas - 1)))
    if not found or found.replicas >= fleet.replicas:
        return None
    start_s, end_s = (stretches.edges_ns[worst : worst + 2] / NS).round(3).tolist()
    return {
        "start_s": start_s,
        "end_s": end_s,
        "requests": len(stretches.trace) - len(rest.evaluator.trace),
        "gpus_without": found.gpus,
    }


def traffic_notices(
    trace: Trace, found: TrafficRange, bursts: UnseenBursts | None, minimum: Trial
) -> Iterator[Notice]:
    sampling, high = found["sampling"], found["gpus_range_traffic"][1]
    source = "Size on a request log" if trace.metered else "Size on a longer log"
    settled = sampling["log_multiple"] == 1 and not trace.metered
    if not sampling["bounded"]:
        yield Notice(
            Code.SAMPLE_DECIDES,
            "The recommended fleet may miss the SLO on another sample of the same traffic, and "
            "more replicas would not help: parts of this one are over a limit on far more.",
            "Loosen the SLO, or try a faster GPU or layout.",
        )
    elif not sampling["recommended_covers"]:
        gpu = minimum.deployment.gpu
        yield Notice(
            Code.SAMPLE_DECIDES,
            "The recommended fleet may miss the SLO on another sample of the same traffic, which "
            f"could need {high:,} × {gpu.label if gpu else 'GPU'}.",
            "Add --headroom." if settled else f"{source}, or add --headroom.",
        )
    if bursts and trace.metered:
        allowed = "so the range allows for strong ones"
        if trace.has_counted_hits:
            allowed += ", and for cache hits that share no KV memory"
        unbounded = "and strong ones would miss the SLO on any number of these replicas"
        yield synthesized(trace.metered.intervals, allowed if bursts["gpus"] else unbounded)
