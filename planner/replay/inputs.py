"""Turns a trace, a deployment and a step cost into what the engine takes."""

from dataclasses import dataclass

import numpy as np

from planner.catalog.memory import window_saving
from planner.cost.profile import Coverage
from planner.cost.step import TERMS, StepCost
from planner.engine import request as state
from planner.engine.jit import Array
from planner.engine.settings import Rates, Settings
from planner.spec import ROUTERS, Deployment
from planner.trace.trace import Trace

NS_PER_MS = 1e6
UNLIMITED = 2**56
LARGEST_GRAPH = 512
LONGEST_TABLE = 1 << 17


@dataclass(frozen=True)
class ClosedLoop:
    """Load from clients that each send a request when their last one ends."""

    clients: int


def engine_settings(
    trace: Trace,
    deployment: Deployment,
    blocks: int | None,
    cost: StepCost,
    loop: ClosedLoop | None,
    keep_steps: bool,
) -> Settings:
    pool = UNLIMITED if blocks is None else int(blocks * _window_saving(trace, deployment))
    return Settings(
        replicas=deployment.replicas,
        router=ROUTERS.index(deployment.router),
        max_num_seqs=deployment.max_num_seqs,
        max_num_batched_tokens=deployment.max_num_batched_tokens,
        long_prefill_token_threshold=deployment.long_prefill_token_threshold,
        block_size=deployment.block_size,
        blocks=max(0, pool - 1),  # one is vLLM's null block
        watermark_blocks=0 if blocks is None else int(deployment.watermark * pool),
        tokens_per_hash=trace.prefixes.tokens_per_hash if trace.prefixes else 1,
        chunked_prefill=deployment.enable_chunked_prefill,
        prefix_caching=deployment.enable_prefix_caching,
        reserve_full_isl=deployment.scheduler_reserve_full_isl,
        by_priority=deployment.scheduling_policy == "priority",
        overlap=deployment.async_scheduling,
        concurrency=loop.clients if loop else 0,
        turnaround=int(frontend_ns(cost, trace.prompt_tokens, loop.clients).mean()) if loop else 0,
        keep_steps=keep_steps,
    )


def _window_saving(trace: Trace, deployment: Deployment) -> float:
    """How many more tokens fit because windowed layers forget, at this trace's lengths."""
    model = deployment.model
    if not (model and model.window) or deployment.num_gpu_blocks_override:
        return 1.0
    context = trace.prompt_tokens + trace.output_tokens / 2
    # A request holds its blocks for as long as it decodes.
    mean, within = (
        float(np.average(tokens, weights=trace.output_tokens))
        for tokens in (context, np.minimum(context, model.window.tokens))
    )
    return window_saving(model, deployment.tp, mean, within)


def frontend_ns(cost: StepCost, prompt_tokens: Array, crowd: Array) -> Array:
    delay = cost.frontend_ms + cost.frontend_token_ms * prompt_tokens
    delay += cost.frontend_sequence_ms * crowd
    return np.minimum(delay * NS_PER_MS, UNLIMITED).astype(np.int64)


def engine_requests(trace: Trace, deployment: Deployment, settings: Settings) -> Array:
    """One row per request. Those that could never be served already have their final status."""
    requests = np.zeros(len(trace), state.REQUEST)
    prompt, limit = trace.prompt_tokens, deployment.length_limit or UNLIMITED
    length = np.minimum(prompt.astype(np.int64) + trace.output_tokens, limit)
    requests["arrival"] = trace.arrival_ns
    if settings.concurrency:
        requests["arrival"][settings.concurrency :] = state.NEVER
    requests["prompt"] = requests["known"] = prompt
    requests["length"] = length
    order = np.arange(len(trace))
    if settings.by_priority:
        if trace.priority is not None:
            requests["priority"] = trace.priority
        names = order if trace.request_id is None else trace.request_id.astype(str)
        order = np.lexsort((names, trace.arrival_ns, requests["priority"]))
    requests["rank"][order] = np.arange(len(trace))
    if trace.prefixes and settings.prefix_caching:
        requests["prefix"] = trace.prefixes.offsets[:-1]
        shared = np.minimum(_shared_hashes(trace) * settings.tokens_per_hash, prompt)
        requests["shareable"] = shared // settings.block_size

    status = requests["status"]
    if not settings.chunked_prefill:
        status[prompt > settings.max_num_batched_tokens] = state.OVER_TOKEN_BUDGET
    # The last token is sampled but never computed, so it needs no slot.
    status[length - 1 > min(settings.blocks * settings.block_size, UNLIMITED)] = state.OVER_KV_CACHE
    status[length <= prompt] = state.OVER_MODEL_LEN
    return requests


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
