"""How vLLM divides a GPU's memory, and how many tokens of KV cache are left."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from planner.catalog import shard
from planner.catalog.gpus import Gpu
from planner.catalog.model import KvCacheDtype, Model, Quantization
from planner.catalog.quantization import NVFP4
from planner.errors import InputError, check_range, unknown

GIB = 2**30

# Memory outside PyTorch, from vLLM 0.19 start-up logs on H100.
_CUDA_GIB = 0.25
_NCCL_GIB = 1.85
_CUBLAS_BYTES = 32 * 2**20
_TOP_K_ROWS = 132  # the top-k kernel keeps a row of logits for each streaming multiprocessor

# vLLM's --quantization, and the precision of each. Those that name a file format give None.
_METHODS: dict[str, Quantization | None] = {
    **dict.fromkeys(("fp8", "fbgemm_fp8", "fp8_per_tensor", "fp8_per_channel"), "fp8"),
    **dict.fromkeys(("fp8_per_block", "modelopt"), "fp8"),
    **dict.fromkeys(("awq", "awq_marlin", "auto_awq", "moe_wna16", "int4"), "int4"),
    **dict.fromkeys(("gptq", "gptq_marlin", "auto_gptq"), "int4"),
    **dict.fromkeys(("mxfp4", "gpt_oss_mxfp4", "fp4", "modelopt_fp4"), "mxfp4"),
    "int8": "int8",
    "compressed-tensors": None,
}
_CACHE_DTYPES: dict[str, KvCacheDtype] = {
    **dict.fromkeys(("bfloat16", "float16"), "auto"),
    **dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2"), "fp8"),
}


@dataclass(frozen=True)
class KvMemory:
    """One GPU's memory. Every GPU of a replica caches its share of the same `tokens`."""

    weights_gib: float
    activation_gib: float
    other_gib: float
    kv_gib: float
    tokens: int


def with_precision(model: Model, quantization: str | None, kv_cache_dtype: str | None) -> Model:
    """Apply --quantization and --kv-cache-dtype. Unset, each follows the checkpoint."""
    if (cache := (kv_cache_dtype or "auto").lower()) != "auto":
        if cache not in _CACHE_DTYPES:
            raise unknown("--kv-cache-dtype", cache, ["auto", *_CACHE_DTYPES])
        model = replace(model, kv_cache_dtype=_CACHE_DTYPES[cache])
    if (method := (quantization or "none").lower()) == "none":
        return model
    if method not in _METHODS:
        raise unknown("--quantization", method, _METHODS)

    wanted = _METHODS[method]
    if model.quantization != "none":
        eight_bit_gptq = "gptq" in method and model.quantization == "int8"
        if wanted in (None, model.quantization) or eight_bit_gptq:
            return model
        raise InputError(
            f"{model.name} is already quantized to {model.quantization}, so vLLM would refuse "
            f"--quantization {method}. Leave the option out."
        )
    if wanted is None:
        raise InputError(
            f"--quantization {method} names a file format, and {model.name} is 16-bit. "
            "Give the quantized checkpoint as the model, or a precision: fp8, int8, awq or gptq."
        )
    notes = [NVFP4] if method == "modelopt_fp4" else []
    if not method.startswith(("fp8", "mxfp4")):  # the two that vLLM can apply while loading
        notes.append(f"{model.name} is 16-bit: to run this, serve a {method} checkpoint of it.")
    return replace(
        model,
        quantization=wanted,
        scale_group=128 if wanted == "int4" else 16 if method == "modelopt_fp4" else 0,
        approximations=(*model.approximations, *notes),
    )


def weights_gib(model: Model, tp: int, expert_parallel: bool = False) -> float:
    """What loading the model takes on one GPU."""

    def size(quantization: Quantization) -> float:
        return shard.bytes_per_weight(quantization, model.scale_group)

    tables = [shard.head(model, tp)] * (1 if model.tied_embeddings else 2)
    total = sum(
        m.n * m.k * m.layers * size(m.quantization) for m in shard.linears(model, tp) + tables
    )
    if moe := shard.experts(model, tp, expert_parallel):
        matrices = [
            (_up_width(model, moe.intermediate), model.hidden),
            (model.hidden, moe.intermediate),
        ]
        if moe.quantization == "mxfp4":  # kernels pad to tiles; this size fits the gpt-oss logs
            matrices = [(shard.round_up(n, 256), shard.round_up(k, 128)) for n, k in matrices]
        total += sum(n * k for n, k in matrices) * moe.count * moe.layers * size(moe.quantization)
    rope_table = model.max_positions * (model.latent.rope_dim if model.latent else model.head_dim)
    return (total + 2 * rope_table + 2 * model.vision_params / tp) / GIB


def _up_width(model: Model, intermediate: int) -> int:
    return intermediate * (2 if model.gated else 1)


def _activation_gib(model: Model, tp: int, tokens: int, seqs: int, expert_parallel: bool) -> float:
    """The peak of vLLM's profiling run: a full batch through the layers, then the sampler."""
    seqs = min(seqs, tokens)
    # On every GPU: 16-bit logits, then logits, probabilities and random noise in 32 bits.
    sampler = model.vocab * (14 * seqs + 4 * min(seqs, _TOP_K_ROWS))
    sampler += 2 * model.hidden * (tokens + seqs)

    dense = model.intermediate if model.layers > model.moe_layers else 0
    width = max(dense, model.experts.shared_intermediate if model.experts else 0) // tp
    # An MLP's two intermediates, and the six copies of the hidden state that the logs imply.
    layer = 2 * tokens * (_up_width(model, width) + width + 6 * model.hidden)
    if mla := model.latent:  # room to expand 64k cached tokens into keys and values
        layer += 2 * 65_536 * (model.heads // tp) * (mla.nope_dim + mla.v_dim)

    workspace = 0
    if model.experts and (moe := shard.experts(model, tp, expert_parallel)):
        widths = (_up_width(model, moe.intermediate), moe.intermediate)
        workspace = 2 * tokens * model.experts.top_k * sum(max(w, model.hidden) for w in widths)
        if moe.quantization == "mxfp4":  # its kernel frees these buffers; the others keep them
            layer, workspace = layer + workspace, 0
    return (max(sampler, layer) + workspace + _CUBLAS_BYTES) / GIB


def _cached_elements(model: Model, tp: int) -> tuple[int, int]:
    """KV elements per token on one GPU, in full-attention layers and in sliding-window ones."""
    groups = shard.attention(model, tp)
    # vLLM gives blocks to equal groups of layers, and pads each kind of layer to whole groups.
    fewest, most = min(g.layers for g in groups), max(g.layers for g in groups)
    size = most if most < 1.5 * fewest else fewest
    padded = {bool(g.window): shard.round_up(g.layers, size) * g.kv_elements for g in groups}
    return padded.get(False, 0), padded.get(True, 0)


def kv_bytes_per_token(model: Model, tp: int) -> int:
    """KV bytes on one GPU, counting every layer as full attention, as vLLM 0.19's log does."""
    return sum(_cached_elements(model, tp)) * (1 if model.kv_cache_dtype == "fp8" else 2)


def window_saving(
    model: Model, tp: int, mean_context: float, mean_context_within_window: float
) -> float:
    """How many times more tokens fit because window layers drop what has left the window."""
    if not 0 < mean_context_within_window < mean_context:
        return 1.0
    full, windowed = _cached_elements(model, tp)
    return (full + windowed) / (full + windowed * mean_context_within_window / mean_context)


def kv_memory(
    model: Model,
    gpu: Gpu,
    tp: int,
    *,
    gpu_memory_utilization: float,
    max_num_batched_tokens: int,
    max_num_seqs: int,
    expert_parallel: bool = False,
) -> KvMemory:
    """Divide memory as vLLM does at start-up, and refuse a model that leaves no KV cache."""
    shard.check_tp(model, tp, expert_parallel)
    check_range("--gpu-memory-utilization", gpu_memory_utilization, 0, 1)
    check_range("--max-num-batched-tokens", max_num_batched_tokens, 1, 2**31)
    check_range("--max-num-seqs", max_num_seqs, 1, 2**31)
    budget = gpu.memory_gib * gpu_memory_utilization

    def divide(model: Model, tp: int) -> KvMemory:
        weights = weights_gib(model, tp, expert_parallel)
        activation = _activation_gib(
            model, tp, max_num_batched_tokens, max_num_seqs, expert_parallel
        )
        other = _CUDA_GIB + (_NCCL_GIB if tp > 1 else 0)
        left = budget - weights - activation - other
        tokens = int(left * GIB / kv_bytes_per_token(model, tp))
        return KvMemory(weights, activation, other, left, tokens)

    memory = divide(model, tp)
    if memory.tokens > 0:
        return memory
    remedies = _what_fits(model, shard.valid_tps(model, expert_parallel), tp, divide)
    if memory.weights_gib + memory.other_gib < budget:
        remedies.append("a lower --max-num-seqs and --max-num-batched-tokens")
    if budget - memory.kv_gib < 0.95 * gpu.memory_gib:
        remedies.append("a higher --gpu-memory-utilization")
    raise InputError(
        f"{model.name} does not fit on {gpu.label} at TP {tp}: each GPU needs "
        f"{memory.weights_gib:,.1f} GiB for weights and "
        f"{memory.activation_gib + memory.other_gib:,.1f} GiB to work in, and may use "
        f"{budget:,.1f} GiB. Try {', or '.join(remedies) or 'a GPU with more memory'}."
    )


def _what_fits(
    model: Model, tps: list[int], tp: int, divide: Callable[[Model, int], KvMemory]
) -> list[str]:
    """The smallest TP that leaves room for a 4k-token request, at each precision that helps."""
    choices = {"": model}
    if model.quantization == "none":
        choices[" with --quantization fp8"] = replace(model, quantization="fp8")
    if model.quantization in ("none", "fp8", "int8"):
        choices[" with 4-bit weights"] = replace(model, quantization="int4")
    found: dict[int, str] = {}
    for label, choice in choices.items():
        if fitting := [n for n in tps if n >= tp and divide(choice, n).tokens >= 4096]:
            found.setdefault(fitting[0], f"TP {fitting[0]}{label}")
    return list(found.values())
