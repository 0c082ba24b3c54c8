"""What one GPU holds under tensor parallelism (TP). Memory and step costs both start here."""

from dataclasses import dataclass

from planner.catalog.model import Model, Part, Quantization
from planner.errors import InputError

TP_CHOICES = (1, 2, 4, 8)
_VOCAB_MULTIPLE = 64

# With scales: int4 has a 16-bit scale and a zero point per 128 weights, mxfp4 a byte per 32.
_BYTES_PER_WEIGHT: dict[Quantization, float] = {
    "none": 2,
    "fp8": 1,
    "int8": 1,
    "int4": 0.5 + 2.5 / 128,
    "mxfp4": 0.5 + 1 / 32,
}


@dataclass(frozen=True)
class Linear:
    """A matrix of `n` output by `k` input features, found in `layers` layers."""

    name: str
    n: int
    k: int
    layers: int
    quantization: Quantization


@dataclass(frozen=True)
class ExpertShard:
    """The routed experts on one GPU."""

    count: int
    intermediate: int
    layers: int
    quantization: Quantization


@dataclass(frozen=True)
class AttentionShard:
    """The layers that attend in the same way."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    window: int  # tokens; 0 for full attention
    kv_elements: int  # cached per token and layer


def bytes_per_weight(quantization: Quantization) -> float:
    return _BYTES_PER_WEIGHT[quantization]


def check_tp(model: Model, tp: int, expert_parallel: bool = False) -> None:
    """Refuse a TP at which vLLM would not start."""
    if expert_parallel and not model.experts:
        raise InputError(f"{model.name} has no experts. Leave expert parallelism off.")
    if problem := _tp_problem(model, tp, expert_parallel):
        working = ", ".join(map(str, valid_tps(model, expert_parallel)))
        raise InputError(f"vLLM cannot run {model.name} at TP {tp}: {problem}. Use TP {working}.")


def valid_tps(model: Model, expert_parallel: bool = False) -> list[int]:
    return [tp for tp in TP_CHOICES if not _tp_problem(model, tp, expert_parallel)]


def _tp_problem(model: Model, tp: int, expert_parallel: bool) -> str | None:
    if tp < 1:
        return "TP must be at least 1"
    split = {"attention heads": model.heads, "padded vocabulary entries": _padded_vocab(model)}
    if model.layers > model.moe_layers:
        split["MLP features"] = model.intermediate
    if model.experts:
        split["shared expert features"] = model.experts.shared_intermediate
        if not expert_parallel:
            split["features per expert"] = model.experts.intermediate
        if tp > model.experts.count and expert_parallel:
            return f"it has only {model.experts.count} experts"
    for what, count in split.items():
        if count % tp:
            return f"its {count:,} {what} do not divide by {tp}"
    for group in attention(model, 1):
        if group.kv_heads % tp and tp % group.kv_heads:
            return f"its {group.kv_heads} KV heads can be neither split nor copied evenly"
    return None


def _padded_vocab(model: Model) -> int:
    return -(-model.vocab // _VOCAB_MULTIPLE) * _VOCAB_MULTIPLE


def attention(model: Model, tp: int) -> list[AttentionShard]:
    """Full-attention layers, then sliding-window ones; an empty group is left out."""
    heads = model.heads // tp
    if latent := model.latent:  # one vector per token, of which every GPU keeps a copy
        width = latent.kv_rank + latent.rope_dim
        return [AttentionShard(model.layers, heads, 1, width, 0, width)]

    def group(layers: int, kv_heads: int, head_dim: int, window: int) -> AttentionShard:
        local = max(1, kv_heads // tp)
        return AttentionShard(layers, heads, local, head_dim, window, 2 * local * head_dim)

    window = model.window
    full_layers = model.layers - (window.layers if window else 0)
    groups = [group(full_layers, model.kv_heads, model.head_dim, 0)] if full_layers else []
    if window:
        groups.append(group(window.layers, window.kv_heads, window.head_dim, window.tokens))
    return groups


def linears(model: Model, tp: int) -> list[Linear]:
    """Every matrix but routed experts and the output head, fused as vLLM fuses them."""
    found = _attention_linears(model, tp)
    found += _mlp(model, "mlp", model.intermediate // tp, model.layers - model.moe_layers)
    if moe := model.experts:
        found.append(Linear("router", moe.count, model.hidden, model.moe_layers, "none"))
        found += _mlp(model, "shared", moe.shared_intermediate // tp, model.moe_layers)
    return [linear for linear in found if linear.n and linear.k and linear.layers]


def _attention_linears(model: Model, tp: int) -> list[Linear]:
    hidden, heads, precision = model.hidden, model.heads // tp, model.quantization_of("attention")
    if mla := model.latent:
        q_rank, q_width = mla.q_rank or 0, heads * (mla.nope_dim + mla.rope_dim)
        shapes = [
            ("qkv_a", q_rank + mla.kv_rank + mla.rope_dim, hidden),  # not split
            ("q_b", q_width, q_rank or hidden),
            ("kv_b", heads * (mla.nope_dim + mla.v_dim), mla.kv_rank),
            ("o", hidden, heads * mla.v_dim),
        ]
        return [Linear(name, n, k, model.layers, precision) for name, n, k in shapes]
    found = []
    for group in attention(model, tp):
        q_width = heads * group.head_dim
        found.append(Linear("qkv", q_width + group.kv_elements, hidden, group.layers, precision))
        found.append(Linear("o", hidden, q_width, group.layers, precision))
    return found


def _mlp(model: Model, part: Part, width: int, layers: int) -> list[Linear]:
    prefix = "shared_" if part == "shared" else ""
    up, up_width = ("gate_up", 2 * width) if model.gated else ("up", width)
    return [
        Linear(prefix + up, up_width, model.hidden, layers, model.quantization_of(part)),
        Linear(prefix + "down", model.hidden, width, layers, model.quantization_of(part)),
    ]


def head(model: Model, tp: int) -> Linear:
    return Linear("head", _padded_vocab(model) // tp, model.hidden, 1, "none")


def experts(model: Model, tp: int, expert_parallel: bool = False) -> ExpertShard | None:
    """Expert parallelism deals out whole experts; without it each GPU has a slice of them all."""
    if not (moe := model.experts):
        return None
    precision = model.quantization_of("experts")
    if expert_parallel:
        return ExpertShard(-(-moe.count // tp), moe.intermediate, model.moe_layers, precision)
    return ExpertShard(moe.count, moe.intermediate // tp, model.moe_layers, precision)
