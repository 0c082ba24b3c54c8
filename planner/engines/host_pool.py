"""How much of one data-parallel rank's KV its host memory keeps."""

from collections.abc import Iterator
from dataclasses import dataclass

from planner.catalog.memory import GIB
from planner.deployment import Deployment
from planner.engines.engine import Loading
from planner.engines.kv_plan import grows_by_chunk, kv_plan, layout_of
from planner.engines.registry import engine_of
from planner.errors import InputError


@dataclass(frozen=True)
class HostPool:
    blocks: int  # as those of the GPU's `KvPlan`
    load_bytes: float  # that the fullest GPU takes over its link for one
    loading: Loading
    node_gib: float  # that the ranks on one node take together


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
    sharing = min(pool.gpus_per_node, pool.replicas * pool.gpus_per_replica)
    return HostPool(blocks, size, engine.loading, sharing * pool.host_gib_per_gpu)


def offloading_conflicts(pool: Deployment) -> Iterator[str]:
    if not pool.kv_offloading_size:
        return
    layout = layout_of(pool)
    if layout.recurrent_groups and not kv_plan(pool, layout, 0)[0].recurrent:
        yield (
            "Offloading recurrent state is modelled only for vLLM with chunked prefill and paged "
            "blocks. Use those, or leave out --kv-offloading-size."
        )
