"""How an engine charges a request for its layers' caches, in blocks of one pool."""

from dataclasses import dataclass

from planner.catalog.cache import CacheLayout, cache_layout
from planner.deployment import Pool
from planner.engines.registry import engine_of

_STATE_WINDOW = 2  # a recurrent state is the window that holds only the last token


@dataclass(frozen=True)
class KvPlan:
    """The fields are those of the simulator's `KvSettings`, which explains them."""

    block_size: int
    full_groups: int = 1
    sliding_groups: int = 0
    recurrent: bool = False
    window: int = 0
    admission_window_blocks: int = 0
    state_blocks: int = 0

    def blocks_for(self, tokens: int) -> int:
        """The most that a request of this length holds."""
        blocks = _ceil(tokens, self.block_size)
        return (
            self.full_groups * blocks
            + self.sliding_groups * min(blocks, self.admission_window_blocks)
            + self.state_blocks
        )


def layout_of(pool: Pool) -> CacheLayout:
    if not (model := pool.loaded_model):
        return CacheLayout(pool.block_size, (1,), 1, 0, 0, 0)
    return cache_layout(model, pool.tp, pool.block_size, pool.pipeline_parallel_size)


def grows_by_chunk(pool: Pool) -> bool:
    """Whether blocks are managed as vLLM manages them."""
    engine = engine_of(pool)
    in_advance = engine.allocates_whole_prompt or engine.reserves_for_max_tokens
    return pool.kv_allocation == "paged" and not in_advance


def kv_plan(pool: Pool, layout: CacheLayout, blocks: int) -> tuple[KvPlan, int]:
    """The plan, and how many of its blocks the layout's `blocks` make."""
    size, full, windowed = layout.block_size, layout.full_groups, layout.window_groups
    states = layout.recurrent_groups * (1 + pool.num_speculative_tokens) + layout.buffer_blocks
    if not grows_by_chunk(pool):
        return _unwindowed(pool, layout, states, blocks)
    if windowed:
        in_flight = pool.pipeline_parallel_size + (1 if pool.async_scheduling else 0)
        tokens = layout.window - 1 + in_flight * pool.max_num_batched_tokens
        most = _ceil(min(tokens, pool.length_limit or tokens), size) + 1
        return KvPlan(size, full, windowed, False, layout.window, most, states), blocks
    if layout.recurrent_groups and pool.enable_prefix_caching and pool.enable_chunked_prefill:
        # The state before a step, the state after it, and a checkpoint.
        groups = layout.recurrent_groups
        return KvPlan(size, full, groups, True, _STATE_WINDOW, 3, states - groups), blocks
    return KvPlan(size, full, state_blocks=states), blocks


def _unwindowed(pool: Pool, layout: CacheLayout, states: int, blocks: int) -> tuple[KvPlan, int]:
    """Every attention layer keeps every token. An engine may have set its states aside already."""
    if engine_of(pool).own_memory_rule:
        states = layout.buffer_blocks
    span = (layout.full_groups + layout.window_groups) * pool.block_size
    plan = KvPlan(pool.block_size, state_blocks=_ceil(states * layout.block_size, span))
    return plan, blocks * layout.block_size // span


def _ceil(count: int, size: int) -> int:
    return -(-count // size)
