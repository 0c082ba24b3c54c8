"""The half of a layer that mixes tokens: attention, or a recurrent state."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

from planner.catalog.ops import (
    AttentionOp,
    Gemm,
    IndexerOp,
    LatentAttentionOp,
    Op,
    SparseAttentionOp,
)
from planner.catalog.recurrent import GatedDelta, KimiDelta, Mamba2
from planner.catalog.sparse import CompressedAttention, Indexer
from planner.catalog.sublayer import LayerCache, Matrices, Scratch, Shard, Sublayer, uneven

_SPARSE_LATENT_BLOCK, _SPARSE_BLOCK = 64, 128  # tokens


@dataclass(frozen=True)
class Attention(Sublayer):
    """Over the whole context, a sliding window, or the blocks that an indexer chooses."""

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
    v_dim: int = 0  # where the values are not as wide as the keys
    indexer: Indexer | None = None
    kind: Literal["attention"] = "attention"

    def ops(self, shard: Shard) -> list[Op]:
        attend, v_dim = self.attention(shard), self.v_dim or self.head_dim
        heads, kv_heads, cached = attend.heads, attend.kv_heads, attend.kv_elements
        width = heads * self.head_dim + cached + (heads * v_dim if self.output_gate else 0)
        mixing: list[Op] = [attend]
        if index := self.indexer:  # a query for each KV head, and one 16-bit key
            width += (kv_heads + 1) * index.head_dim
            mixing = [
                IndexerOp(kv_heads, index.head_dim, index.top_k, 2 * index.head_dim),
                SparseAttentionOp(
                    "msa", heads, kv_heads, self.head_dim, v_dim, cached, index.top_k
                ),
            ]
        return [
            self._column("qkv", width, shard.hidden, activated=True),
            *mixing,
            self._row("o", shard.hidden, heads * v_dim),
        ]

    def attention(self, shard: Shard) -> AttentionOp:
        heads, kv_heads = self.heads // shard.tp, max(1, self.kv_heads // shard.tp)
        both = self.head_dim + (self.v_dim or self.head_dim)
        return AttentionOp(heads, kv_heads, self.head_dim, both / 2, kv_heads * both, self.window)

    def cache(self, shard: Shard) -> LayerCache:
        cache = LayerCache(self.attention(shard).kv_elements, self.window)
        if self.indexer:
            return cache._replace(index_bytes=2 * self.indexer.head_dim, kernel_block=_SPARSE_BLOCK)
        return cache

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

    heads: int
    q_rank: int | None
    kv_rank: int
    rope_dim: int
    nope_dim: int
    v_dim: int
    output_gate: bool = False
    indexer: Indexer | None = None
    kind: Literal["latent"] = "latent"

    def ops(self, shard: Shard) -> list[Op]:
        heads, hidden, cached = self.heads // shard.tp, shard.hidden, self.kv_rank + self.rope_dim
        q_rank, key_dim = self.q_rank or 0, self.nope_dim + self.rope_dim
        gate = heads * self.v_dim if self.output_gate else 0
        return [
            self._column("qkv_a", q_rank + cached + gate, hidden),  # only the gate is split
            # Without a query rank, it reads the hidden state.
            self._column("q_b", heads * key_dim, q_rank or hidden, activated=True),
            self._column("kv_b", heads * (self.nope_dim + self.v_dim), self.kv_rank),
            *self._mixing(heads, hidden),
            self._row("o", hidden, heads * self.v_dim),
        ]

    def _mixing(self, heads: int, hidden: int) -> list[Op]:
        if not (index := self.indexer):
            return [
                LatentAttentionOp(heads, self.kv_rank, self.rope_dim, self.nope_dim, self.v_dim)
            ]
        cached = self.kv_rank + self.rope_dim
        attend = SparseAttentionOp("dsa", heads, 1, cached, self.kv_rank, cached, index.top_k)
        if index.shared:
            return [attend]
        gate = index.head_dim if index.pool > 1 else 0
        keys = Gemm("index_k", index.head_dim + gate + index.heads, hidden)
        return [keys, *index.ops(self.q_rank or hidden, self._precision("q_b")), attend]

    def cache(self, shard: Shard) -> LayerCache:
        cache = LayerCache(self.kv_rank + self.rope_dim)
        if not self.indexer:
            return cache
        # In fp8 the rotary part stays at 16 bits, and the rest has a scale for each 128.
        return cache._replace(
            fp8_scale_bytes=self.rope_dim + self.kv_rank // 32,
            index_bytes=self.indexer.entry_bytes,
            kernel_block=_SPARSE_LATENT_BLOCK,
        )

    def scratch(self, shard: Shard, tokens: int) -> Scratch:
        """Room to expand 64k cached tokens into keys and values, and for an indexer's scores."""
        width = self.heads // shard.tp * (self.nope_dim + self.v_dim)
        scores = self.indexer.scratch_bytes if self.indexer else 0
        return Scratch(attention=2 * 65_536 * width + scores)

    def for_drafting(self) -> Self:
        return replace(self, indexer=replace(self.indexer, shared=False)) if self.indexer else self

    def rotary_dim(self) -> int:
        return self.rope_dim

    def tp_problem(self, shard: Shard) -> str | None:
        return uneven(self.heads, "attention heads", shard.tp)


# `kind` tells them apart in a stored run.
Mixer = Attention | LatentAttention | CompressedAttention | GatedDelta | Mamba2 | KimiDelta
