"""One rank's share of a model: its layers, how many of them fit, and the work of a step."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from calibration.harness.grid import Limits
from calibration.harness.shapes import BatchShape
from planner.catalog import shard
from planner.catalog.mixers import Attention
from planner.catalog.mlps import Experts, FeedForward
from planner.catalog.model import Model
from planner.catalog.ops import AttentionOp, Gemm, MoeOp, Op
from planner.catalog.split import Split
from planner.catalog.sublayer import Shard
from planner.errors import InputError

GIB = 2**30


@dataclass(frozen=True)
class Kind:
    """Layers that cost the same, as one rank holds them."""

    attention: AttentionOp
    mixer: Attention
    mlp: FeedForward


def check_supported(model: Model, tp: int) -> None:
    """Refuse what PyTorch has no kernel for, since timing something else would mislead."""
    shard.check_split(model, Split(tp))
    if missing := next(_missing_kernels(model), None):
        raise InputError(
            f"The harness cannot time {model.name}: it has no kernel for {missing}. "
            "Time vLLM itself with --engine vllm, or plan with the bundled profile."
        )


def _missing_kernels(model: Model) -> Iterator[str]:
    for part in model.parts:
        if not isinstance(part, Attention | FeedForward):
            yield part.LABEL
        elif isinstance(part, Attention) and part.output_gate:
            yield "attention with an output gate"
        elif isinstance(part, Attention) and part.indexer:
            yield "sparse attention"
        elif isinstance(part, Attention) and part.v_dim:
            yield "attention whose keys and values differ in width"
        elif part.streams > 1:
            yield "hyper-connections"
        elif isinstance(part, Experts) and part.latent:
            yield "experts in a latent space"
    if not all(group.mixer and group.mlp for group in model.groups):
        yield "layers that are only attention or only an MLP"
    if model.kv_cache_dtype != "auto":
        yield f"an {model.kv_cache_dtype} KV cache"
    for part in model.parts:
        if isinstance(part, Experts) and part.precision.quantization != "none":
            yield f"{part.precision.quantization} experts"
    if model.quantization not in ("none", "fp8"):
        yield f"{model.quantization} weights"


class Layout:
    def __init__(self, model: Model, tp: int, element_bytes: int) -> None:
        self.model, self.tp, self.element_bytes = model, tp, element_bytes
        self.shard, self.vocab = Shard(model.hidden, tp), shard.head(model, tp).n
        self.layers: Counter[Kind] = Counter()
        for group in model.groups:
            assert isinstance(group.mixer, Attention) and group.mlp  # see check_supported
            kind = Kind(group.mixer.attention(self.shard), group.mixer, group.mlp)
            self.layers[kind] += group.count

    def fewer(self, layers: int) -> Counter[Kind]:
        """About this many layers, in the model's proportions and with one of every kind."""
        share = min(1, layers / self.model.layers)
        return Counter({kind: max(1, round(n * share)) for kind, n in self.layers.items()})

    def fit(self, room: int, limits: Limits, layers: int | None) -> tuple[Counter[Kind], Limits]:
        """The layers to build in `room` bytes, and limits cut to the KV pool left beside them."""
        room -= self._activation_bytes(limits) + self.vocab * self.model.hidden * self.element_bytes
        asked = min(layers or self.model.layers, self.model.layers)
        for number in range(asked, 0, -1):
            built = self.fewer(number)
            weights = sum(n * self._weight_bytes(kind) for kind, n in built.items())
            per_token = sum(n * self._kv_bytes(kind) for kind, n in built.items())
            # Rounded, so that a little more or less free memory gives the same grid on resuming.
            pool = int(room - weights) // per_token // 4096 * 4096
            # Once layers must go, half of the room is kept for long contexts.
            if pool >= 2 * limits.tokens and (number in (asked, 1) or weights <= room / 2):
                pool = min(pool, limits.kv_tokens)
                return built, replace(limits, kv_tokens=pool, length=min(limits.length, pool))
        raise InputError(
            f"Not even one layer of {self.model.name} fits in the memory at hand. Free the device, "
            "raise --tp, lower --max-num-batched-tokens and --max-num-seqs, or use a smaller model."
        )

    def bytes_moved(self, shape: BatchShape, layers: Counter[Kind]) -> float:
        """The least that a step reads: weights once, and KV."""
        return self.vocab * self.model.hidden * self.element_bytes + sum(
            n * self._weight_bytes(kind, shape.tokens)
            + n * self._kv_bytes(kind) * shape.kv_tokens(kind.attention.window)
            for kind, n in layers.items()
        )

    def flops(self, shape: BatchShape, layers: Counter[Kind]) -> float:
        total = 2.0 * shape.sequences * self.vocab * self.model.hidden
        for kind, n in layers.items():
            for op in self._ops(kind):
                if isinstance(op, Gemm):
                    total += n * 2 * shape.tokens * op.n * op.k
                elif isinstance(op, MoeOp):
                    total += n * 2 * shape.tokens * op.top_k * op.expert_weights
                elif isinstance(op, AttentionOp):
                    pairs = shape.pairs(op.window) + shape.kv_tokens(op.window)
                    total += n * 4 * op.heads * op.head_dim * pairs
        return total

    def _ops(self, kind: Kind) -> list[Op]:
        return kind.mixer.ops(self.shard) + kind.mlp.ops(self.shard)

    def _weight_bytes(self, kind: Kind, tokens: float = float("inf")) -> float:
        """With the experts that this many tokens are expected to visit."""
        total = 0.0
        for op in self._ops(kind):
            if isinstance(op, Gemm):
                size = 1 if op.precision.quantization == "fp8" else self.element_bytes
                total += op.n * op.k * size
            elif isinstance(op, MoeOp):
                visited = op.experts * (1 - (1 - op.top_k / op.experts) ** tokens)
                total += visited * op.expert_weights * self.element_bytes
        return total

    def _kv_bytes(self, kind: Kind) -> int:
        return kind.attention.kv_elements * self.element_bytes

    def _activation_bytes(self, limits: Limits) -> int:
        model, moe = self.model, self.model.experts
        widest = max(part.intermediate for part in model.parts if isinstance(part, FeedForward))
        width = 4 * widest // self.tp
        if moe:
            width += moe.top_k * (4 * model.hidden + 4 * moe.intermediate // self.tp)
        per_token = (12 * model.hidden + width) * self.element_bytes
        return limits.tokens * per_token + 16 * model.vocab * limits.sequences
