"""The questions that every mixer and every MLP answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from planner.catalog.ops import Gemm, HyperConnectionOp, Op
from planner.catalog.precision import SIXTEEN_BIT, Precision
from planner.catalog.split import Split

Matrices = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True)
class Shard:
    """One GPU's place in a replica of a model whose hidden size is `hidden`."""

    hidden: int
    tp: int = 1
    dp: int = 1
    ep: int = 1

    @classmethod
    def of(cls, hidden: int, split: Split) -> Self:
        return cls(hidden, split.tp, split.dp, split.ep)

    @property
    def expert_tp(self) -> int:
        """The GPUs that slice each routed expert."""
        return self.tp * self.dp // self.ep


class LayerCache(NamedTuple):
    """What one layer keeps for a request, on one GPU."""

    kv_elements: float = 0  # for each token
    window: int = 0  # the most tokens that it needs; 0 for all
    state_bytes: int = 0  # a recurrent state, whatever the request's length
    index_bytes: float = 0  # for each token, whatever the cache's type
    fp8_scale_bytes: float = 0  # for each token, beyond a byte for each element of an fp8 cache
    buffer_bytes: int = 0  # the last tokens, where the others are kept compressed
    kernel_block: int = 1  # its kernels take blocks in multiples of this many tokens

    def token_bytes(self, element_bytes: int) -> float:
        scales = self.fp8_scale_bytes if element_bytes == 1 else 0
        return self.kv_elements * element_bytes + scales + self.index_bytes


class Scratch(NamedTuple):
    """Working memory in bytes. Layers run in turn, so a model needs the largest of each."""

    projections: int = 0
    attention: int = 0
    experts: int = 0
    kept: int = 0  # still held while the sampler runs


@dataclass(frozen=True, kw_only=True)
class Sublayer(ABC):
    """Half of a layer: a norm before it, and under TP an all-reduce after it."""

    LABEL: ClassVar[str]  # what messages call it
    PART: ClassVar[str]  # its role in a layer
    # The names that checkpoints give each matrix that can be quantized. `precision` is the last's.
    MATRICES: ClassVar[Matrices]

    precision: Precision = SIXTEEN_BIT
    other_precisions: tuple[tuple[str, Precision], ...] = ()  # of the matrices that differ from it
    streams: int = 1  # of the residual; hyper-connections mix several
    fused_inputs: int = 0  # vectors that a drafter's first half projects to one

    @abstractmethod
    def ops(self, shard: Shard) -> list[Op]:
        """Its work in a step, fused as vLLM fuses it. The operations hold its weights."""

    @abstractmethod
    def tp_problem(self, shard: Shard) -> str | None:
        """Why vLLM cannot split it so."""

    def all_ops(self, shard: Shard) -> list[Op]:
        """With what joins it to the residual stream."""
        found = self.ops(shard)
        if self.streams > 1:
            found.append(HyperConnectionOp(self.streams, shard.hidden))
        if self.fused_inputs:
            found.append(Gemm("fuse", shard.hidden, self.fused_inputs * shard.hidden))
        return found

    def weight_bytes(self, shard: Shard) -> float:
        return sum(op.weight_bytes for op in self.all_ops(shard))

    def cache(self, shard: Shard) -> LayerCache:
        return LayerCache()

    def scratch(self, shard: Shard, tokens: int) -> Scratch:
        return Scratch()

    def rotary_dim(self) -> int:
        """The width of the table of rotary embeddings that it needs."""
        return 0

    def for_drafting(self) -> Self:
        """Its like in a layer that drafts tokens."""
        return self

    def parts(self) -> list["Sublayer"]:
        """Itself, and whatever it holds that has a precision of its own."""
        return [self]

    def quantized(self, precision_of: Callable[["Sublayer", str], Precision]) -> Self:
        """With the precision of each matrix, given the part that holds it and its name."""
        *others, (_, last) = ((name, precision_of(self, name)) for name in self.MATRICES)
        differing = tuple((name, precision) for name, precision in others if precision != last)
        return replace(self, precision=last, other_precisions=differing)

    def _precision(self, name: str) -> Precision:
        return dict(self.other_precisions).get(name, self.precision)

    def _column(self, name: str, n: int, k: int, *, activated: bool = False) -> Gemm:
        return Gemm(name, n, k, self._precision(name), activated=activated)

    def _row(self, name: str, n: int, k: int) -> Gemm:
        return Gemm(name, n, k, self._precision(name), row_parallel=True)


def uneven(count: int, what: str, tp: int) -> str | None:
    return f"its {count:,} {what} do not divide by {tp}" if count % tp else None
