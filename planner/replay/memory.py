"""A pool's KV memory, on its GPUs and its hosts, as the simulator's settings."""

from dataclasses import asdict

import numpy as np

from planner.deployment import Deployment
from planner.deployment.spec import PROMPT_ROUTERS
from planner.engines import Capacity
from planner.engines.host_pool import host_pool
from planner.replay.requests import UNLIMITED
from planner.simulator.jit import Array
from planner.simulator.kv_settings import ASIDE, BEFORE_STEP, BY_LAYER, KvSettings
from planner.simulator.texts import PrefixIds
from planner.trace.trace import Trace

_LOADING = {"aside": ASIDE, "by-layer": BY_LAYER, "before-step": BEFORE_STEP}


def kv_settings(trace: Trace, pool: Deployment, room: Capacity) -> KvSettings:
    host = host_pool(pool)
    blocks = UNLIMITED // room.plan.block_size if room.blocks is None else room.blocks
    if room.blocks and pool.enable_prefix_caching and _hits_own_histories(trace):
        blocks = min(blocks, _as_if_unshared(trace, room, blocks))
    return KvSettings(
        blocks=max(0, blocks - 1),  # less the null block
        prefix_caching=pool.enable_prefix_caching,
        tokens_per_hash=trace.prefixes.tokens_per_hash if trace.prefixes else 1,
        retention_blocks=-(-pool.prefix_cache_retention_interval // room.plan.block_size),
        host_blocks=host.blocks if host else 0,
        load_time=host.load_bytes / pool.swap_gb_s if host else 0.0,
        loading=_LOADING[host.loading] if host else ASIDE,
        **asdict(room.plan),
    )


def _hits_own_histories(trace: Trace) -> bool:
    return bool(trace.has_counted_hits and trace.metered and trace.metered.own_histories)


def _as_if_unshared(trace: Trace, room: Capacity, blocks: int) -> int:
    """The blocks in which as many requests fit on one text, as in `blocks` with a copy each."""
    shared, stay = shared_tokens(trace), trace.output_tokens.astype(float)
    assert shared is not None
    text = float(np.average(shared, weights=stay))
    held = float(np.average(trace.prompt_tokens + stay / 2, weights=stay))
    longest = room.plan.blocks_for(int((trace.prompt_tokens + stay).max())) + 1  # and a null block
    return room.plan.blocks_for(round(text)) + max(round(blocks * (1 - text / held)), longest)


def prefix_ids(trace: Trace, pool: Deployment, block_size: int) -> PrefixIds:
    prefixes, matched = trace.prefixes, pool.enable_prefix_caching or pool.router in PROMPT_ROUTERS
    given = (prefixes.offsets, prefixes.ids) if prefixes else ((), ())
    offsets, ids = (np.require(each, np.int64, ("C", "W")) for each in given)
    owners = prefixes.owners if prefixes and matched else np.zeros(0, np.int64)
    shared = shared_tokens(trace) if pool.enable_prefix_caching else None
    shareable = np.asarray(() if shared is None else shared // block_size, np.int32)
    return PrefixIds(offsets, ids, owners, shareable, np.zeros(len(owners), np.int32))


def shared_tokens(trace: Trace) -> Array | None:
    """How many of each request's leading tokens are in another request too, if that is known."""
    if not (prefixes := trace.prefixes):
        return None
    return np.minimum(prefixes.shared * prefixes.tokens_per_hash, trace.prompt_tokens)
