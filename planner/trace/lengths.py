"""Token counts drawn to match a histogram: its count in every bin, and every interval's sum."""

import numpy as np
from numpy.random import RandomState

from planner.trace.intervals import Floats, Histogram, whole
from planner.trace.trace import MAX_TOKENS, Ints

# Sigmas of log-normal lengths, where only sums are known. The usual is the chat preset's.
LEAST_SPREAD, USUAL_SPREAD, MOST_SPREAD = 0.3, 0.8, 1.2
FEWEST_INTERVALS = 10
MOST_SIGMAS = 2.5
LONGEST_GUESS = 120_000  # an invented tail must not be what a 128k model refuses
ROOM = 0.97  # the share of a model's limit that a prompt may take, beside its output
EVEN, NARROWEST = 2.0, 10_000.0  # concentrations of a Beta distribution


def draw_lengths(histogram: Histogram, random: RandomState, wider: float = 0.0) -> Ints:
    """One for each that it counted, interval after interval, in random order within each.

    `wider` is added to the sigma of lengths of which only sums are known.
    """
    counts = whole(histogram.counts)
    interval, bins = np.divmod(np.arange(counts.size).repeat(counts.ravel()), counts.shape[1])
    bins = bins[np.argsort(interval + random.random_sample(len(bins)))]
    low, top = np.floor(histogram.low) + 1, np.floor(histogram.high).clip(1, MAX_TOKENS)
    low = np.minimum(low, top)
    sums = _where_counted(histogram.sums, counts.sum(axis=1))
    mean, high, concentration = _bins(histogram, counts, sums, low)
    place = ((mean - low) / np.maximum(high - low, 1)).clip(1e-3, 1 - 1e-3)[bins]
    low, high, top = low[bins], high[bins], top[bins]
    drawn = low + (high - low) * random.beta(place * concentration, (1 - place) * concentration)
    if (rows := histogram.is_unbinned[bins]).any():
        left = sums - np.bincount(interval[~rows], drawn[~rows], len(sums))
        drawn[rows], high[rows] = _log_normal(
            left, interval[rows], spread(histogram) + wider, random
        )

    sums = np.where(np.isnan(sums), np.bincount(interval, drawn, len(sums)), sums)
    drawn = _moved(drawn, interval, sums, low, high)
    # What an interval could not take goes to the others, and only at last beyond the bins.
    everyone, total = np.zeros_like(interval), sums.sum(keepdims=True)
    for least, most in ((low, high), (low, top), (1.0, float(MAX_TOKENS))):
        drawn = _moved(drawn, everyone, total, least, most)
    floor = np.floor(drawn)
    return np.asarray(floor.astype(np.int64) + whole(drawn - floor))


def _where_counted(sums: Floats, counts: Ints) -> Floats:
    """Tokens of an interval in which nothing ended go to the next in which something did."""
    counted = np.flatnonzero(counts)
    following = np.searchsorted(counted, np.arange(len(sums))).clip(max=len(counted) - 1)
    return np.asarray(np.bincount(counted[following], sums, len(sums)), float)


def _bins(
    histogram: Histogram, counts: Ints, sums: Floats, low: Floats
) -> tuple[Floats, Floats, float]:
    """Each bin's mean and longest likely value, and how closely values keep to their bin's mean.

    An interval's sum is its counts times the bins' means, so many intervals give the means by
    regression. It is drawn towards a bin's geometric middle, which stands where they say little.
    """
    open_ended = np.isinf(histogram.high)
    high = np.maximum(np.floor(np.where(open_ended, 2 * low, histogram.high)), low)
    high = high.clip(max=MAX_TOKENS)
    mean, width = np.where(open_ended, 1.15 * low, np.sqrt(low * high)), high - low + 1
    rows = ~np.isnan(sums) & counts.any(axis=1) & ~counts[:, histogram.is_unbinned].any(axis=1)
    counted, sums = counts[rows], sums[rows]
    variance = width**2 / 12
    weighted = counted.T / (counted @ variance)
    normal = weighted @ counted + np.diag(1 / variance)
    mean = mean + np.linalg.solve(normal, weighted @ (sums - counted @ mean))
    mean = mean.clip(low, np.where(open_ended, MAX_TOKENS, high))
    high = np.where(open_ended, 2 * mean - low, high)
    # No request was longer than its model's limit, which is usually a power of two.
    used = counts.any(axis=0)
    longest = low == low[used].max()
    limit = np.maximum(ROOM * 2 ** np.ceil(np.log2(mean)), 1.02 * mean)
    high = np.ceil(np.where(longest, np.minimum(high, limit), high))
    if len(sums) < 3 * used.sum():
        return mean, high, EVEN
    scatter = np.mean((sums - counted @ mean) ** 2 / (counted @ ((mean - low) * (high - mean)) + 1))
    return mean, high, float(np.clip(1 / (scatter + 1e-9) - 1, EVEN, NARROWEST))


def spread(histogram: Histogram) -> float:
    """The sigma at which the means of neighbouring intervals would differ as much as they do."""
    counts = histogram.counts.sum(axis=1)
    used = (counts >= 1) & (histogram.sums > 0)
    if used.sum() < FEWEST_INTERVALS:
        return USUAL_SPREAD
    counts, means = counts[used], histogram.sums[used] / counts[used]
    variance = np.mean(np.diff(means) ** 2 / (1 / counts[1:] + 1 / counts[:-1]))
    sigma = np.sqrt(np.log1p(variance / np.average(means, weights=counts) ** 2))
    return float(np.clip(sigma, LEAST_SPREAD, MOST_SPREAD))


def _log_normal(
    sums: Floats, interval: Ints, sigma: float, random: RandomState
) -> tuple[Floats, Floats]:
    """Lengths with about those sums, and the most that each may grow to."""
    shares = np.exp(sigma * random.standard_normal(len(interval)).clip(-MOST_SIGMAS, MOST_SIGMAS))
    wanted = sums[interval]
    most = np.ceil(1.25 * wanted / np.bincount(interval)[interval]).clip(LONGEST_GUESS, MAX_TOKENS)
    return (wanted * shares / np.bincount(interval, shares)[interval]).clip(1, most), most


def _moved(
    values: Floats, group: Ints, sums: Floats, low: Floats | float, high: Floats | float
) -> Floats:
    """Move a group's values by one share of the way to their bounds, to reach its sum."""
    missing = sums - np.bincount(group, values, len(sums))
    missing[np.abs(missing) < 0.25] = 0
    room = np.where(missing[group] > 0, high - values, low - values)
    available = np.bincount(group, room, len(sums))
    share = np.divide(missing, available, out=np.zeros(len(sums)), where=available != 0)
    return np.asarray(values + room * share.clip(0, 1)[group])
