"""Traffic that was counted and not logged: what metrics or usage buckets say of each interval."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from planner.errors import InputError
from planner.trace.options import Shape

Floats = NDArray[np.float64]

LONGEST_INTERVAL_S = 3600
UNSEEN = "and can need more GPUs"
MAX_INTERVALS = 1_000_000


@dataclass(frozen=True)
class Histogram:
    """For each interval, how many values fell in each bin, and their sum.

    A bin is above its `low`, up to its `high`. Bins overlap where servers differ in their edges.
    """

    low: Floats
    high: Floats
    counts: Floats  # by interval and bin
    sums: Floats  # NaN where unknown

    @classmethod
    def unbinned(cls, counts: Floats, sums: Floats) -> Self:
        return cls(np.zeros(1), np.full(1, np.inf), counts[:, None], sums)

    @classmethod
    def total(cls, parts: Sequence["Histogram"]) -> Self:
        bins: dict[tuple[float, float], Floats] = {}
        for part in parts:
            for low, high, counts in zip(part.low, part.high, part.counts.T, strict=True):
                bins[low, high] = bins.get((low, high), 0) + counts
        low, high = np.array(list(bins)).T
        sums = np.sum([part.sums for part in parts], axis=0)
        return cls(low, high, np.column_stack(list(bins.values())), sums)

    @property
    def is_unbinned(self) -> NDArray[np.bool_]:
        """Which bins say nothing of a value's size."""
        return np.asarray((self.low == 0) & np.isinf(self.high))

    def rows(self, rows: slice) -> "Histogram":
        return Histogram(self.low, self.high, self.counts[rows], self.sums[rows])


@dataclass(frozen=True)
class Intervals:
    """Intervals of one length, end to end. Counts may be fractions, where samples are missing."""

    format: str
    step_s: float
    requests: Floats
    prompt: Histogram
    output: Histogram
    hit_rate: Floats | None = None  # of prompt tokens
    started: Floats | None = None  # first tokens, which follow arrivals more closely than ends do
    latency_ms: Mapping[str, Histogram] = field(default_factory=dict)  # measured; by metric
    servers: Floats | None = None  # how many served it, where each has series of its own
    resolution_s: float = 0.0  # longer than a step, if the step was shorter than a scrape

    @property
    def blind_s(self) -> float:
        """Bursts that are shorter than this do not show."""
        return max(self.step_s, self.resolution_s)

    @property
    def origin(self) -> str:
        every = f"{self.blind_s:,.0f}" if self.blind_s >= 1 else f"{self.blind_s:g}"
        lengths = "" if self.has_lengths else ", with an assumed spread of lengths"
        return f"synthesized from counts for every {every} s{lengths}"

    def caveat(self, effect: str = UNSEEN) -> str:
        """`effect` says what bursts that are shorter than an interval could do."""
        return (
            f"The requests were {self.origin}, and arrive at random within each interval. Shorter "
            f"bursts are unknown, {effect}."
        )

    @property
    def has_lengths(self) -> bool:
        """Whether the spread of lengths is known, and not only their means."""
        return not any(h.counts[:, h.is_unbinned].any() for h in (self.prompt, self.output))


@dataclass(frozen=True)
class Metered:
    """How a trace was made from intervals, which is all that it takes to make another."""

    intervals: Intervals
    seed: int
    shape: Shape = field(default_factory=Shape)
    own_histories: bool = False  # whether hits take KV memory for each request, as chats' do


def check_steps(step_s: float, count: float, remedy: str) -> None:
    if step_s > LONGEST_INTERVAL_S:
        raise InputError(
            f"Its intervals last {step_s / 3600:.3g} hours, which hides the daily peak that a "
            f"fleet is sized for. {remedy} of at most an hour, and best a minute or less."
        )
    if count > MAX_INTERVALS:
        raise InputError(
            f"It spans {count:,.0f} intervals of {step_s:g} s, over the limit of "
            f"{MAX_INTERVALS:,}. Check its times, or export a shorter range."
        )


def whole(counts: Floats) -> NDArray[np.int64]:
    """Round so that every running total down the first axis is within a half of its own."""
    return np.diff(np.floor(np.cumsum(counts, axis=0) + 0.5), axis=0, prepend=0).astype(np.int64)
