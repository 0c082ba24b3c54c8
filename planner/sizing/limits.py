"""A family of designs: one layout under each of the scheduler's limits with which it starts."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from planner.cost.select import Costs
from planner.deployment import NO_BUDGET, Deployment
from planner.engines import capacity, deploy, resolve_names
from planner.engines.launch import POOL_MARGIN
from planner.errors import InputError
from planner.sizing.design import Design
from planner.sizing.results import parallelism
from planner.trace.trace import Trace

BUDGET = "max_num_batched_tokens"
# None stands for the engine's default. Designs that tie are preferred in this order.
LIMITS = {
    BUDGET: (None, 8192, 4096, 2048, 1024, 512, 256, 16384),
    "max_num_seqs": (None, 1024, 256, 128, 64, 32, 16, 8),
}


def combinations(choices: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for values in product(*choices.values()):
        yield dict(zip(choices, values, strict=True))


def family_of(
    trace: Trace,
    settings: dict[str, Any],
    model: Any,
    limits: Mapping[str, Any],
    costs: Costs,
    any_layout: bool,
) -> list[Design]:
    named = resolve_names(settings | {"model": model})
    first = deploy(named | {name: values[0] for name, values in limits.items()})
    cost, budgets = costs.of(first), limits[BUDGET]
    if budgets is LIMITS[BUDGET] and first.max_num_batched_tokens == NO_BUDGET:
        limits = {**limits, BUDGET: (None,)}
    elif budgets is LIMITS[BUDGET] and not first.enable_chunked_prefill:
        whole = 1 << (_longest(trace, first.length_limit or NO_BUDGET) - 1).bit_length()
        limits = {**limits, BUDGET: (*budgets, whole)}
    found: dict[Deployment, Design] = {}
    errors = []
    for chosen in combinations(limits):
        try:
            deployment = _starting(trace, deploy(named | chosen), any_layout)
        except InputError as error:
            errors.append(error)
            continue
        stated = {name: getattr(deployment, name) for name in (*LIMITS, "max_model_len")}
        found.setdefault(deployment, Design(settings | stated, deployment, cost))
    if not found:
        raise errors[0]
    return list(found.values())


def _starting(trace: Trace, deployment: Deployment, any_layout: bool) -> Deployment:
    """Shorten an unset --max-model-len to what the KV pool holds. Raise if it would not start."""
    pool, length = capacity(deployment).tokens, deployment.length_limit
    if pool and (deployment.kv_cache_tokens or deployment.num_gpu_blocks_override):
        # A stated pool says nothing of whether the weights fit, or of which TP it was seen at.
        unstated = replace(deployment, kv_cache_tokens=None, num_gpu_blocks_override=None)
        if (room := capacity(unstated).tokens) and any_layout and room < POOL_MARGIN * pool:
            raise InputError(
                f"At {parallelism(deployment.split)} there is memory for {room:,} KV tokens, "
                f"not the {pool:,} given. Give the --tp that they belong to."
            )
    pool = capacity(deployment).longest
    if pool and deployment.prefill_pool:
        pool = min(pool, capacity(deployment.prefill_pool).longest or pool)
    if pool and length and pool < length and not deployment.max_model_len:
        safe = max(int(pool * POOL_MARGIN) // 1024 * 1024, _longest(trace, length))
        fitting = max(2, min(safe, pool - deployment.block_size))
        deployment = replace(deployment, max_model_len=fitting)
    if refusals := capacity(deployment).refusals:
        raise InputError(
            f"The engine would refuse to start at {parallelism(deployment.split)}: "
            f"{refusals[0]}. Change that setting, or leave it to the search."
        )
    return deployment


def _longest(trace: Trace, limit: int) -> int:
    """The most tokens of any request that the model itself could take."""
    tokens = trace.prompt_tokens.astype(np.int64) + trace.output_tokens
    return min(int(tokens.max(where=trace.prompt_tokens < limit, initial=0)), limit)


def holds_longest(trace: Trace, deployment: Deployment, length_given: bool) -> bool:
    """Whether the limits that the search chose leave room for the longest request."""
    model, prompts = deployment.model, trace.prompt_tokens
    length = deployment.length_limit or NO_BUDGET
    if not deployment.enable_chunked_prefill and (
        prompts.max(where=prompts < length, initial=0) > deployment.max_num_batched_tokens
    ):
        return False
    return length_given or not model or length >= _longest(trace, model.max_positions)
