"""How far the count could move on another sample of the same traffic.

Three things move it. Another mix of the stretches that were seen is found by resampling their late
requests. A stretch worse than any seen is extrapolated from the worst few. And where only keeping
up decides the count, it follows the amount of work.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from planner.deployment import MAX_REPLICAS
from planner.simulator.jit import Array
from planner.sizing.stretches import Stretches

DRAWS = 1000
EACH_SIDE = 0.04  # the share of draws that is left out at either end
WORST = 4  # stretches whose needs give the tail's scale
REACH = 7.0  # times that scale, beyond the worst; so few stretches give it only roughly
ABRUPT = 0.6  # among independent stretches, about the scale over the height of the two peaks
FARTHEST = 4  # times the minimum: a stretch that misses on so many is not short of replicas
SPREAD = 2.5  # standard errors between two samples' means, nine times in ten
PRECISION = 4  # an end is found to within this part of its distance from the minimum


class Ends(NamedTuple):
    """In replicas."""

    low: int
    high: int
    bounded: bool  # False if some samples would miss on any number


def ends(stretches: Stretches) -> Ends:
    least, count = stretches.fleet.replicas, len(stretches)
    most = max(
        least, min(FARTHEST * (least + 1), MAX_REPLICAS // stretches.fleet.deployment.split.dp)
    )
    # Two samples differ by twice the variance of one, as do draws of half as many stretches.
    mixes = np.random.RandomState(0).multinomial(count // 2, [1 / count] * count, DRAWS).T

    def passing(replicas: int) -> float:
        scores = stretches.at(replicas)
        return float((scores.excess @ mixes <= 0).all(axis=0).mean()) * (scores.capacity == 1)

    low = _first(lambda n: passing(n) < EACH_SIDE, least - 1, 0) + 1
    high = _first(lambda n: passing(n) >= 1 - EACH_SIDE, least, most + 1)
    if not (bounded := high <= most):
        high = _first(lambda n: passing(n) >= passing(most) - 2 * EACH_SIDE, least, most)
    high = max(high, math.ceil(_unseen(stretches)))
    if low > 1 and (capacity := stretches.at(low - 1).capacity) < 1:
        need, error = min((low - 1) / capacity, low), SPREAD * _error_of_work(stretches)
        low, high = (
            min(low, math.ceil(need / (1 + error))),
            max(high, math.ceil(need * (1 + error))),
        )
    return Ends(low, high, bounded)


def _first(holds: Callable[[int], bool], start: int, stop: int) -> int:
    """About the first size from `start` toward `stop` at which that holds, or else `stop`."""
    way, far = 1 if stop > start else -1, abs(stop - start)
    fails, steps = -1, 0
    while steps < far and not holds(start + way * steps):
        fails, steps = steps, far if steps == far - 1 else min(2 * steps + 1, far - 1)
    while steps - fails > max(1, steps // PRECISION):
        middle = (fails + steps) // 2
        fails, steps = (fails, middle) if holds(start + way * middle) else (middle, steps)
    return start + way * steps


def _unseen(stretches: Stretches) -> float:
    """What the worst stretch of another sample may need, if needs have an exponential tail.

    A smooth rise, such as a day's, spreads the needs too, but comes again. So the tail's scale is
    held to how far the worst stretches stand above their neighbours.
    """
    needs = _needs(stretches)
    *worst, threshold = np.argsort(needs)[::-1][: WORST + 1]
    around = np.pad(needs, 1, mode="reflect")
    standing_out = np.sort((needs - (around[:-2] + around[2:]) / 2)[worst].clip(0))[-2:]
    scale = min(needs[worst].mean() - needs[threshold], ABRUPT * standing_out.mean())
    return float(needs.max() + REACH * scale)


def _needs(stretches: Stretches) -> Array:
    """The replicas, in fractions, below which each stretch would miss the SLO for the whole trace.

    The inverse of a queue's latency is about linear in its capacity, which gives the fraction.
    """
    sizes = sorted(size for size in stretches.scored if size <= stretches.fleet.replicas)
    room = [1 / stretches.at(size).use.clip(1e-9) for size in sizes]
    if sizes[0] == 1:
        sizes, room = [0, *sizes], [np.zeros(len(stretches)), *room]
    rising = np.minimum.accumulate(np.array(room)[::-1])[::-1]
    return np.array([np.interp(1, each, sizes) for each in rising.T])


def _error_of_work(stretches: Stretches) -> float:
    """The standard error of the tokens a second, as a share of them."""
    trace = stretches.trace
    tokens = trace.prompt_tokens.astype(float) + trace.output_tokens
    rates = np.bincount(stretches.of_request, tokens, len(stretches)) / np.diff(stretches.edges_ns)
    return float(rates.std(ddof=1) / rates.mean() / math.sqrt(len(rates)))
