"""One server's counters, as what each rose by in every interval, across restarts."""

from collections.abc import Sequence
from datetime import UTC, datetime

import numpy as np
from numpy.typing import NDArray

from planner.errors import InputError
from planner.trace.intervals import Floats, Histogram
from planner.trace.prometheus import names
from planner.trace.prometheus.replies import RAW, Series
from planner.trace.prometheus.servers import Labels
from planner.trace.prometheus.twins import LONGEST_SCRAPE_S, restarts_of
from planner.trace.table import printable

# A counter that starts from zero cannot have gained more in a step than this many of its best.
MOST_AT_START, FEW = 10, 50
COUNTS = (
    *(f"{name}_{part}" for name in names.PROMPT for part in ("count", "bucket")),
    *names.ENDED,
)


def date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Server:
    def __init__(self, labels: Labels, series: Sequence[Series], grid: Floats) -> None:
        self.labels, self.series, self.grid = dict(labels), series, grid
        self.step_s = float(grid[1] - grid[0])
        self.first = min(each.times[0] for each in series)
        self.last = max(each.times[-1] for each in series)
        self.address = next((self.labels[k] for k in names.ADDRESSES if k in self.labels), None)
        self.name = f"server {printable(self.address)}" if self.address else "the server"
        self.restarts = restarts_of(series)
        self.times, self.counted = self._requests()
        rises = np.diff(self.counted)
        self.most = MOST_AT_START * rises[~np.isin(self.times[1:], self.restarts)].max(initial=0)
        self._check_restarts()
        self.late = self.first > grid[0] + 0.999 * self.step_s
        self.young = self.counted[0] <= self.most + FEW
        self.repeats, self.scrape_s = self._repeats()

    def _requests(self) -> tuple[Floats, Floats]:
        """Some count of its requests as it was sampled, by which to judge the rest."""
        counts = (s for name in COUNTS for s in self.series if s.name == name)
        first = next(counts, None) or self.series[0]
        same = [each for each in self.series if each.name == first.name]
        fullest = max(same, key=lambda each: each.values.max())
        return fullest.times, fullest.values

    def _check_restarts(self) -> None:
        if not len(self.restarts):
            if any(
                s.summed and "second" not in s.name and (s.values % 1).any() for s in self.series
            ):
                raise InputError(f"Its series have fractions, so they are rates, not counts. {RAW}")
            return
        steps = np.diff(self.times, prepend=self.times[0]) / self.step_s
        after = np.isin(self.times, self.restarts)
        if len(self.restarts) > max(3, len(self.times) / 5):
            why = (
                f"The counters of {self.name} fall {len(self.restarts):,} times, too often for "
                "restarts. They are rates or increases, or one address is scraped for several pods."
            )
        elif any(each.summed for each in self.series) and not self.address:
            why = (
                f"A sum over servers falls at {date(self.restarts[0])}, as when one restarts or "
                "leaves, and does not say what the others served then."
            )
        elif (high := after & (self.counted > self.most * steps + FEW)).any():
            why = (
                f"The counters of {self.name} fall at {date(self.times[high][0])}, but not to near "
                "zero as in a restart. They seem to be a sum over several pods."
            )
        else:
            return
        raise InputError(f"{why} {RAW}")

    def _repeats(self) -> tuple[Floats, float]:
        """A query whose step is shorter than a scrape repeats samples, at a steady beat."""
        changed = np.flatnonzero(np.diff(self.counted)) + 1
        beats = np.diff(changed)
        if len(beats) >= 10:
            usual = int(np.percentile(beats, 10))
            steady = (beats == usual) | (beats == usual + 1)
            busy = usual > 1 or np.median(np.diff(self.counted)[changed - 1]) >= 10
            scrape_s = float(beats[steady].mean()) * self.step_s
            if busy and steady.mean() > 0.9 and 1.05 * self.step_s < scrape_s <= LONGEST_SCRAPE_S:
                rows = np.arange(1, len(self.times) - 1)
                since = rows - np.append(0, changed)[np.searchsorted(changed, rows, "right")]
                return self.times[rows[(since > 0) & (since <= usual)]], scrape_s
        return np.empty(0), self.step_s

    def _rise(self, series: Series) -> Floats:
        fresh = ~np.isin(series.times, self.repeats)
        fresh[[0, -1]] = True
        times, values = series.times[fresh], series.values[fresh]
        restarted = np.diff(np.searchsorted(self.restarts, times, "right")) > 0
        total = np.append(0, np.cumsum(np.where(restarted, values[1:], np.diff(values))))
        if self._starts_from_zero(series):
            times, total = np.append(times[0] - self.step_s, times), np.append(0, total + values[0])
        return np.asarray(np.diff(np.interp(self.grid, times, total)))

    def _starts_from_zero(self, series: Series) -> bool:
        """A new pod's series do, and those that SGLang creates on first use.

        A whole metric that starts late on an old server was only queried from a later time.
        """
        start = series.times[0] - 0.999 * self.step_s
        return bool(start > self.span(series.name)[0] or (self.young and start > self.grid[0]))

    def counter(self, *choices: str, **labels: str) -> Floats | None:
        """The rise of the first of these that it has, over all series with those labels."""
        for name in choices:
            found = [
                s for s in self.series if s.name == name and labels.items() <= s.labels.items()
            ]
            if found:
                return np.asarray(np.sum([self._rise(each) for each in found], axis=0))
        return None

    def is_up(self) -> NDArray[np.bool_]:
        """In each interval. One that is silent and then counts from zero was down meanwhile."""
        middle = (self.grid[1:] + self.grid[:-1]) / 2
        following = self.times[np.searchsorted(self.times, middle).clip(0, len(self.times) - 1)]
        down = np.isin(following, self.restarts) & (following - middle > LONGEST_SCRAPE_S)
        return np.asarray((self.first < middle) & (middle < self.last) & ~down)

    def span(self, name: str) -> tuple[float, float]:
        found = [each.times for each in self.series if each.name == name]
        return min(t[0] for t in found), max(t[-1] for t in found)

    def histogram(self, choices: Sequence[str], unit: float = 1.0) -> Histogram | None:
        for name in choices:
            counts, sums = (self.counter(f"{name}_{part}") for part in ("count", "sum"))
            sums = np.full(len(self.grid) - 1, np.nan) if sums is None else sums * unit
            below: dict[float, Floats] = {}
            for each in self.series:
                if each.name == f"{name}_bucket":
                    edge = _edge(each) * unit
                    below[edge] = below.get(edge, 0) + self._rise(each)
            if below and np.inf not in below:
                if counts is None:
                    raise InputError(f'{name}_bucket of {self.name} lacks le="+Inf". {RAW}')
                below[np.inf] = counts
            if below:
                edges = np.array(sorted(below))
                # An edge that is gone, or has yet to come, counts nothing of its own.
                cumulative = np.column_stack([below[edge] for edge in edges])
                cumulative = np.maximum.accumulate(np.minimum(cumulative, cumulative[:, -1:]), 1)
                return Histogram(
                    np.append(0, edges[:-1]), edges, np.diff(cumulative, prepend=0), sums
                )
            if counts is not None and not np.isnan(sums).any():
                return Histogram.unbinned(counts, sums)
        return None


def _edge(series: Series) -> float:
    try:
        if (edge := float(series.labels["le"])) >= 0:
            return edge
    except (KeyError, ValueError):
        pass
    raise InputError(f"A series of {series.name} has no edge in its label le. {RAW}")
