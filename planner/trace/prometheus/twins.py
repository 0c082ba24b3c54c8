"""Whether two targets' samples are of the same counters, scraped at different moments."""

from collections.abc import Iterable, Sequence

import numpy as np

from planner.trace.intervals import Floats
from planner.trace.prometheus.replies import Series

LONGEST_SCRAPE_S = 150
FEWEST_TELLING = 16  # series with different gains, which takes histograms of varied requests


def restarts_of(series: Iterable[Series]) -> Floats:
    """One series may have regained its value by the next sample, but seldom all of them."""
    return np.unique(np.concatenate([each.times[1:][np.diff(each.values) < 0] for each in series]))


def are_twins(pairs: Sequence[tuple[Series, Series]]) -> bool:
    """Neither trails the other by more than a scrape, and the fresher leads in every series.

    Two engines that share the load may pass the first test, but each leads in some series.
    """
    if not pairs:
        return False
    restarts = restarts_of(each for pair in pairs for each in pair)
    both_ways = [*pairs, *((other, one) for one, other in pairs)]
    _, gains = np.hstack([_lead(*pair, LONGEST_SCRAPE_S, restarts) for pair in both_ways])
    times, leads = np.hstack([_lead(*pair, 0, restarts) for pair in pairs])
    crossed = np.intersect1d(times[leads > 0], times[leads < 0])
    return bool(len(gains) and gains.min() >= 0 and not len(crossed))


def are_telling(series: Iterable[Series]) -> bool:
    """Engines that take turns can keep pace in a few totals, or in all if requests are alike."""
    return len({float(np.ptp(each.values)) for each in series}) >= FEWEST_TELLING


def _lead(one: Series, other: Series, lag_s: float, restarts: Floats) -> Floats:
    """Its times, and its lead over what the other had that long before. None near a restart."""
    then = one.times - lag_s
    at = np.searchsorted(other.times, then, "right") - 1
    before = np.searchsorted(restarts, other.times[at] - LONGEST_SCRAPE_S)
    after = np.searchsorted(restarts, then + LONGEST_SCRAPE_S, "right")
    known = (at >= 0) & (one.times[0] <= then) & (then <= other.times[-1]) & (before == after)
    return np.array([one.times, one.values - other.values[at]])[:, known]
