"""How SGLang divides a GPU's memory: a share of what is free at start-up, less the weights."""

import math
from bisect import bisect_left

from planner.catalog.cache import cache_layout
from planner.catalog.gpus import Gpu
from planner.catalog.memory import GIB, NCCL_GIB, weights_gib
from planner.catalog.split import Split
from planner.deployment import Deployment, Pool
from planner.engines.engine import MemoryRule, vllm_rule
from planner.engines.hardware import all_to_all, has_latent_attention
from planner.engines.own_pools import CONTEXT_GIB, OwnPools, stage_cache, with_states

UNSET_RUNNING = 2048  # the least that it allows without --max-running-requests
_MOST_FRACTION, _MARGIN = 980, 5  # thousandths
_LEAST_KV_GIB = 0.5
_WINDOW_RATIO = 0.8  # --swa-full-tokens-ratio
_EVICTION_INTERVAL = 128  # tokens that a request may keep beyond its window
_PREFILL_GRAPHS_MIB, _LATENT_PREFILL_GRAPHS_MIB = 464, 1536


def graph_batch(gpu: Gpu | None, gpus: int) -> int:
    """Its default for the largest decode batch that it captures in a CUDA graph."""
    gib = gpu.memory_gib if gpu else 80
    if gib < 20:
        return 8
    if gib < 60:
        return 128 if gpus < 4 else 160
    return 256 if gib < 160 and gpus < 4 else 512


def stated_running(pool: Pool) -> int | None:
    return None if pool.max_num_seqs == UNSET_RUNNING else pool.max_num_seqs


def _reserved_mib(pool: Deployment, gpu: Gpu) -> float:
    """Its own guess at activations and CUDA graphs, from arg_groups/memory_hook.py."""
    ranks = pool.split.dp
    batch = stated_running(pool) or graph_batch(gpu, pool.split.expert_gpus)
    tokens = pool.max_num_batched_tokens * ranks
    if pool.role == "decode":
        tokens = batch * ranks * (1 + pool.num_speculative_tokens)
    mib = 512 + 1.5 * max(tokens, 2048) + 128 * pool.gpus_per_replica
    if pool.role != "prefill":
        mib += 2 * batch
        if ranks > 1:
            mib += batch * ranks * (4.5 if batch > 300 else 3)
    if pool.role != "decode":
        latent = has_latent_attention(pool.model)
        mib += _LATENT_PREFILL_GRAPHS_MIB if latent else _PREFILL_GRAPHS_MIB
    if gpu.memory_gib > 60:
        mib = max(mib, 10_240)
    return mib + 2048 if all_to_all(pool) and pool.role != "prefill" else mib


def _free_gib(gpu: Gpu, split: Split) -> float:
    return gpu.memory_gib - CONTEXT_GIB - (NCCL_GIB if split.gpus > 1 else 0)


def _kv_gib(pool: Pool, fraction: float) -> float:
    assert pool.model and pool.gpu
    weights = weights_gib(pool.model, pool.split, pool.drafter)
    return fraction * _free_gib(pool.gpu, pool.split) - weights


def static_fraction(pool: Deployment) -> float | None:
    """The --mem-fraction-static that sizes the pool, or None where vLLM's rule does."""
    if pool.mem_fraction_static or pool.gpu_memory_utilization or not (pool.model and pool.gpu):
        return pool.mem_fraction_static
    fraction = 1 - _reserved_mib(pool, pool.gpu) / 1024 / pool.gpu.memory_gib
    if pool.model.vision_params:  # its allowance for an image encoder of the usual size
        fraction *= 0.95
    fraction = round(fraction, 3)
    return fraction if _kv_gib(pool, fraction) > _LEAST_KV_GIB else None


def memory_rule(pool: Deployment) -> MemoryRule:
    if not ((gpu := pool.gpu) and (fraction := static_fraction(pool))):
        return vllm_rule(pool)
    return MemoryRule(
        held_back=lambda split, _: gpu.memory_gib - fraction * _free_gib(gpu, split),
        flag="--mem-fraction-static",
        is_stated=bool(pool.mem_fraction_static),
    )


def own_pools(pool: Deployment, size: int) -> OwnPools | None:
    cache, running = stage_cache(pool), stated_running(pool)
    if cache.state_bytes and pool.enable_prefix_caching:
        # Its radix tree keeps checkpoints of each request's state, and two more with overlap.
        return with_states(pool, size, 5 if pool.async_scheduling else 3, None)
    if cache.state_bytes:
        return with_states(pool, size, 1, running)
    if not (cache.window_token_bytes and cache.full_token_bytes):
        return None
    if running and pool.enable_chunked_prefill and not pool.enable_prefix_caching:
        kept = running * (cache.window + _EVICTION_INTERVAL + pool.block_size)
        windows = (kept + 2 * pool.max_num_batched_tokens) * cache.window_token_bytes
        return OwnPools(max(0, size - windows) // cache.full_token_bytes)
    token = cache.full_token_bytes + _WINDOW_RATIO * cache.window_token_bytes
    return OwnPools(math.floor(size / token))


def fraction_for(pool: Deployment, tokens: int) -> float:
    """A --mem-fraction-static at which its pool has that many tokens."""
    assert pool.loaded_model
    layout = cache_layout(pool.loaded_model, pool.tp, pool.block_size, pool.pipeline_parallel_size)

    def tokens_at(thousandths: int) -> int:
        size = max(0, int(_kv_gib(pool, thousandths / 1000) * GIB))
        pools = own_pools(pool, size)
        return pools.tokens if pools else size // layout.token_bytes

    least = bisect_left(range(_MOST_FRACTION), tokens, key=tokens_at)
    return min(least + _MARGIN, _MOST_FRACTION) / 1000
