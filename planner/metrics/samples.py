"""Latency distributions."""

from dataclasses import dataclass

import numpy as np

from planner.replay import Replay
from planner.simulator.jit import Array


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
            return float(np.average(self.values, weights=self.counts if self._binned() else None))
        return float(self.at(percentile / 100 * (self.counts.sum(keepdims=True) - 1))[0])

    def at(self, ranks: Array) -> Array:
        """The samples at these ranks from 0, interpolated where a rank is not whole."""
        ranks = np.round(ranks, 6)
        around = np.array((ranks, np.ceil(ranks)), int)
        if self._binned():
            around = np.searchsorted(np.cumsum(self.counts), around, side="right")
        low, high = self.values[around]
        with np.errstate(invalid="ignore"):
            return np.where(np.isinf(high), high, low + (high - low) * (ranks % 1))

    def _binned(self) -> bool:
        return bool((self.counts != 1).any())

    def served(self) -> "Samples":
        finite = np.searchsorted(self.values, np.inf)
        return Samples(self.values[:finite], self.counts[:finite])


def samples(replay: Replay, metric: str) -> Samples:
    if metric != "itl":
        values = replay.latency_ms(metric)
        values.sort()  # which puts NaN last
        values = values[: np.searchsorted(values, np.nan)]
        return Samples(values, np.broadcast_to(1, len(values)))
    values, counts, _ = gaps(replay)
    order = np.argsort(values)
    return Samples(values[order], counts[order])


def gaps(replay: Replay) -> tuple[Array, Array, Array]:
    """Gaps between tokens: their lengths, counts and groups. Those never served are infinite."""
    bins, unserved = replay.measured.gaps, ~replay.completed
    owed = np.maximum(replay.trace.output_tokens[unserved] - 1 - replay.generated[unserved], 1)
    return (
        np.append(bins["total"] / bins["tokens"] / 1e6, np.full(len(owed), np.inf)),
        np.append(bins["tokens"], owed),
        np.append(replay.measured.gap_groups, replay.requests["group"][unserved]),
    )
