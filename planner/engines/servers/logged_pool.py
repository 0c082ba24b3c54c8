"""The KV pool in vLLM's log, for a model whose layers do not all keep every token.

vLLM's "KV cache size" was once the pool divided among its groups of layers. It is now the
concurrency at the longest request times that length, which counts what a window saves. Neither is
--kv-cache-tokens, and a version does not tell which is meant.
"""

from collections.abc import Mapping
from typing import Any

from planner.catalog.cache import CacheLayout, cache_layout
from planner.catalog.drafter import drafter
from planner.catalog.memory import GIB, with_drafter
from planner.catalog.methods import with_precision
from planner.catalog.model import Model
from planner.catalog.models import find_model
from planner.deployment import Pool
from planner.deployment.pool import draft_method
from planner.engines.vllm import VLLM
from planner.errors import InputError

LOGGED = ("logged_gib", "logged_concurrency", "logged_size")


def known_model(settings: Mapping[str, Any]) -> Model | None:
    """None if it cannot be looked up: a measured profile may stand in for it."""
    name = settings.get("model")
    try:
        return find_model(name) if isinstance(name, str) else name
    except InputError:
        return None


def tokens_in_blocks(model: Model, found: Mapping[str, Any], blocks: int) -> int:
    """vLLM counts blocks of one group of layers."""
    layout = _layout(model, found)
    return max(1, blocks // (layout.full_groups + layout.window_groups) * layout.block_size)


def _layout(model: Model, found: Mapping[str, Any]) -> CacheLayout:
    model = with_precision(model, None, found.get("kv_cache_dtype"))
    model = with_drafter(model, drafter(model, draft_method({**found, "model": model}) or "ngram"))
    tp, stages = found.get("tp", 1), found.get("pipeline_parallel_size", 1)
    return cache_layout(model, tp, found.get("block_size", Pool.block_size), stages)


def logged_tokens(
    model: Model, found: Mapping[str, Any], logged: Mapping[str, float]
) -> int | None:
    """`found` is the log's own settings. None if it does not say enough."""
    layout, stages = _layout(model, found), found.get("pipeline_parallel_size", 1)
    size, attention = layout.block_size, layout.full_groups + layout.window_groups
    tokens, release = found.get("kv_cache_tokens"), VLLM.release(found.get("engine_version"))
    if tokens and attention == 1 and not layout.recurrent_groups:
        return int(tokens)
    gib, concurrency = logged.get("logged_gib"), logged.get("logged_concurrency")
    length = found.get("max_model_len", model.max_positions)
    # From 0.34 the memory is logged before warm-up takes its share.
    if gib and not (tokens and release >= (0, 34)):
        blocks = int(gib * GIB) // layout.block_bytes
    elif not tokens:
        return None
    elif abs(tokens / length - concurrency) > 0.006 if concurrency else release < (0, 21):
        blocks = tokens // size * (attention + layout.recurrent_groups)
    else:
        in_flight = stages + 1 if found.get("async_scheduling", True) else stages
        budget = found.get("max_num_batched_tokens", Pool.max_num_batched_tokens)
        kept = min(length, layout.window - 1 + budget * (in_flight if release >= (0, 27) else 1))
        states = 2 if found.get("enable_prefix_caching") else 1
        held = layout.full_groups * -(-length // size)
        held += layout.window_groups * (-(-kept // size) + 1)
        held += layout.recurrent_groups * (states + found.get("num_speculative_tokens", 0))
        blocks = round(tokens / length * held)
    return tokens_in_blocks(model, found, blocks)
