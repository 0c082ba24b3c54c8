"""How much one data-parallel rank can hold, and whether its engine would start at all."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache

from planner.catalog.cache import CacheLayout
from planner.catalog.memory import kv_memory, weights_gib
from planner.deployment import NO_BUDGET, Deployment, Pool
from planner.engines.hardware import nvfp4_on_amd, untiled
from planner.engines.kv_plan import KvPlan, kv_plan, layout_of
from planner.engines.registry import engine_of

IN_THE_PREFILL_POOL = "in the prefill pool"


@dataclass(frozen=True)
class Capacity:
    plan: KvPlan
    blocks: int | None  # the null block included; None if memory is unlimited
    tokens: int | None  # if every attention layer kept every token, as vLLM 0.19 logs it
    longest: int | None  # the longest request that fits alone
    most_running: int | None  # to which it lowers --max-num-seqs, for want of recurrent states
    most_seqs: int | None  # the highest --max-num-seqs with which it starts, if there is one
    refusals: tuple[str, ...]  # why the engine would not start
    weights_gib: float | None  # on the fullest GPU, the drafter's included


@lru_cache(maxsize=1024)
def capacity(deployment: Deployment) -> Capacity:
    engine, layout, length = engine_of(deployment), layout_of(deployment), deployment.length_limit
    pooled, most_running = _pool_blocks(deployment, layout)
    plan, blocks = kv_plan(deployment, layout, pooled or 0)
    refusals, tokens, longest, most_seqs = [], None, None, None
    if pooled is not None:
        tokens = pooled // (layout.full_groups + layout.window_groups) * layout.block_size
        longest = longest_request(plan, blocks)
        if engine.needs_room_for_longest and length and longest < length:
            refusals.append(
                f"its KV cache holds {longest:,} tokens, under --max-model-len {length:,}"
            )
        if engine.needs_block_per_sequence and layout.recurrent_groups:
            most_seqs = pooled
            if pooled < deployment.max_num_seqs:
                refusals.append(f"--max-num-seqs is over its {pooled:,} blocks of recurrent state")
    refusals += [*engine.refusals(deployment), *untiled(deployment), *nvfp4_on_amd(deployment)]
    if deployment.model and length and length > deployment.model.max_positions:
        positions = deployment.model.max_positions
        refusals.append(f"--max-model-len is over the model's {positions:,} positions")
    if pool := deployment.prefill_pool:
        others = [why for why in capacity(pool).refusals if why not in refusals]
        refusals += [f"{IN_THE_PREFILL_POOL} {why}" for why in others]
    with_null = None if pooled is None else blocks + _spare_null_block(deployment)
    model = deployment.model
    weights = weights_gib(model, deployment.split, deployment.drafter) if model else None
    return Capacity(
        plan, with_null, tokens, longest, most_running, most_seqs, tuple(refusals), weights
    )


def longest_request(plan: KvPlan, blocks: int) -> int:
    return bisect_right(range(1, NO_BUDGET), blocks, key=plan.blocks_for)


def _spare_null_block(pool: Pool) -> int:
    return 0 if engine_of(pool).pool_holds_null_block else 1


def _pool_blocks(pool: Deployment, layout: CacheLayout) -> tuple[int | None, int | None]:
    """And the most requests that have recurrent states, if those are a pool of their own."""
    if pool.num_gpu_blocks_override:
        return pool.num_gpu_blocks_override - _spare_null_block(pool), None
    engine, groups = engine_of(pool), layout.full_groups + layout.window_groups
    stated = pool.kv_cache_tokens // layout.block_size * groups if pool.kv_cache_tokens else None
    if stated is not None and not (pool.model and engine.memory_rule(pool).is_stated):
        return stated, None
    if (size := pool.kv_cache_memory_bytes or _kv_bytes(pool)) is None:
        return None, None
    pools = engine.own_pools(pool, size)
    blocks = pools.tokens // layout.block_size * groups if pools else size // layout.block_bytes
    return blocks if stated is None else min(blocks, stated), pools.most_running if pools else None


def _kv_bytes(pool: Deployment) -> int | None:
    if not (pool.model and pool.gpu):
        return None
    engine = engine_of(pool)
    rule = engine.memory_rule(pool)
    memory = kv_memory(
        pool.model,
        pool.gpu,
        pool.split,
        gpu_memory_utilization=rule.utilization,
        max_num_batched_tokens=min(engine.step_tokens(pool), engine.most_profiled_tokens),
        max_num_seqs=min(pool.max_num_seqs, engine.most_profiled_seqs),
        drafter=pool.drafter,
        held_back=rule.held_back,
        flag=rule.flag,
    )
    return int(memory.kv_bytes * rule.kv_share)
