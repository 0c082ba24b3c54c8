"""The half of a layer that mixes tokens: attention, or a recurrent state."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from planner.catalog.ops import AttentionOp, Gemm, LatentAttentionOp, Op, ScanOp
from planner.catalog.sublayer import LayerCache, Matrices, Scratch, Shard, Sublayer, uneven


@dataclass(frozen=True)
class Attention(Sublayer):
    """Over the whole context, or over a sliding window."""

    LABEL = "attention"
    PART = "attention"
    MATRICES: ClassVar[Matrices] = {
        "qkv": ("q_proj", "qkv_proj", "c_attn", "query_key_value"),
        "o": ("o_proj", "out_proj", "c_proj", "dense"),
    }

    heads: int
    kv_heads: int
    head_dim: int
    window: int = 0  # tokens; 0 for full attention
    output_gate: bool = False
    kind: Literal["attention"] = "attention"

    def ops(self, shard: Shard) -> list[Op]:
        attend = self.attention(shard)
        q_width = attend.heads * self.head_dim
        gate = q_width if self.output_gate else 0
        return [
            self._column("qkv", q_width + gate + attend.kv_elements, shard.hidden, activated=True),
            attend,
            self._row("o", shard.hidden, q_width),
        ]

    def attention(self, shard: Shard) -> AttentionOp:
        heads, kv_heads = self.heads // shard.tp, max(1, self.kv_heads // shard.tp)
        dim = self.head_dim
        return AttentionOp(heads, kv_heads, dim, dim, 2 * kv_heads * dim, self.window)

    def cache(self, shard: Shard) -> LayerCache:
        return LayerCache(self.attention(shard).kv_elements, self.window)

    def rotary_dim(self) -> int:
        return self.head_dim

    def tp_problem(self, shard: Shard) -> str | None:
        if problem := uneven(self.heads, "attention heads", shard.tp):
            return problem
        if self.kv_heads % shard.tp and shard.tp % self.kv_heads:
            return f"its {self.kv_heads} KV heads can be neither split nor copied evenly"
        return None


@dataclass(frozen=True)
class LatentAttention(Sublayer):
    """MLA. It caches one vector for each token, of which every GPU keeps a copy."""

    LABEL = "latent attention"
    PART = "attention"
    MATRICES: ClassVar[Matrices] = {
        "qkv_a": ("kv_a_proj_with_mqa", "fused_qkv_a_proj"),
        "q_b": ("q_b_proj", "q_proj"),
        "kv_b": ("kv_b_proj",),
        "o": ("o_proj",),
    }
    CAVEAT = "latent attention is timed as ordinary attention of the same size"

    heads: int
    q_rank: int | None
    kv_rank: int
    rope_dim: int
    nope_dim: int
    v_dim: int
    kind: Literal["latent"] = "latent"

    def ops(self, shard: Shard) -> list[Op]:
        heads, hidden, cached = self.heads // shard.tp, shard.hidden, self.kv_rank + self.rope_dim
        q_rank, key_dim = self.q_rank or 0, self.nope_dim + self.rope_dim
        return [
            self._column("qkv_a", q_rank + cached, hidden),  # not split
            # Without a query rank, it reads the hidden state.
            self._column("q_b", heads * key_dim, q_rank or hidden, activated=True),
            self._column("kv_b", heads * (self.nope_dim + self.v_dim), self.kv_rank),
            LatentAttentionOp(heads, self.kv_rank, self.rope_dim, self.nope_dim, self.v_dim),
            self._row("o", hidden, heads * self.v_dim),
        ]

    def cache(self, shard: Shard) -> LayerCache:
        return LayerCache(self.kv_rank + self.rope_dim)

    def scratch(self, shard: Shard, tokens: int) -> Scratch:
        """Room to expand 64k cached tokens into keys and values."""
        width = self.heads // shard.tp * (self.nope_dim + self.v_dim)
        return Scratch(attention=2 * 65_536 * width)

    def rotary_dim(self) -> int:
        return self.rope_dim

    def tp_problem(self, shard: Shard) -> str | None:
        return uneven(self.heads, "attention heads", shard.tp)


@dataclass(frozen=True, kw_only=True)
class Recurrent(Sublayer):
    """Keeps a state for each request, and the last inputs of a short convolution."""

    PART = "recurrent"
    CAVEAT = "no measurement covers recurrent layers, whose time is estimated from the datasheet"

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


# `kind` tells them apart in a stored run.
Mixer = Attention | LatentAttention | GatedDelta | Mamba2
