"""Mixers that keep one state for each request, whatever its length."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from planner.catalog.ops import Gemm, Op, ScanOp
from planner.catalog.sublayer import LayerCache, Matrices, Scratch, Shard, Sublayer, uneven


@dataclass(frozen=True, kw_only=True)
class Recurrent(Sublayer):
    """Keeps a state for each request, and the last inputs of a short convolution."""

    PART = "recurrent"

    conv_kernel: int
    state_element_bytes: int = 2

    def cache(self, shard: Shard) -> LayerCache:
        scans = [op for op in self.ops(shard) if isinstance(op, ScanOp)]
        return LayerCache(state_bytes=sum(scan.state_bytes for scan in scans))

    def scratch(self, shard: Shard, tokens: int) -> Scratch:
        outputs = sum(op.n for op in self.ops(shard) if isinstance(op, Gemm))
        return Scratch(projections=2 * tokens * outputs)

    def _scan(self, kind: Literal["gdn", "mamba2", "kda"], *sizes: int) -> ScanOp:
        heads, key_heads, key_dim, value_dim = sizes
        state = self.conv_kernel, self.state_element_bytes
        return ScanOp(kind, heads, key_heads, key_dim, value_dim, *state)


@dataclass(frozen=True)
class GatedDelta(Recurrent):
    LABEL = "gated-delta linear attention"
    MATRICES: ClassVar[Matrices] = {
        "in_proj_qkvz": ("in_proj_qkvz", "in_proj_qkv"),
        "out_proj": ("out_proj",),
    }

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kind: Literal["gated_delta"] = "gated_delta"

    def ops(self, shard: Shard) -> list[Op]:
        heads = self.value_heads // shard.tp
        keys, values = self.key_heads // shard.tp * self.key_dim, heads * self.value_dim
        return [
            self._column("in_proj_qkvz", 2 * keys + 2 * values, shard.hidden),
            Gemm("in_proj_ba", 2 * heads, shard.hidden),
            self._scan("gdn", heads, self.key_heads // shard.tp, self.key_dim, self.value_dim),
            self._row("out_proj", shard.hidden, values),
        ]

    def tp_problem(self, shard: Shard) -> str | None:
        keys = uneven(self.key_heads, "linear-attention key heads", shard.tp)
        return keys or uneven(self.value_heads, "linear-attention value heads", shard.tp)


@dataclass(frozen=True)
class Mamba2(Recurrent):
    LABEL = "Mamba-2 layers"
    MATRICES: ClassVar[Matrices] = {"out_proj": ("out_proj",), "in_proj": ("in_proj",)}

    heads: int
    head_dim: int
    state_size: int
    groups: int
    kind: Literal["mamba2"] = "mamba2"

    def ops(self, shard: Shard) -> list[Op]:
        heads, groups = self.heads // shard.tp, max(1, self.groups // shard.tp)
        inner = heads * self.head_dim
        convolved = inner + 2 * groups * self.state_size
        return [
            self._column("in_proj", inner + convolved + heads, shard.hidden),
            self._scan("mamba2", heads, groups, self.state_size, self.head_dim),
            self._row("out_proj", shard.hidden, inner),
        ]

    def tp_problem(self, shard: Shard) -> str | None:
        if problem := uneven(self.heads, "Mamba heads", shard.tp):
            return problem
        # vLLM copies a lone group to every GPU.
        return None if self.groups == 1 else uneven(self.groups, "Mamba groups", shard.tp)


@dataclass(frozen=True)
class KimiDelta(Recurrent):
    """KDA: gated-delta attention whose state decays at a rate for each channel."""

    LABEL = "Kimi delta attention"
    MATRICES: ClassVar[Matrices] = {"in_proj": ("q_proj", "qkv_proj"), "o": ("o_proj",)}

    heads: int
    head_dim: int
    full_rank_gate: bool = False
    kind: Literal["kda"] = "kda"

    def ops(self, shard: Shard) -> list[Op]:
        heads, dim = self.heads // shard.tp, self.head_dim
        width = heads * dim
        gate = width if self.full_rank_gate else dim
        found = [
            self._column("in_proj", 3 * width + heads + dim + gate, shard.hidden),
            Gemm("decay", width, dim),
            self._scan("kda", heads, heads, dim, dim),
            self._row("o", shard.hidden, width),
        ]
        return found if self.full_rank_gate else [*found, Gemm("gate", width, dim)]

    def tp_problem(self, shard: Shard) -> str | None:
        return uneven(self.heads, "linear-attention heads", shard.tp)
