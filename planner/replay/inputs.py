"""Turns a trace, a deployment and a step cost into the simulator's job."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from planner.catalog.cache import request_cache
from planner.catalog.memory import kv_bytes_per_token
from planner.catalog.shard import work_window
from planner.cost.profile import Cost, Coverage
from planner.cost.step import StepCost
from planner.cost.work import LARGEST_GRAPH, largest_graph, padded
from planner.deployment import Deployment
from planner.deployment.engine_settings import POLICIES
from planner.deployment.setting import MAX_REPLICAS
from planner.deployment.spec import RANK_ROUTERS, ROUTERS
from planner.engines import capacity, engine_of
from planner.errors import InputError
from planner.replay import requests as rows
from planner.replay.clients import ClosedLoop, await_sending, releases
from planner.replay.memory import kv_settings, prefix_ids
from planner.replay.requests import UNLIMITED
from planner.replay.scaling import most_replicas, scaling
from planner.simulator import settings as codes
from planner.simulator.jit import Array
from planner.simulator.kv_settings import KvSettings
from planner.simulator.request import NEVER, NOBODY
from planner.simulator.run import Job, PoolJob
from planner.simulator.settings import FleetSettings, Pricing, Settings
from planner.trace.trace import MAX_ARRIVAL_NS, NS, Trace

NS_PER_MS = 1e6
LONGEST_TABLE = 1 << 17
LARGEST_SUMMED_BLOCK = 1024  # tokens; each replica counts its requests by their place in a block
MAX_TENANT_QUEUES = 50_000_000  # tenants times replicas
NEW_TOKEN_RATIO = 0.7  # SGLang's
CHARACTERS_PER_TOKEN = 4  # its router's tree holds text

_BY_CHANCE = (codes.RANDOM, codes.POWER_OF_TWO, codes.WEIGHTED_PREFIX)
_POLICIES = {
    "running-first": codes.RUNNING_FIRST,
    "decode-first": codes.DECODE_FIRST,
    "sglang": codes.SGLANG,
    "tgi": codes.TGI,
    "whole-batch": codes.WHOLE_BATCH,
}
_BALANCERS = {
    "in-turn": codes.IN_TURN,
    "fewest-requests": codes.FEWEST_REQUESTS,
    "kv-pressure": codes.KV_PRESSURE,
}


@dataclass(frozen=True)
class Recording:
    """What a run keeps besides each request's times."""

    steps: tuple[int, int]  # those that start between these times
    explain: bool
    by_group: bool  # gaps between tokens
    fast_forward: bool


def simulator_job(
    trace: Trace, deployment: Deployment, cost: Cost, loop: ClosedLoop | None, keep: Recording
) -> Job:
    released, pool = releases(trace, deployment, loop), deployment.prefill_pool
    main = _pool_job(trace, deployment, cost, codes.DECODE_POOL if pool else codes.COLOCATED, keep)
    prefill, transfers = None, np.zeros(0, np.int64)
    if pool:
        firsts = replace(trace, output_tokens=np.ones(len(trace), np.int32), max_tokens=None)
        pool, transfers = replace(pool, max_tokens=None), _transfers(trace, deployment)
        prefill = _pool_job(firsts, pool, cost.prefill or cost, codes.PREFILL_POOL, keep)
        # What either pool could never serve is rejected at the door.
        prefill.requests["status"] = np.maximum(prefill.requests["status"], main.requests["status"])
    if len(released.starters):
        await_sending(prefill or main, deployment)
    settings = _fleet_settings(trace, deployment, cost.step)
    return Job(settings, main, prefill, transfers, released, scaling(trace, deployment))


def _fleet_settings(trace: Trace, deployment: Deployment, cost: StepCost) -> FleetSettings:
    failure = deployment.fail_replica_at_s
    return FleetSettings(
        samples=deployment.parallel_samples,
        timeout=round((deployment.timeout_s or 0) * NS),
        failure=NEVER if failure is None else int(trace.arrival_ns[0]) + round(failure * NS),
        frontend_ms=cost.frontend_ms,
        frontend_token_ms=cost.frontend_token_ms,
        frontend_sequence_ms=cost.frontend_sequence_ms,
    )


def _transfers(trace: Trace, deployment: Deployment) -> Array:
    assert deployment.loaded_model
    cache, prompts = request_cache(deployment.loaded_model, 1), trace.prompt_tokens.astype(float)
    windowed = cache.window_token_bytes * np.minimum(prompts, cache.window)
    sizes = cache.full_token_bytes * prompts + windowed + cache.state_bytes
    times = np.rint(sizes / deployment.kv_link_gb_s)
    if times.sum() + trace.arrival_ns[-1] > MAX_ARRIVAL_NS:
        raise InputError("The KV transfers would last for centuries. Check --kv-link-gb-s.")
    return times.astype(np.int64)


def _pool_job(trace: Trace, pool: Deployment, cost: Cost, role: int, keep: Recording) -> PoolJob:
    room, order = capacity(pool), POLICIES.index(pool.scheduling_policy)
    kv = kv_settings(trace, pool, room)
    tiers = rows.tiers(trace, order)
    tenants = int(tiers.max()) + 1 if order == codes.FAIR_SHARE else 0
    if tenants * most_replicas(pool) * pool.split.dp > MAX_TENANT_QUEUES:
        raise InputError("Too many tenants and replicas for fair-share. Group the tenants.")
    settings = _settings(trace, pool, role, keep)._replace(
        tenants=tenants,
        watermark_blocks=int(pool.watermark * (room.blocks or 0)),
        # The recordings of vLLM's pipelines, which --step-cost repeats, leave that wait out.
        waits_for_tokens=pool.pipeline_parallel_size > 1 and cost.profile.source != "step-cost",
    )
    if settings.router == codes.WEIGHTED_PREFIX:  # its index is sized to the engine's cache
        settings = settings._replace(tree_tokens=max(kv.blocks, kv.host_blocks) * kv.block_size)
    draws = 2 * len(trace) if settings.router in _BY_CHANCE else 0
    pricing = _pricing(cost, pool)
    settings = settings._replace(keeps_sums=_keeps_sums(pool, settings, kv, pricing, keep))
    return PoolJob(
        settings,
        kv,
        cost.step.rates(NS_PER_MS),
        pricing,
        step_curve(cost.step, pool),
        _shared_curve(cost.step, pool),
        *rows.requests(trace, pool, settings, room.plan, kv.blocks),
        tiers,
        rows.queue_ranks(trace, order, tiers),
        prefix_ids(trace, pool, kv.block_size),
        np.random.default_rng(pool.seed).integers(2**31, size=draws, dtype=np.int32),
        _sessions(trace) if settings.router == codes.SESSION_AFFINITY else np.zeros(0, np.int32),
    )


def _keeps_sums(
    pool: Deployment, settings: Settings, kv: KvSettings, pricing: Pricing, keep: Recording
) -> bool:
    """Whether a decoding request gets one token in every step, and nothing looks at it alone."""
    return (
        keep.fast_forward
        and not (keep.explain or keep.by_group or keep.steps[1])
        and settings.policy in (codes.RUNNING_FIRST, codes.DECODE_FIRST)
        and settings.order != codes.PRIORITY  # any request may be its victim
        and settings.ranks == settings.stages == 1
        and not (settings.drafts or kv.sliding_groups or pricing.window)
        and pool.timeout_s is pool.fail_replica_at_s is None
        and kv.block_size <= LARGEST_SUMMED_BLOCK
    )


def router_of(trace: Trace, pool: Deployment) -> str:
    """Counted hits already hold what routing won. Following their text would crowd one replica."""
    return "least-loaded" if trace.has_counted_hits and pool.router in RANK_ROUTERS else pool.router


def _sessions(trace: Trace) -> Array:
    return np.array(trace.sessions.id if trace.sessions else np.full(len(trace), NOBODY), np.int32)


def _allocation(pool: Deployment) -> int:
    if pool.kv_allocation != "paged":
        return codes.LIMIT
    return codes.PROMPT if engine_of(pool).allocates_whole_prompt else codes.CHUNK


def _settings(trace: Trace, pool: Deployment, role: int, keep: Recording) -> Settings:
    engine, swap = engine_of(pool), 0.0
    if engine.whole_batches and pool.split.dp > 1:
        raise InputError(
            "Static and dynamic batching have no data-parallel ranks. Use --replicas instead."
        )
    if most_replicas(pool) * pool.split.dp > MAX_REPLICAS:
        raise InputError(
            f"A pool can be replayed with up to {MAX_REPLICAS:,} data-parallel ranks in all. "
            "Lower --replicas, and the traffic with --rate-scale."
        )
    interrupted = pool.timeout_s is not None or pool.fail_replica_at_s is not None
    interrupted |= pool.autoscale is not None and pool.autoscale.metric == "kv"
    if pool.model and pool.preemption_mode == "swap":
        swap = (
            kv_bytes_per_token(pool.model, pool.tp) / pool.swap_gb_s / pool.pipeline_parallel_size
        )
    policy, speculates = _POLICIES[engine.policy_of(pool)], pool.num_speculative_tokens > 0
    mixes = role == codes.DECODE_POOL  # it has no prefill batches to keep apart
    return Settings(
        role=role,
        replicas=pool.replicas,
        ranks=pool.split.dp,
        router=ROUTERS.index(router_of(trace, pool)),
        cache_threshold=pool.router_cache_threshold,
        balance_abs_threshold=pool.router_balance_abs_threshold,
        balance_rel_threshold=pool.router_balance_rel_threshold,
        tree_tokens=pool.router_max_tree_size // CHARACTERS_PER_TOKEN,
        balancer=_BALANCERS[engine.balancer],
        max_queued=pool.max_queued_requests or UNLIMITED,
        max_concurrent=pool.max_concurrent_requests or UNLIMITED,
        policy=policy,
        order=POLICIES.index(pool.scheduling_policy),
        tenants=0,
        max_num_seqs=pool.max_num_seqs,
        max_num_batched_tokens=pool.max_num_batched_tokens,
        max_model_len=pool.length_limit or UNLIMITED,
        long_prefill_token_threshold=pool.long_prefill_token_threshold,
        chunked_prefill=pool.enable_chunked_prefill,
        reserve_full_isl=pool.scheduler_reserve_full_isl,
        watermark_blocks=0,
        allocation=_allocation(pool),
        swap=swap,
        overlap=pool.async_scheduling,
        stages=pool.pipeline_parallel_size,
        waits_for_tokens=False,
        drafts=pool.num_speculative_tokens,
        acceptance=round((pool.acceptance_length or 1) * codes.PERCENT),
        batch_window=round(pool.batch_window_ms * NS_PER_MS) if engine.waits_for_batch else NEVER,
        last_arrival=int(trace.arrival_ns[-1]),
        pad_prompts=pool.pad_prompts,
        mixed_chunk=pool.enable_mixed_chunk or mixes,
        prefills_apart=policy == codes.SGLANG and speculates and pool.split.dp > 1 and not mixes,
        new_token_ratio=min(1.0, NEW_TOKEN_RATIO * pool.schedule_conservativeness),
        ignore_eos=pool.ignore_eos,
        waiting_served_ratio=pool.waiting_served_ratio,
        max_waiting_tokens=pool.max_waiting_tokens,
        log_from=keep.steps[0],
        log_until=keep.steps[1],
        explain=keep.explain,
        fast_forward=keep.fast_forward,
        keeps_sums=False,
        runs_ahead=role == codes.COLOCATED and not (keep.explain or interrupted),
    )


def step_curve(cost: StepCost, pool: Deployment) -> Array:
    """Nanoseconds by batched tokens, each padded to the CUDA graph that would run it."""
    tokens = np.arange(min(max(cost.curve_tokens[-1], LARGEST_GRAPH), LONGEST_TABLE) + 1)
    if cost.graph_padding:
        drafts = pool.num_speculative_tokens
        largest = largest_graph(pool.max_num_seqs, pool.max_num_batched_tokens, drafts)
        tokens[1 : largest + 1] = _graphs(largest)
    return cost.curve(tokens) * NS_PER_MS


@cache
def _graphs(largest: int) -> Array:
    return np.array([padded(count, largest) for count in range(1, largest + 1)])


def _shared_curve(cost: StepCost, pool: Deployment) -> Array:
    """Nanoseconds by the sum of the ranks' tokens."""
    if pool.split.dp == 1:
        return np.zeros(1)
    return cost.shared(np.arange(min(cost.curve_tokens[-1], LONGEST_TABLE) + 1)) * NS_PER_MS


def _pricing(cost: Cost, pool: Deployment) -> Pricing:
    covered = cost.profile.coverage or Coverage(UNLIMITED, UNLIMITED, UNLIMITED)
    rise, run = (ends[-1] - ends[-2] for ends in (cost.step.curve_ms, cost.step.curve_tokens))
    shared_rise = float(np.diff(cost.step.shared(cost.step.curve_tokens[-2:]))[0])
    return Pricing(
        token=rise / run * NS_PER_MS,
        shared_token=shared_rise / run * NS_PER_MS if pool.split.dp > 1 else 0.0,
        window=work_window(pool.model) if pool.model else 0,
        covered_tokens=min(covered.tokens, UNLIMITED),
        covered_sequences=min(covered.sequences, UNLIMITED),
        covered_kv_tokens=min(covered.kv_tokens, UNLIMITED),
    )
