"""A pool's KV memory, on its GPUs and its hosts, as the simulator's settings."""

from dataclasses import asdict

from planner.deployment import Deployment
from planner.engines import Capacity
from planner.errors import InputError
from planner.replay.requests import UNLIMITED
from planner.simulator.kv_settings import KvSettings
from planner.trace.trace import Trace


def kv_settings(trace: Trace, pool: Deployment, room: Capacity) -> KvSettings:
    if pool.kv_offloading_size:
        raise InputError("KV offloading is not modelled yet. Leave --kv-offloading-size out.")
    blocks = UNLIMITED // room.plan.block_size if room.blocks is None else room.blocks
    return KvSettings(
        blocks=max(0, blocks - 1),  # less the null block
        prefix_caching=pool.enable_prefix_caching,
        tokens_per_hash=trace.prefixes.tokens_per_hash if trace.prefixes else 1,
        retention_blocks=-(-pool.prefix_cache_retention_interval // room.plan.block_size),
        host_blocks=0,
        **asdict(room.plan),
    )
