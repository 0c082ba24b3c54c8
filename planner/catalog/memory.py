"""How vLLM divides a GPU's memory, and how many tokens of KV cache are left."""

from dataclasses import dataclass, replace

from planner.catalog import shard
from planner.catalog.gpus import Gpu
from planner.catalog.model import KvCacheDtype, Model, Quantization
from planner.errors import InputError, unknown

GIB = 2**30


@dataclass(frozen=True)
class KvMemory:
    """One GPU's memory. Every GPU of a replica caches its share of the same `tokens`."""

    weights_gib: float
    activation_gib: float
    other_gib: float
    kv_gib: float
    tokens: int


def with_precision(model: Model, quantization: str | None, kv_cache_dtype: str | None) -> Model:
    weights: dict[str, Quantization] = {
        "fp8": "fp8",
        "awq": "int4",
        "gptq": "int4",
        "mxfp4": "mxfp4",
    }
    caches: dict[str, KvCacheDtype] = {"auto": model.kv_cache_dtype, "fp8": "fp8"}
    if quantization and quantization not in weights:
        raise unknown("quantization", quantization, weights)
    if kv_cache_dtype and kv_cache_dtype not in caches:
        raise unknown("KV cache dtype", kv_cache_dtype, caches)
    return replace(
        model,
        quantization=weights[quantization] if quantization else model.quantization,
        kv_cache_dtype=caches[kv_cache_dtype or "auto"],
    )


def weights_gib(model: Model, tp: int, expert_parallel: bool = False) -> float:
    """Weights on one GPU."""
    tables = [shard.head(model, tp)] * (1 if model.tied_embeddings else 2)
    total = 2 * model.vision_params / tp
    for linear in shard.linears(model, tp) + tables:
        total += linear.n * linear.k * linear.layers * shard.bytes_per_weight(linear.quantization)
    if moe := shard.experts(model, tp, expert_parallel):
        expert = (3 if model.gated else 2) * moe.intermediate * model.hidden
        total += expert * moe.count * moe.layers * shard.bytes_per_weight(moe.quantization)
    return total / GIB


def kv_bytes_per_token(model: Model, tp: int) -> int:
    """KV bytes on one GPU, counting every layer as full attention."""
    elements = sum(group.layers * group.kv_elements for group in shard.attention(model, tp))
    return elements * (1 if model.kv_cache_dtype == "fp8" else 2)


def window_saving(
    model: Model, tp: int, mean_context: float, mean_context_within_window: float
) -> float:
    groups = shard.attention(model, tp)
    share = min(1.0, mean_context_within_window / mean_context)
    held = sum(g.layers * g.kv_elements * (share if g.window else 1) for g in groups)
    return sum(g.layers * g.kv_elements for g in groups) / held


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
    shard.check_tp(model, tp, expert_parallel)
    weights = weights_gib(model, tp, expert_parallel)
    activation = (
        14.5 * max_num_seqs * model.vocab + 4 * max_num_batched_tokens * model.hidden
    ) / GIB
    other = 0.25 if tp == 1 else 2.1
    left = gpu.memory_gib * gpu_memory_utilization - weights - activation - other
    if left <= 0:
        raise InputError(f"{model.name} does not fit on {gpu.label} at TP {tp}. Raise TP.")
    return KvMemory(
        weights, activation, other, left, int(left * GIB / kv_bytes_per_token(model, tp))
    )
