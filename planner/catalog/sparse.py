"""Attention that reads only part of its context: the indexer that chooses, and DeepSeek-V4's."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

from planner.catalog.ops import Gemm, IndexerOp, Op, SparseAttentionOp
from planner.catalog.precision import Precision
from planner.catalog.sublayer import LayerCache, Matrices, Scratch, Shard, Sublayer, uneven

_LOGITS_BYTES = 512 * 2**20  # vLLM's limit on the scores of one chunk of a prefill
_COMPRESSED_BLOCK, _WINDOW_BLOCK = 256, 64  # tokens


@dataclass(frozen=True)
class Indexer:
    """Chooses the `top_k` entries of the cache that a query reads. Every GPU has a copy."""

    heads: int
    head_dim: int
    top_k: int
    pool: int = 1  # entries that share a key
    shared: bool = False  # the layer reuses an earlier layer's choice, and has no indexer

    @property
    def key_bytes(self) -> int:
        """In fp8 with one scale, whatever the KV cache's type."""
        return self.head_dim + 4

    @property
    def entry_bytes(self) -> float:
        return 0 if self.shared else self.key_bytes / self.pool

    @property
    def scratch_bytes(self) -> int:
        return 0 if self.shared else _LOGITS_BYTES

    def ops(self, q_rank: int, precision: Precision, ratio: int = 1) -> list[Op]:
        """Its queries and their scores, where an entry stands for `ratio` tokens."""
        keys = max(1, self.top_k // self.pool)
        return [
            Gemm("index_q", self.heads * self.head_dim, q_rank, precision),
            IndexerOp(self.heads, self.head_dim, keys, self.key_bytes, ratio * self.pool),
        ]


@dataclass(frozen=True)
class CompressedAttention(Sublayer):
    """Reads its last tokens, and one entry for each `ratio` tokens. Every GPU has all the cache."""

    LABEL = "compressed attention"
    PART = "attention"
    MATRICES: ClassVar[Matrices] = {
        "qkv_a": ("wq_a", "fused_wqa_wkv"),
        "q_b": ("wq_b",),
        "o_a": ("wo_a",),
        "o": ("wo_b",),
    }

    heads: int
    head_dim: int  # one vector is both key and value
    rope_dim: int
    q_rank: int
    o_rank: int
    o_groups: int
    window: int
    ratio: int = 0  # 0 where it reads only its window
    indexer: Indexer | None = None  # without one it reads every entry
    shares_cache: bool = False  # its entries and their index keys are an earlier layer's
    kind: Literal["compressed"] = "compressed"

    def ops(self, shard: Shard) -> list[Op]:
        heads, dim, hidden = self.heads // shard.tp, self.head_dim, shard.hidden
        o_width = self.o_groups // shard.tp * self.o_rank
        top_k = self.indexer.top_k if self.indexer else 0
        kind: Literal["csa", "hca", "swa"] = "csa" if top_k else "hca" if self.ratio else "swa"
        found = [
            self._column("qkv_a", self.q_rank + dim, hidden),  # not split
            self._column("q_b", heads * dim, self.q_rank, activated=True),
            SparseAttentionOp(kind, heads, 1, dim, dim, dim, top_k, self.ratio, self.window),
            self._column("o_a", o_width, self.heads * dim // self.o_groups),
            self._row("o", hidden, o_width),
        ]
        if self._compressor_width:
            found.append(Gemm("compressor", self._compressor_width, hidden))
        if self.indexer and not self.indexer.shared:
            found.append(Gemm("index_weights", self.indexer.heads, hidden))
            found += self.indexer.ops(self.q_rank, self._precision("q_b"), self.ratio)
        return found

    def cache(self, shard: Shard) -> LayerCache:
        # In fp8 the rotary part stays at 16 bits, and the rest has 8 bytes of scales.
        scales = self.rope_dim + 8
        buffers = (self.window + _WINDOW_BLOCK) * (self.head_dim + scales)
        if not self._compressor_width:
            return LayerCache(buffer_bytes=buffers, kernel_block=_COMPRESSED_BLOCK)
        return LayerCache(
            self.head_dim / self.ratio,
            fp8_scale_bytes=scales / self.ratio,
            index_bytes=self.indexer.entry_bytes / self.ratio if self.indexer else 0,
            # The compressor keeps the tokens of its next entry, in 32 bits.
            buffer_bytes=buffers + self._overlap * self.ratio * 4 * self._compressor_width,
            kernel_block=_COMPRESSED_BLOCK,
        )

    def scratch(self, shard: Shard, tokens: int) -> Scratch:
        queries_and_outputs = 2 * 2 * tokens * self.heads // shard.tp * self.head_dim
        scores = self.indexer.scratch_bytes if self.indexer else 0
        return Scratch(attention=queries_and_outputs + scores)

    def rotary_dim(self) -> int:
        return self.rope_dim

    def tp_problem(self, shard: Shard) -> str | None:
        heads = uneven(self.heads, "attention heads", shard.tp)
        return heads or uneven(self.o_groups, "groups of attention outputs", shard.tp)

    def for_drafting(self) -> Self:
        return replace(self, ratio=0, indexer=None, shares_cache=False)

    @property
    def _overlap(self) -> int:
        """At a ratio of 4, an entry also covers the tokens of the one before."""
        return 2 if self.ratio == 4 else 1

    @property
    def _compressor_width(self) -> int:
        """A value and a gate for each feature of an entry and of its index key."""
        if not self.ratio or self.shares_cache:
            return 0
        return 2 * self._overlap * (self.head_dim + (self.indexer.head_dim if self.indexer else 0))
