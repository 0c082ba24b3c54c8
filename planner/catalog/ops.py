"""The operations that a layer runs on one GPU. `planner.cost` knows the time of each."""

from dataclasses import dataclass
from typing import Literal

from planner.catalog.precision import SIXTEEN_BIT, Precision, bytes_per_weight


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Op:
    @property
    def weight_bytes(self) -> float:
        return 0


@dataclass(frozen=True)
class Gemm(Op):
    """A matrix of `n` output by `k` input features."""

    name: str
    n: int
    k: int
    precision: Precision = SIXTEEN_BIT
    row_parallel: bool = False  # TP splits its inputs
    activated: bool = False  # its output is rotated, cached or activated next

    @property
    def weight_bytes(self) -> float:
        size = bytes_per_weight(self.precision.quantization, self.precision.scale_group)
        return self.n * self.k * size


@dataclass(frozen=True)
class AttentionOp(Op):
    heads: int
    kv_heads: int
    head_dim: int  # of the keys that a decode reads
    prefill_head_dim: float  # the mean of the key and value widths that a prefill multiplies
    kv_elements: int  # read for each token of context
    window: int = 0  # tokens; 0 for full attention


@dataclass(frozen=True)
class LatentAttentionOp(Op):
    """MLA. A decode reads one vector for each token; a prefill expands them to keys and values."""

    heads: int
    kv_rank: int
    rope_dim: int
    nope_dim: int
    v_dim: int

    @property
    def kv_elements(self) -> int:
        return self.kv_rank + self.rope_dim

    @property
    def prefill_head_dim(self) -> float:
        return (self.nope_dim + self.rope_dim + self.v_dim) / 2


@dataclass(frozen=True)
class SparseAttentionOp(Op):
    """Attention over some of the cache's entries, each of which stands for `ratio` tokens.

    dsa: latent vectors that an indexer chose (DeepSeek-V3.2, GLM-5).
    msa: blocks of ordinary keys and values that an indexer chose (MiniMax-M3).
    csa: compressed entries that an indexer chose, and the last tokens (DeepSeek-V4).
    hca: all of the heavily compressed entries, and the last tokens (DeepSeek-V4).
    swa: the last tokens alone (DeepSeek-V4).
    """

    kind: Literal["dsa", "msa", "csa", "hca", "swa"]
    heads: int
    kv_heads: int
    head_dim: int  # of the keys
    v_dim: int
    kv_elements: int  # of one entry
    top_k: int  # the most entries that a query reads; 0 for all
    ratio: int = 1  # 0 where there are no entries
    window: int = 0  # the last tokens, which it also reads, uncompressed


@dataclass(frozen=True)
class IndexerOp(Op):
    """Scores one cached key for each `ratio` tokens of context, and chooses the best."""

    heads: int
    head_dim: int
    top_k: int  # keys
    key_bytes: int
    ratio: int = 1


@dataclass(frozen=True)
class ScanOp(Op):
    """A short convolution, and a recurrence that updates one state for each request."""

    kind: Literal["gdn", "mamba2", "kda"]
    heads: int  # each has a state of `key_dim` by `value_dim`
    key_heads: int  # Mamba's groups
    key_dim: int  # Mamba's state size
    value_dim: int  # Mamba's head size
    conv_kernel: int = 4
    state_element_bytes: int = 2

    @property
    def features(self) -> int:
        """That each token feeds it."""
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def state_elements(self) -> int:
        return self.heads * self.key_dim * self.value_dim

    @property
    def state_bytes(self) -> int:
        convolution = 2 * self.features * (self.conv_kernel - 1)
        return convolution + self.state_elements * self.state_element_bytes


@dataclass(frozen=True)
class HyperConnectionOp(Op):
    """Mixes several residual streams before and after one half of a layer, on every GPU."""

    streams: int
    hidden: int

    @property
    def weight_bytes(self) -> float:
        return 4 * (2 + self.streams) * self.streams**2 * self.hidden


@dataclass(frozen=True)
class MoeOp(Op):
    """Routed experts, of which each of `ep` GPUs holds its own."""

    experts: int
    top_k: int
    ep: int
    intermediate: int
    hidden: int
    gated: bool
    precision: Precision

    @property
    def local_experts(self) -> int:
        """On the fullest GPU."""
        return round_up(self.experts, self.ep) // self.ep

    @property
    def up_width(self) -> int:
        return 2 * self.intermediate if self.gated else self.intermediate

    @property
    def expert_weights(self) -> int:
        return (self.up_width + self.intermediate) * self.hidden

    @property
    def weight_bytes(self) -> float:
        matrices = [(self.up_width, self.hidden), (self.hidden, self.intermediate)]
        quantization = self.precision.quantization
        # MXFP4's kernels pad to tiles, of a size that fits the gpt-oss logs. NVFP4's hardly do.
        if quantization == "mxfp4":
            matrices = [(round_up(n, 256), round_up(k, 128)) for n, k in matrices]
        size = bytes_per_weight(quantization, self.precision.scale_group)
        return sum(n * k for n, k in matrices) * self.local_experts * size
