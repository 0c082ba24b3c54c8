"""Turns a trace, a deployment and a step cost into what the engine takes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from planner.catalog.memory import kv_bytes_per_token, window_saving
from planner.cost.profile import Cost, Coverage
from planner.cost.step import TERMS, StepCost
from planner.deployment import Deployment
from planner.deployment.spec import POLICIES, ROUTERS, WHOLE_BATCHES
from planner.engines import capacity
from planner.errors import InputError
from planner.simulator import request as state
from planner.simulator import settings as codes
from planner.simulator.fleet import MISHAP
from planner.simulator.jit import Array
from planner.simulator.run import Job, build_for
from planner.simulator.settings import Rates, Settings
from planner.trace.trace import MAX_TOKENS, NS, Trace

NS_PER_MS = 1e6
UNLIMITED = 2**56
LARGEST_GRAPH = 512
LONGEST_TABLE = 1 << 17
MAX_TENANT_QUEUES = 50_000_000  # tenants times replicas
SLICE_ROWS = 4096
NEW_TOKEN_RATIO = 0.7  # SGLang's


@dataclass(frozen=True)
class ClosedLoop:
    """Load from clients that each send a request when their last one ends."""

    clients: int


@dataclass(frozen=True)
class Recording:
    """What a run keeps besides each request's times."""

    steps: tuple[int, int]  # those that start between these times
    explain: bool
    fast_forward: bool


def engine_job(
    trace: Trace, deployment: Deployment, cost: Cost, loop: ClosedLoop | None, keep: Recording
) -> Job:
    """The work of one pool, for the whole trace."""
    settings = _settings(trace, deployment, cost.step, loop, keep)
    requests = _requests(trace, deployment, settings)
    if settings.order == codes.FAIR_SHARE:
        settings = settings._replace(tenants=int(requests["tier"].max()) + 1)
        if settings.tenants * settings.replicas > MAX_TENANT_QUEUES:
            raise InputError("Too many tenants and replicas for fair-share. Group the tenants.")
    drawn = settings.router in (codes.RANDOM, codes.POWER_OF_TWO)
    draws = np.random.default_rng(deployment.seed).integers(
        2**31, size=2 * len(trace) * drawn, dtype=np.int32
    )
    return Job(
        settings,
        engine_rates(cost.step, deployment, cost.profile.coverage),
        engine_curve(cost.step, deployment),
        requests,
        np.array(trace.prefixes.ids if trace.prefixes else (), np.int64),
        draws,
        _mishaps(trace, deployment),
        keep_homes=False,
    )


def slices(count: int) -> Iterator[slice]:
    """Rows that fit the CPU's cache, to pass over a week of requests with no full-size copy."""
    return (slice(start, start + SLICE_ROWS) for start in range(0, count, SLICE_ROWS))


def engine_build(deployment: Deployment) -> str:
    return build_for(_policy(deployment), ROUTERS.index(deployment.router))


def _policy(deployment: Deployment) -> int:
    match deployment.scheduler:
        case "vllm" | "orca":
            return codes.RUNNING_FIRST
        case "static" | "dynamic":
            return codes.WHOLE_BATCH
        case "sglang":
            return codes.SGLANG
        case "tgi" if not deployment.enable_chunked_prefill:
            return codes.TGI
    return codes.DECODE_FIRST


def _allocation(deployment: Deployment) -> int:
    if deployment.kv_allocation != "paged":
        return codes.LIMIT
    return codes.PROMPT if deployment.scheduler in ("sarathi", "trtllm", "tgi") else codes.CHUNK


def _settings(
    trace: Trace, deployment: Deployment, cost: StepCost, loop: ClosedLoop | None, keep: Recording
) -> Settings:
    if loop and (
        deployment.scheduler in WHOLE_BATCHES
        or deployment.prefill_replicas
        or deployment.parallel_samples > 1
        or deployment.timeout_s
        or deployment.fail_replica_at_s is not None
    ):
        raise InputError(
            "A closed loop does not go with static or dynamic batching, --prefill-replicas, "
            "--parallel-samples, --timeout-s or --fail-replica-at-s. Replay a trace instead."
        )
    blocks, swap = capacity(deployment).blocks, 0.0
    pool = UNLIMITED if blocks is None else _pool_blocks(trace, deployment, blocks)
    if deployment.model and deployment.preemption_mode == "swap":
        swap = kv_bytes_per_token(deployment.model, deployment.tp) / deployment.swap_gb_s
    window = round(deployment.batch_window_ms * NS_PER_MS)
    return Settings(
        replicas=deployment.replicas,
        router=ROUTERS.index(deployment.router),
        samples=deployment.parallel_samples,
        max_queued=(deployment.max_queued_requests or UNLIMITED),
        max_concurrent=(deployment.max_concurrent_requests or UNLIMITED),
        policy=_policy(deployment),
        order=POLICIES.index(deployment.scheduling_policy),
        tenants=0,
        max_num_seqs=deployment.max_num_seqs,
        max_num_batched_tokens=deployment.max_num_batched_tokens,
        long_prefill_token_threshold=deployment.long_prefill_token_threshold,
        block_size=deployment.block_size,
        blocks=max(0, pool - 1),  # one is vLLM's null block
        watermark_blocks=0 if blocks is None else int(deployment.watermark * pool),
        allocation=_allocation(deployment),
        swap=swap,
        tokens_per_hash=trace.prefixes.tokens_per_hash if trace.prefixes else 1,
        chunked_prefill=deployment.enable_chunked_prefill,
        prefix_caching=deployment.enable_prefix_caching,
        reserve_full_isl=deployment.scheduler_reserve_full_isl,
        overlap=deployment.async_scheduling,
        batch_window=window if deployment.scheduler == "dynamic" else state.NEVER,
        last_arrival=int(trace.arrival_ns[-1]),
        pad_prompts=deployment.pad_prompts,
        # A decode pool has no prefill batches to keep apart.
        mixed_chunk=deployment.enable_mixed_chunk or deployment.prefill_replicas > 0,
        new_token_ratio=min(1.0, NEW_TOKEN_RATIO * deployment.schedule_conservativeness),
        waiting_served_ratio=deployment.waiting_served_ratio,
        max_waiting_tokens=deployment.max_waiting_tokens,
        concurrency=loop.clients if loop else 0,
        turnaround=int(frontend_ns(cost, trace.prompt_tokens, loop.clients).mean()) if loop else 0,
        log_from=keep.steps[0],
        log_until=keep.steps[1],
        explain=keep.explain,
        fast_forward=keep.fast_forward,
    )


def _mishaps(trace: Trace, deployment: Deployment) -> Array:
    mishaps = np.zeros(len(trace) if deployment.timeout_s else 0, MISHAP)
    if deployment.timeout_s:
        mishaps["time"] = trace.arrival_ns + round(deployment.timeout_s * NS)
        mishaps["request"] = np.arange(len(trace))
    if deployment.fail_replica_at_s is None:
        return mishaps
    time = trace.arrival_ns[0] + round(deployment.fail_replica_at_s * NS)
    place = np.searchsorted(mishaps["time"], time, side="right")
    return np.insert(mishaps, place, np.array((time, state.NOBODY), MISHAP))


def _pool_blocks(trace: Trace, deployment: Deployment, blocks: int) -> int:
    """More tokens fit because windowed layers forget, at this trace's lengths."""
    model = deployment.model
    if not (model and model.window) or deployment.num_gpu_blocks_override:
        return blocks
    context = trace.prompt_tokens + trace.output_tokens / 2
    # A request holds its blocks for as long as it decodes.
    mean, within = (
        float(np.average(tokens, weights=trace.output_tokens))
        for tokens in (context, np.minimum(context, model.window.tokens))
    )
    usual = int(blocks * window_saving(model, deployment.tp, mean, within))
    # A long request saves more than the usual one, and must not be rejected if it would fit.
    longest = int((trace.prompt_tokens + trace.output_tokens).max())
    fitting = min(longest + 2 * deployment.block_size, capacity(deployment).longest or 0)
    return max(usual, fitting // deployment.block_size)


def frontend_ns(cost: StepCost, prompt_tokens: Array, crowd: Array) -> Array:
    delay = cost.frontend_ms + cost.frontend_token_ms * prompt_tokens
    delay += cost.frontend_sequence_ms * crowd
    delay *= NS_PER_MS
    return np.minimum(delay, UNLIMITED, out=delay).astype(np.int64)


def _requests(trace: Trace, deployment: Deployment, settings: Settings) -> Array:
    """One row per request. Those that could never be served already have their final status."""
    requests = np.zeros(len(trace), state.REQUEST)
    # Lengths stay 32-bit: a week of requests leaves little memory for copies.
    prompt, limit = trace.prompt_tokens, min(deployment.length_limit or UNLIMITED, 2 * MAX_TOKENS)
    length = np.minimum(prompt + trace.output_tokens, limit)
    requests["arrival"] = trace.arrival_ns
    if settings.concurrency:
        requests["arrival"][settings.concurrency :] = state.NEVER
    requests["prompt"] = requests["known"] = prompt
    requests["length"] = length
    room = min(settings.blocks * settings.block_size, limit)
    longest = np.minimum(prompt + _output_limits(trace, deployment), min(limit, room + 1))
    requests["limit"] = np.maximum(longest, length)
    _rank(requests, trace, settings.order)
    if trace.prefixes and settings.prefix_caching:
        requests["prefix"] = trace.prefixes.offsets[:-1]
        shared = np.minimum(_shared_hashes(trace) * settings.tokens_per_hash, prompt)
        requests["shareable"] = shared // settings.block_size

    status = requests["status"]
    if not settings.chunked_prefill and settings.policy != codes.SGLANG:
        status[prompt > settings.max_num_batched_tokens] = state.OVER_TOKEN_BUDGET
    # The last token is sampled but never computed, so it needs no slot.
    status[length - 1 > room] = state.OVER_KV_CACHE
    status[length <= prompt] = state.OVER_MODEL_LEN
    return requests


def _output_limits(trace: Trace, deployment: Deployment) -> Array:
    """Each client's `max_tokens`. A trace with no such column is taken to have known the length."""
    if deployment.kv_allocation == "max-model-len":
        return np.int32(MAX_TOKENS)
    if trace.max_tokens is None:
        return np.int32(deployment.max_tokens or 0)
    unset = trace.max_tokens >= MAX_TOKENS
    return np.where(unset, np.int32(deployment.max_tokens or MAX_TOKENS), trace.max_tokens)


def _rank(requests: Array, trace: Trace, order: int) -> None:
    """Fix the order of the queue, where it is known in advance."""
    tiers = {codes.PRIORITY: trace.priority, codes.FAIR_SHARE: trace.tenant}.get(order)
    if tiers is not None:
        requests["tier"] = np.unique(tiers, return_inverse=True)[1]
    if order == codes.PRIORITY:
        names = np.arange(len(trace)) if trace.request_id is None else trace.request_id.astype(str)
        ranked = np.lexsort((names, trace.arrival_ns, requests["tier"]))
        requests["rank"][ranked] = np.arange(len(trace))
    elif order == codes.SHORTEST_PROMPT:
        requests["rank"] = trace.prompt_tokens


def _shared_hashes(trace: Trace) -> Array:
    """How many of each request's leading ids occur in another request too."""
    assert trace.prefixes
    ids, offsets = trace.prefixes.ids, trace.prefixes.offsets
    repeated = np.concatenate(([0], np.cumsum(np.bincount(ids)[ids] > 1)))
    return np.diff(repeated[offsets])


def engine_curve(cost: StepCost, deployment: Deployment) -> Array:
    """Nanoseconds by batched tokens, each padded to the CUDA graph that would run it."""
    tokens = np.arange(min(max(cost.curve_tokens[-1], LARGEST_GRAPH), LONGEST_TABLE) + 1)
    if cost.graph_padding:
        largest = min(2 * deployment.max_num_seqs, LARGEST_GRAPH, deployment.max_num_batched_tokens)
        graphs = np.array([1, 2, 4, *range(8, 256, 8), *range(256, LARGEST_GRAPH + 1, 16)])
        graphs = graphs[graphs <= largest]
        tokens[: graphs[-1] + 1] = graphs[np.searchsorted(graphs, tokens[: graphs[-1] + 1])]
    return cost.curve(tokens) * NS_PER_MS


def engine_rates(cost: StepCost, deployment: Deployment, coverage: Coverage | None) -> Rates:
    window = deployment.model.window if deployment.model else None
    covered = coverage or Coverage(UNLIMITED, UNLIMITED, UNLIMITED)
    rise, run = (ends[-1] - ends[-2] for ends in (cost.curve_ms, cost.curve_tokens))
    terms = [name for name in Rates._fields if f"{name}_ms" in TERMS]
    return Rates(
        token=rise / run * NS_PER_MS,
        **{name: getattr(cost, f"{name}_ms") * NS_PER_MS for name in terms},
        window=window.tokens if window else 0,
        covered_tokens=min(covered.tokens, UNLIMITED),
        covered_sequences=min(covered.sequences, UNLIMITED),
        covered_kv_tokens=min(covered.kv_tokens, UNLIMITED),
    )
