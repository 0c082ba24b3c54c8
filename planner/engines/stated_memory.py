"""KV pools that are stated in bytes or as a share of memory, and not in tokens."""

from planner.catalog.cache import cache_layout
from planner.catalog.gpus import Gpu
from planner.catalog.memory import GIB, weights_gib
from planner.catalog.model import Model
from planner.deployment import Pool
from planner.errors import InputError

# Taken before SGLang measures what is free. The second is from vLLM's start-up logs on H100.
_CONTEXT_GIB, _NCCL_GIB = 0.6, 1.85


def stated_tokens(pool: Pool) -> int | None:
    """--kv-cache-tokens, as the other measures of the pool make or limit it."""
    if not pool.model or pool.num_gpu_blocks_override:
        return pool.kv_cache_tokens
    if pool.kv_cache_memory_bytes:
        return pool.kv_cache_tokens or _tokens_in(pool, pool.model, pool.kv_cache_memory_bytes)
    if pool.mem_fraction_static and pool.gpu and pool.scheduler == "sglang":
        gib = pool.mem_fraction_static * _free_gib(pool, pool.gpu) - _weights_gib(pool, pool.model)
        if gib <= 0:
            raise InputError(
                f"{pool.model.name}'s weights leave no KV cache at TP {pool.tp} under "
                f"--mem-fraction-static {pool.mem_fraction_static:g}. Raise one of them."
            )
        tokens = _tokens_in(pool, pool.model, int(gib * GIB))
        return min(tokens, pool.kv_cache_tokens or tokens)
    return pool.kv_cache_tokens


def static_fraction(pool: Pool, model: Model, gpu: Gpu, tokens: int) -> float:
    """SGLang's --mem-fraction-static at which the weights leave room for that many tokens."""
    layout = cache_layout(model, pool.tp, pool.block_size, pool.pipeline_parallel_size)
    return (_weights_gib(pool, model) + tokens * layout.token_bytes / GIB) / _free_gib(pool, gpu)


def _tokens_in(pool: Pool, model: Model, size: int) -> int:
    layout = cache_layout(model, pool.tp, pool.block_size, pool.pipeline_parallel_size)
    return max(1, size // layout.token_bytes)


def _free_gib(pool: Pool, gpu: Gpu) -> float:
    return gpu.memory_gib - _CONTEXT_GIB - (_NCCL_GIB if pool.gpus_per_replica > 1 else 0)


def _weights_gib(pool: Pool, model: Model) -> float:
    return weights_gib(model, pool.split)
