"""A workload in memory: one array per column, sorted by arrival."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from planner.errors import InputError
from planner.trace.intervals import Metered

NS = 10**9
UNITS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": NS}  # in nanoseconds
MAX_TOKENS = 100_000_000  # per prompt or output; the engine's keys and sums rely on it
MAX_ARRIVAL_NS = 2**62
MAX_REQUESTS = 100_000_000
MAX_HASHES = 200_000_000
PIECE = 2**16  # ids handled at once, which keeps work on millions of them in the CPU's cache

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
# "logged hits": the log says how much was cached, and which prefix that was is assumed.
# "session growth": a prompt that grew is taken to start with its session's last one.
# "assumed": by --shared-prefix or --prefix-hit-rate.
PrefixSource = Literal["known", "logged hits", "session growth", "assumed"]


def check_rows(count: int) -> None:
    if count > MAX_REQUESTS:
        raise InputError(f"That is over the limit of {MAX_REQUESTS:,} requests. Use fewer.")


def check_hashes(count: int, limit: int = MAX_HASHES) -> None:
    if count > limit:
        raise InputError(f"That is over the limit of {limit:,} prefix hashes. Use fewer requests.")


def offsets_of(counts: NDArray[Any]) -> Ints:
    """Where each of consecutive runs of these lengths starts, and where the last ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def ranges(starts: Ints | int, counts: NDArray[Any]) -> Ints:
    """The runs `starts[i]`, `starts[i] + 1`, … of `counts[i]` numbers each, end to end."""
    offsets = offsets_of(counts)
    numbers = np.repeat(starts - offsets[:-1], counts)
    for at in range(0, len(numbers), PIECE):
        numbers[at : at + PIECE] += np.arange(at, min(at + PIECE, len(numbers)))
    return numbers


def pieces(offsets: Ints) -> Iterator[tuple[slice, slice]]:
    """Stretches of rows that own about PIECE ids together, and where those ids lie."""
    edges = np.searchsorted(offsets, np.arange(0, offsets[-1], PIECE))
    for first, last in itertools.pairwise(np.union1d(edges, len(offsets) - 1).tolist()):
        yield slice(first, last), slice(offsets[first], offsets[last])


@dataclass(frozen=True)
class Prefixes:
    """Which prompts start alike. Request i owns `ids[offsets[i]:offsets[i + 1]]`.

    Each id stands for the next `tokens_per_hash` tokens of the prompt and for all before them:
    equal ids mean equal prefixes. Ids are dense, counted from zero. A request's ids may cover
    only the start of its prompt, or none of it; the rest is shared with nobody.
    """

    offsets: NDArray[np.int64]
    ids: NDArray[np.int64]
    tokens_per_hash: int

    @property
    def counts(self) -> Ints:
        return np.diff(self.offsets)

    @cached_property
    def owners(self) -> Ints:
        """By id, how many requests have it."""
        return np.bincount(self.ids)

    @cached_property
    def shared(self) -> Ints:
        """How many of each request's leading ids another request has too."""
        # Owners only dwindle along a prompt, so all requests are bisected at once.
        low, high = self.offsets[:-1].copy(), self.offsets[1:].copy()
        while len(rows := np.flatnonzero(low < high)):
            middle = (low[rows] + high[rows]) // 2
            shared = self.owners[self.ids[middle]] > 1
            low[rows[shared]], high[rows[~shared]] = middle[shared] + 1, middle[~shared]
        return low - self.offsets[:-1]

    def take(self, rows: Ints, raised: Ints | None = None, common: int = 0) -> "Prefixes":
        """Each row's ids from `common` on may be `raised`, which makes them another text's."""
        counts = self.counts[rows]
        offsets = offsets_of(counts)
        check_hashes(offsets[-1])
        ids = np.empty(offsets[-1], np.int64)
        for part, at in pieces(offsets):
            found = self.ids[ranges(self.offsets[rows[part]], counts[part])]
            if raised is not None:
                found = np.where(found < common, found, found + raised[part].repeat(counts[part]))
            ids[at] = found
        return Prefixes(offsets, dense(ids), self.tokens_per_hash)


def dense(ids: Ints) -> Ints:
    """Renumber ids that are not negative, in place, so that none is unused."""
    used = np.zeros(ids.max(initial=0) + 1, bool)
    used[ids] = True
    if not used.all():
        renumbered = np.cumsum(used, dtype=np.int64) - 1
        for at in range(0, len(ids), PIECE):
            ids[at : at + PIECE] = renumbered[ids[at : at + PIECE]]
    return ids


@dataclass(frozen=True)
class Sessions:
    """Which requests are turns of one conversation, and which waits for which in a closed loop.

    Request i is sent `think_ns[i]` after request `previous[i]` ends. That is an earlier one of its
    own session, and several may wait for it, as sub-agents do.
    """

    id: NDArray[np.int32]  # -1 for a request in no session; some numbers may be unused
    previous: NDArray[np.int64]  # -1 for a request that keeps its arrival time
    think_ns: NDArray[np.int64]

    @property
    def count(self) -> int:
        return int(np.count_nonzero(np.bincount(self.id + 1)[1:]))

    @property
    def later_turns(self) -> int:
        return int(np.count_nonzero(self.id >= 0)) - self.count

    @property
    def turns_without_pause(self) -> int:
        """Later turns that keep their arrival times in a closed loop."""
        return self.later_turns - int(np.count_nonzero(self.previous >= 0))

    def take(self, rows: Ints) -> "Sessions":
        """A turn waits for the last copy of its `previous` that is taken before it, if any."""
        wanted, size = self.previous[rows], len(rows)
        order = np.argsort(rows, kind="stable")
        places = np.searchsorted(rows[order] * size + order, wanted * size + np.arange(size))
        found = order[places - 1]
        linked = (places > 0) & (rows[found] == wanted)
        return Sessions(
            self.id[rows], np.where(linked, found, -1), np.where(linked, self.think_ns[rows], 0)
        )


@dataclass(frozen=True)
class Trace:
    """Requests in arrival order, equal arrivals in file order. Token counts are at least 1."""

    arrival_ns: NDArray[np.int64]
    prompt_tokens: NDArray[np.int32]
    output_tokens: NDArray[np.int32]
    request_id: NDArray[Any] | None = None  # strings; without them a request goes by its index
    priority: NDArray[np.int64] | None = None  # lower is served first
    tenant: NDArray[Any] | None = None
    max_tokens: NDArray[np.int32] | None = None  # at least the output; MAX_TOKENS where unset
    prefixes: Prefixes | None = None
    # Latencies that the log itself measured; NaN where a row has none.
    ttft_ms: NDArray[np.float64] | None = None
    e2e_ms: NDArray[np.float64] | None = None
    format: str = "native"
    time_unit: str = "s"  # how the log wrote arrivals: one of UNITS, "date" or "none"
    skipped: dict[str, int] = field(default_factory=dict)  # rows left out, by reason
    warnings: tuple[str, ...] = ()
    synthetic: bool = False  # whether any of it was generated, rather than logged
    prefix_source: PrefixSource = "known"  # ask `prefix_reuse`, which can also be "unknown"
    timed: "Trace | None" = None  # a sample with its latencies, once scaling has dropped them
    # After --busiest: the whole log's prompt and output tokens a second, over this stretch's.
    whole_log_rates: tuple[float, float] | None = None
    sessions: Sessions | None = None
    synthesized: bool = False  # whether it was made from a record of real traffic, not logged as is
    metered: Metered | None = None  # the metrics or usage buckets that it was synthesized from
    interval: NDArray[np.int32] | None = None  # each request's, while its measured latencies apply

    def __len__(self) -> int:
        return len(self.arrival_ns)

    @property
    def span_s(self) -> float:
        return int(self.arrival_ns[-1] - self.arrival_ns[0]) / NS

    @property
    def prefix_reuse(self) -> PrefixSource | Literal["unknown"]:
        stated = self.prefixes or self.prefix_source == "assumed"  # which may be to have none
        return self.prefix_source if stated else "unknown"

    @property
    def has_counted_hits(self) -> bool:
        """Whether its prefixes are one common text, which stands for the hits in some metrics."""
        return self.synthesized and self.prefix_reuse == "logged hits" and not self.sessions

    def ids(self) -> NDArray[Any]:
        return np.arange(len(self)) if self.request_id is None else self.request_id

    def take(self, rows: Ints) -> Self:
        """The requests at these positions."""
        columns: dict[str, Any] = {
            name: value.take(rows)
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray | Prefixes | Sessions)
        }
        return replace(self, **columns)

    def warn(self, *warnings: str) -> Self:
        return replace(self, warnings=(*self.warnings, *warnings))
