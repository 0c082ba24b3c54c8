"""A trace as the simulator's rows, for one pool."""

from collections.abc import Iterator

import numpy as np

from planner.deployment import Deployment
from planner.engines.capacity import longest_request
from planner.engines.kv_plan import KvPlan
from planner.simulator import request as state
from planner.simulator import settings as codes
from planner.simulator.jit import Array
from planner.simulator.settings import Settings
from planner.trace.trace import MAX_TOKENS, Trace

UNLIMITED = 2**56
SLICE_ROWS = 8192


def requests(
    trace: Trace, pool: Deployment, settings: Settings, plan: KvPlan, blocks: int
) -> tuple[Array, Array]:
    """One row per request, and its limit if the engine asks for that.

    Those that could never be served already have their final status.
    """
    # Lengths stay 32-bit: a week of requests leaves little memory for copies.
    prompt, limit = trace.prompt_tokens, min(settings.max_model_len, 2 * MAX_TOKENS)
    length = np.minimum(prompt + trace.output_tokens, limit)
    # The last token is sampled but never computed, so it needs no slot.
    fitting = longest_request(plan, blocks) + 1
    if settings.policy == codes.SGLANG:  # whose admission test wants a page and a token to spare
        fitting -= plan.block_size + 2
    fitting = max(0, min(limit, fitting))
    status = np.zeros(len(trace), np.int8)
    if not settings.chunked_prefill and settings.policy != codes.SGLANG:
        status[prompt > settings.max_num_batched_tokens] = state.OVER_TOKEN_BUDGET
    status[length > fitting] = state.OVER_KV_CACHE
    status[length <= prompt] = state.OVER_MODEL_LEN
    columns = {
        "arrival": trace.arrival_ns,
        "prompt": prompt,
        "num_tokens": prompt,
        "length": length,
        "status": status,
    }
    rows = np.zeros(len(trace), state.REQUEST)
    for some in slices(len(rows)):
        for name, column in columns.items():
            rows[name][some] = column[some]
    if settings.policy != codes.SGLANG and settings.allocation != codes.LIMIT:
        return rows, np.zeros(0, np.int32)
    limits = np.minimum(prompt + _output_limits(trace, pool), fitting)
    return rows, np.maximum(limits, length, dtype=np.int32)


def queue_ranks(trace: Trace, order: int, tiers: Array) -> Array:
    """Each request's place in any queue, where that does not depend on when it joins."""
    if order == codes.PRIORITY:
        names = np.arange(len(trace)) if trace.request_id is None else trace.request_id.astype(str)
        return np.argsort(np.lexsort((names, trace.arrival_ns, tiers)))
    return np.array(trace.prompt_tokens if order == codes.SHORTEST_PROMPT else (), np.int64)


def slices(count: int) -> Iterator[slice]:
    """Rows that fit the CPU's cache, so that a week of requests is passed over only once."""
    return (slice(start, start + SLICE_ROWS) for start in range(0, count, SLICE_ROWS))


def tiers(trace: Trace, order: int) -> Array:
    """Each request's priority or tenant, numbered from 0, where the queue goes by one."""
    if order not in (codes.PRIORITY, codes.FAIR_SHARE):
        return np.zeros(0, np.int32)
    column = trace.priority if order == codes.PRIORITY else trace.tenant
    if column is None:
        return np.zeros(len(trace), np.int32)
    return np.unique(column, return_inverse=True)[1].astype(np.int32)


def _output_limits(trace: Trace, pool: Deployment) -> Array:
    """Each client's `max_tokens`. A trace with no such column is taken to have known the length."""
    if pool.kv_allocation == "max-model-len":
        return np.int32(MAX_TOKENS)
    if pool.ignore_eos:
        return np.int32(0)
    if trace.max_tokens is None:
        return np.int32(pool.max_tokens or 0)
    unset = trace.max_tokens >= MAX_TOKENS
    return np.where(unset, np.int32(pool.max_tokens or MAX_TOKENS), trace.max_tokens)
