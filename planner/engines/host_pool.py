"""How much of one data-parallel rank's KV its host memory keeps."""

from dataclasses import dataclass

from planner.catalog.memory import GIB
from planner.deployment import Deployment
from planner.engines.engine import Loading
from planner.engines.kv_plan import grows_by_chunk, layout_of
from planner.engines.registry import engine_of
from planner.errors import InputError


@dataclass(frozen=True)
class HostPool:
    blocks: int  # as those of the GPU's `KvPlan`
    load_bytes: float  # that the fullest GPU takes over its link for one
    loading: Loading


def host_pool(pool: Deployment) -> HostPool | None:
    """None without offloading. A decode pool has none, since its prompts come computed."""
    engine = engine_of(pool)
    if not (pool.kv_offloading_size and engine.loading) or pool.role == "decode":
        return None
    layout = layout_of(pool)
    size = layout.block_bytes if grows_by_chunk(pool) else layout.token_bytes * pool.block_size
    stored = size * engine.host_copies(pool) * pool.pipeline_parallel_size
    if not (blocks := int(pool.kv_offloading_size * GIB // stored)):
        raise InputError(
            f"--kv-offloading-size {pool.kv_offloading_size:g} GiB holds no block of KV. Raise it."
        )
    return HostPool(blocks, size, engine.loading)
