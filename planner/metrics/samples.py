"""Latency distributions."""

import math
from dataclasses import dataclass

import numpy as np

from planner.engine.jit import Array
from planner.replay import Replay


@dataclass(frozen=True)
class Samples:
    """Latencies in milliseconds, shortest first, each seen `counts` times."""

    values: Array
    counts: Array

    def statistic(self, percentile: float | None) -> float | None:
        """The mean, or a linearly interpolated percentile. None without samples."""
        if not len(self.values):
            return None
        if percentile is None:
            return float(np.average(self.values, weights=self.counts))
        ends = np.cumsum(self.counts)
        place = round(percentile / 100 * int(ends[-1] - 1), 6)
        around = np.searchsorted(ends, (math.floor(place), math.ceil(place)), side="right")
        low, high = map(float, self.values[around])
        return high if high in (low, math.inf) else low + (high - low) * (place % 1)

    def served(self) -> "Samples":
        finite = np.searchsorted(self.values, np.inf)
        return Samples(self.values[:finite], self.counts[:finite])


def samples(replay: Replay, metric: str) -> Samples:
    if metric != "itl":
        values = replay.latency_ms(metric)
        values = np.sort(values[~np.isnan(values)])
        return Samples(values, np.ones(len(values), np.int8))
    gaps = replay.measured.gaps
    gaps = gaps[np.argsort(gaps["total"] / gaps["tokens"])]
    values, counts = gaps["total"] / gaps["tokens"] / 1e6, gaps["tokens"]
    if not replay.completed.all():
        owed = np.maximum(replay.trace.output_tokens - 1 - replay.generated, 1)
        values, counts = np.append(values, np.inf), np.append(counts, owed[~replay.completed].sum())
    return Samples(values, counts)
