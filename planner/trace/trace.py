"""A workload in memory: one array per column, sorted by arrival."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

NS = 10**9
MAX_TOKENS = 100_000_000  # per prompt or output; the engine's keys and sums rely on it
MAX_ARRIVAL_NS = 2**62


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


@dataclass(frozen=True)
class Trace:
    """Requests in arrival order, equal arrivals in file order. Token counts are at least 1."""

    arrival_ns: NDArray[np.int64]
    prompt_tokens: NDArray[np.int32]
    output_tokens: NDArray[np.int32]
    request_id: NDArray[Any] | None = None  # strings; without them a request goes by its index
    priority: NDArray[np.int64] | None = None  # lower is served first
    tenant: NDArray[Any] | None = None
    max_tokens: NDArray[np.int32] | None = None
    prefixes: Prefixes | None = None
    # Latencies that the log itself measured; NaN where a row has none.
    ttft_ms: NDArray[np.float64] | None = None
    e2e_ms: NDArray[np.float64] | None = None
    format: str = "native"
    skipped: dict[str, int] = field(default_factory=dict)  # rows left out, by reason
    warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.arrival_ns)

    @property
    def span_s(self) -> float:
        return int(self.arrival_ns[-1] - self.arrival_ns[0]) / NS

    def ids(self) -> NDArray[Any]:
        return np.arange(len(self)) if self.request_id is None else self.request_id
