"""A workload in memory: one array per column, sorted by arrival."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from planner.errors import InputError

NS = 10**9
UNITS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": NS}  # in nanoseconds
MAX_TOKENS = 100_000_000  # per prompt or output; the engine's keys and sums rely on it
MAX_ARRIVAL_NS = 2**62
MAX_REQUESTS = 100_000_000
MAX_HASHES = 200_000_000

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
# "logged hits": the log says how much was cached, and which prefix that was is assumed.
# "assumed": by --shared-prefix or --prefix-hit-rate.
PrefixSource = Literal["known", "logged hits", "assumed"]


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
    return np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])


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

    def take(self, rows: Ints) -> "Prefixes":
        counts = self.counts[rows]
        ids = self.ids[ranges(self.offsets[rows], counts)]
        return Prefixes(offsets_of(counts), dense(ids), self.tokens_per_hash)


def dense(ids: Ints) -> Ints:
    """Renumber ids that are not negative, so that none is unused."""
    used = np.zeros(ids.max(initial=0) + 1, bool)
    used[ids] = True
    return np.cumsum(used, dtype=np.int64)[ids] - 1


def earlier_alike(keys: NDArray[Any]) -> Ints:
    """For each key, the position of the last equal one before it, or -1."""
    order = np.argsort(keys, kind="stable")
    earlier = np.full(len(keys), -1)
    earlier[order[1:]] = np.where(keys[order[1:]] == keys[order[:-1]], order[:-1], -1)
    return earlier


@dataclass(frozen=True)
class Sessions:
    """Which requests are turns of one conversation, and which waits for which in a closed loop.

    Request i is sent `think_ns[i]` after request `previous[i]` ends. That is an earlier one of its
    own session, and several may wait for it, as sub-agents do.
    """

    id: NDArray[np.int32]  # -1 for a request in no session; some numbers may be unused
    previous: NDArray[np.int64]  # -1 for a request that keeps its arrival time
    think_ns: NDArray[np.int64]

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

    def __len__(self) -> int:
        return len(self.arrival_ns)

    @property
    def span_s(self) -> float:
        return int(self.arrival_ns[-1] - self.arrival_ns[0]) / NS

    @property
    def prefix_reuse(self) -> PrefixSource | Literal["unknown"]:
        stated = self.prefixes or self.prefix_source == "assumed"  # which may be to have none
        return self.prefix_source if stated else "unknown"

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
