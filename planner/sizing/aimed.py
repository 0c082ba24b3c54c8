"""The answer of `Search.load_limits` in fewer replays, for a page that someone is waiting on.

That bisection ends between two neighbouring loads. Each replay's distance from its limit says
about where, so only the loads there are replayed. The answer is the same wherever more load never
helps, and in any case the fleet was replayed at the load at which it is said to hold.
"""

import math
from dataclasses import replace

from planner.sizing.search import LIGHTER_LOADS, Search
from planner.sizing.trial import Outcome, Trial

Limits = tuple[float | None, float | None]

FEWEST_REQUESTS = 5000  # fewer replay quickly, and are too noisy to aim by
STEEPNESS = 3.5  # near its limit, a tail grows as about this power of the load
AT_EASE = 0.45  # of the limit; below it, latency says little of how far the limit is
# A clear miss is stopped early and costs little, so it pays to overshoot and come back.
UP, DOWN = 2.0, 1.15
MOST_AIMED, MOST_WHOLE = 14, 5  # replays, and whole ones near the limit, before it bisects


class _Met(Outcome):
    met = True


def can_aim(search: Search, fleet: Trial) -> bool:
    """Other sessions, whole clients and a scaling rule each make latency jump about with load."""
    trace, deployment = search.evaluator.trace, fleet.deployment
    jumps = trace.sessions or deployment.concurrency or deployment.autoscale
    return len(trace) >= FEWEST_REQUESTS and not jumps


def load_limits(search: Search, fleet: Trial, met: bool) -> Limits:
    """`met` is the fleet's verdict on the traffic as it is."""
    holds, breaks = (1.0, math.inf) if met else (0.0, 1.0)
    guess, replays, whole = UP if met else 1 / DOWN, 0, 0
    while True:
        if replays >= MOST_AIMED or whole >= MOST_WHOLE or not holds <= guess < breaks:
            guess = math.sqrt(max(holds, LIGHTER_LOADS[-1] / 2) * min(breaks, 2 * search.most_load))
        limits, ends = _if_it_held_to(guess, search, fleet)
        if not (open_ends := [load for load in ends if holds < load < breaks]):
            return limits
        load = min(open_ends, key=lambda end: abs(end - guess))
        outcome = search.outcome(fleet.loaded(load))
        holds, breaks = (load, breaks) if outcome.met else (holds, load)
        guess = load * _step(outcome)
        replays, whole = replays + 1, whole + (AT_EASE <= outcome.use < math.inf)


def _step(outcome: Outcome) -> float:
    if outcome.growth_per_s or not outcome.checks:
        return 1 / DOWN
    return UP if outcome.use < AT_EASE else max(outcome.use ** (-1 / STEEPNESS), 1 / UP)


def _if_it_held_to(load: float, search: Search, fleet: Trial) -> tuple[Limits, list[float]]:
    """What the bisection would answer, and the loads on either side that it would end on."""
    assumed = replace(
        search,
        workers=lambda trials: [_Met() if t.conditions.load <= load else Outcome() for t in trials],
        tick=lambda: None,
        tried={},
    )
    limits = assumed.load_limits(fleet)
    loads = sorted(trial.conditions.load for trial in assumed.tried)
    below = sum(each <= load for each in loads)
    return limits, loads[max(below - 1, 0) : below + 1]
