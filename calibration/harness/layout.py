"""One rank's share of a model: its layers, how many of them fit, and the work of a step."""

from collections import Counter
from dataclasses import dataclass, replace

from calibration.harness.grid import Limits
from calibration.harness.shapes import Shape
from planner.catalog import shard
from planner.catalog.model import Model
from planner.errors import InputError

GIB = 2**30
SORTED_ROWS = 256  # of logits at once, for top-p: more would take memory from the KV pool


@dataclass(frozen=True)
class Kind:
    """Layers that cost the same."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int  # 0 for full attention
    routed: bool  # whether its MLP is a mixture of experts


def check_supported(model: Model, tp: int) -> None:
    """Refuse what PyTorch has no kernel for, since timing something else would mislead."""
    shard.check_tp(model, tp)
    if model.latent:
        missing = "latent attention"
    elif model.kv_cache_dtype != "auto":
        missing = f"an {model.kv_cache_dtype} KV cache"
    elif model.experts and model.quantization_of("experts") != "none":
        missing = f"{model.quantization} experts"
    elif model.quantization not in ("none", "fp8"):
        missing = f"{model.quantization} weights"
    else:
        return
    raise InputError(
        f"The harness cannot time {model.name}: it has no kernel for {missing}. "
        "Plan with the bundled profile, or import steps timed by the engine itself."
    )


class Layout:
    def __init__(self, model: Model, tp: int, element_bytes: int) -> None:
        self.model, self.tp, self.element_bytes = model, tp, element_bytes
        self.vocab = shard.head(model, tp).n
        attention = [group for group in shard.attention(model, tp) for _ in range(group.layers)]
        dense = model.layers - model.moe_layers
        self.layers = Counter(
            Kind(group.heads, group.kv_heads, group.head_dim, group.window, index >= dense)
            for index, group in enumerate(attention)
        )

    def mlp_width(self, kind: Kind) -> int:
        """Of the MLP that every token visits: in a routed layer, the shared experts."""
        moe = self.model.experts
        return (
            moe.shared_intermediate if moe and kind.routed else self.model.intermediate
        ) // self.tp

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

    def bytes_moved(self, shape: Shape, layers: Counter[Kind]) -> float:
        """The least that a step reads: weights once, and KV."""
        return self.vocab * self.model.hidden * self.element_bytes + sum(
            n * self._weight_bytes(kind, shape.tokens)
            + n * self._kv_bytes(kind) * shape.kv_tokens(kind.window)
            for kind, n in layers.items()
        )

    def flops(self, shape: Shape, layers: Counter[Kind]) -> float:
        total = 2.0 * shape.sequences * self.vocab * self.model.hidden
        top_k = self.model.experts.top_k if self.model.experts else 0
        for kind, n in layers.items():
            active = self._dense_weights(kind) + top_k * self._expert_weights(kind)
            pairs = shape.pairs(kind.window) + shape.kv_tokens(kind.window)
            total += n * (2 * shape.tokens * active + 4 * kind.heads * kind.head_dim * pairs)
        return total

    def _dense_weights(self, kind: Kind) -> int:
        attention = 2 * (kind.heads + kind.kv_heads) * kind.head_dim
        return self.model.hidden * (attention + (2 + self.model.gated) * self.mlp_width(kind))

    def _expert_weights(self, kind: Kind) -> int:
        moe = self.model.experts
        width = moe.intermediate // self.tp if moe and kind.routed else 0
        return self.model.hidden * (2 + self.model.gated) * width

    def _weight_bytes(self, kind: Kind, tokens: float = float("inf")) -> float:
        """With the experts that this many tokens are expected to visit."""
        moe = self.model.experts
        visited: float = moe.count * (1 - (1 - moe.top_k / moe.count) ** tokens) if moe else 0
        dense_bytes = 1 if self.model.quantization == "fp8" else self.element_bytes
        experts = visited * self._expert_weights(kind)
        return self._dense_weights(kind) * dense_bytes + experts * self.element_bytes

    def _kv_bytes(self, kind: Kind) -> int:
        return 2 * kind.kv_heads * kind.head_dim * self.element_bytes

    def _activation_bytes(self, limits: Limits) -> int:
        model, moe = self.model, self.model.experts
        width = 4 * model.intermediate // self.tp
        if moe:
            width += moe.top_k * (4 * model.hidden + 4 * moe.intermediate // self.tp)
        per_token = (12 * model.hidden + width) * self.element_bytes
        # A sort holds values and indices, and copies of both.
        sorting = 48 * min(limits.sequences, SORTED_ROWS) + 4 * limits.sequences
        sampling = model.vocab * (sorting if model.top_p else 16 * limits.sequences)
        return limits.tokens * per_token + sampling
