"""What one GPU holds under tensor parallelism (TP). Memory and step costs both start here."""

from dataclasses import dataclass

from planner.catalog.model import Model, Part, Quantization
from planner.errors import InputError

TP_CHOICES = (1, 2, 4, 8)
_VOCAB_MULTIPLE = 64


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


def bytes_per_weight(quantization: Quantization, scale_group: int = 0) -> float:
    """Four-bit formats add a scale for each group of weights; 8-bit scales are too few to count."""
    if quantization == "int4":
        return 0.5 + 2 / (scale_group or 128)
    if quantization == "mxfp4":
        return 0.5 + 1 / (scale_group or 32)
    return 2 if quantization == "none" else 1


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def check_tp(model: Model, tp: int, expert_parallel: bool = False) -> None:
    """Refuse a TP at which vLLM would not start."""
    if expert_parallel and not model.experts:
        raise InputError(f"{model.name} has no experts. Leave expert parallelism off.")
    if problem := _tp_problem(model, tp, expert_parallel):
        working = ", ".join(map(str, valid_tps(model, expert_parallel)))
        raise InputError(
            f"vLLM cannot run {model.name} at TP {tp}: {problem}. Valid TP: {working}."
        )


def valid_tps(model: Model, expert_parallel: bool = False) -> list[int]:
    return [tp for tp in TP_CHOICES if not _tp_problem(model, tp, expert_parallel)]


def _tp_problem(model: Model, tp: int, expert_parallel: bool) -> str | None:
    if tp < 1:
        return "TP must be at least 1"
    split = {"attention heads": model.heads, "padded vocabulary entries": head(model, 1).n}
    if model.layers > model.moe_layers:
        split["MLP features"] = model.intermediate
    if model.experts:
        split["shared expert features"] = model.experts.shared_intermediate
        if not expert_parallel:
            split["features per expert"] = model.experts.intermediate
        elif tp > model.experts.count:
            return f"it has only {model.experts.count} experts"
    for what, count in split.items():
        if count % tp:
            return f"its {count:,} {what} do not divide by {tp}"
    for group in attention(model, 1):
        if group.kv_heads % tp and tp % group.kv_heads:
            return f"its {group.kv_heads} KV heads can be neither split nor copied evenly"
    return _cut_scale_group(model, tp, expert_parallel) if tp > 1 else None


def _cut_scale_group(model: Model, tp: int, expert_parallel: bool) -> str | None:
    """Matrices split along their input must keep each quantization group on one GPU."""
    if not model.scale_group:
        return None
    slices = [
        (linear.name, linear.k, model.scale_group)
        for linear in linears(model, tp)
        if linear.name in ("o", "down", "shared_down") and linear.quantization != "none"
    ]
    moe = experts(model, tp)
    # vLLM pads experts in the other formats, and can subdivide int4 groups as far as 32.
    if moe and moe.quantization == "int4" and not expert_parallel:
        slices.append(("expert", moe.intermediate, min(32, model.scale_group)))
    for name, features, group in slices:
        if features % group:
            return (
                f"each GPU's {features:,} inputs of the {name} projection "
                f"are not whole quantization groups of {group}"
            )
    return None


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
    if mla := model.latent:  # without a query rank, q_b reads the hidden state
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
    return Linear("head", round_up(model.vocab, _VOCAB_MULTIPLE) // tp, model.hidden, 1, "none")


def experts(model: Model, tp: int, expert_parallel: bool = False) -> ExpertShard | None:
    """Expert parallelism deals out whole experts; without it each GPU has a slice of them all."""
    if not (moe := model.experts):
        return None
    precision = model.quantization_of("experts")
    if expert_parallel:
        most = round_up(moe.count, tp) // tp
        return ExpertShard(most, moe.intermediate, model.moe_layers, precision)
    return ExpertShard(moe.count, moe.intermediate // tp, model.moe_layers, precision)
