"""The operations that a layer runs on one GPU. `planner.cost` knows the time of each."""

from dataclasses import dataclass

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
class ScanOp(Op):
    """A short convolution, and a recurrence that updates one state for each request."""

    features: int  # that each token feeds it
    state_elements: int
    state_bytes: int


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
