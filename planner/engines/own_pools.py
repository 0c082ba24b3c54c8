"""Pools for a hybrid model that an engine sets aside at start-up, where vLLM shares one."""

import math
from dataclasses import dataclass

from planner.catalog.cache import RequestCache, request_cache
from planner.catalog.ops import ScanOp
from planner.deployment import Pool
from planner.engines.hardware import has

CONTEXT_GIB = 0.6  # CUDA's own, which vLLM leaves outside its share of memory
_STATE_SHARE = 0.9 / 1.9  # SGLang's --mamba-full-memory-ratio


@dataclass(frozen=True)
class OwnPools:
    tokens: int  # that the layers which keep every token can hold
    most_running: int | None = None  # requests that have a recurrent state to run in


def stage_cache(pool: Pool) -> RequestCache:
    """What a request weighs on one GPU, taking a pipeline's stages to be alike."""
    assert pool.loaded_model
    cache, layers = request_cache(pool.loaded_model, pool.tp), pool.loaded_model.layers
    share = math.ceil(layers / pool.pipeline_parallel_size) / layers
    # Compressed attention's buffers are no recurrent state: they are charged to the pool.
    state_bytes = cache.state_bytes if has(pool.model, ScanOp) else 0
    return RequestCache(
        full_token_bytes=math.ceil(share * cache.full_token_bytes),
        window_token_bytes=math.ceil(share * cache.window_token_bytes),
        window=cache.window,
        state_bytes=math.ceil(share * state_bytes),
    )


def with_states(pool: Pool, size: int, slots: int, running: int | None) -> OwnPools:
    """Divide `size` bytes between KV and states, of which a running request takes `slots`.

    There are states for `running` requests if that leaves any KV, and otherwise a share of memory.
    """
    cache = stage_cache(pool)
    each = cache.state_bytes * (slots + pool.num_speculative_tokens)
    if not running or running * each >= size:
        running = max(1, int(size * _STATE_SHARE) // each)
    token = cache.full_token_bytes + cache.window_token_bytes
    return OwnPools(max(0, size - running * each) // token, running)
