"""A family of designs: one layout under each of the scheduler's limits with which it starts."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from planner.cost.select import Costs
from planner.deployment import NO_BUDGET, Deployment
from planner.engines import capacity, deploy, engine_of, resolve_names
from planner.engines.hardware import GpuLacks, nvfp4_on_amd
from planner.engines.launch import POOL_MARGIN, length_that_starts
from planner.errors import InputError
from planner.sizing.design import Design
from planner.sizing.results.fleets import parallelism
from planner.trace.trace import Trace

BUDGET = "max_num_batched_tokens"
# None stands for the engine's default. Designs that tie are preferred in this order.
LIMITS = {
    BUDGET: (None, 8192, 4096, 2048, 1024, 512, 256, 16384),
    "max_num_seqs": (None, 1024, 256, 128, 64, 32, 16, 8),
}
# Small budgets shield decodes from prefills, as a prefill pool does. An expert model has so many
# pairs of layouts that those are left out.
PREFILL_BUDGETS = (None, 4096)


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
    _check_gpus(first)
    _check_fit(named, first, limits)
    cost, budgets = costs.of(first), limits[BUDGET]
    if budgets is LIMITS[BUDGET] and first.max_num_batched_tokens == NO_BUDGET:
        limits = {**limits, BUDGET: (None,)}
    elif budgets is LIMITS[BUDGET] and not first.enable_chunked_prefill:
        whole = 1 << (_longest(trace, first.length_limit or NO_BUDGET) - 1).bit_length()
        limits = {**limits, BUDGET: (*budgets, whole)}
    elif budgets is LIMITS[BUDGET] and first.prefill_replicas and model and model.experts:
        limits = {**limits, BUDGET: PREFILL_BUDGETS}
    if any(len(values) > 1 and None not in values for values in limits.values()):
        limits = _nearest_first(limits, deploy(named))
    found: dict[Deployment, Design] = {}
    errors = []
    for chosen in combinations(limits):
        try:
            deployment = _starting(trace, deploy(named | chosen), any_layout)
        except InputError as error:
            errors.append(error)
            continue
        stated = {name: getattr(deployment, name) for name in (*LIMITS, "max_model_len")}
        moved = tuple((name, value) for name, value in chosen.items() if value != limits[name][0])
        found.setdefault(deployment, Design(settings | stated, deployment, cost, moved=moved))
    if not found:
        raise errors[0]
    return list(found.values())


def _nearest_first(limits: Mapping[str, Any], default: Deployment) -> dict[str, Any]:
    """Of the values that the user listed, the nearest to the engine's default stands for it."""
    return {
        name: values
        if None in values
        else sorted(values, key=lambda value: abs(math.log(value / getattr(default, name))))
        for name, values in limits.items()
    }


def _check_gpus(deployment: Deployment) -> None:
    """Before memory, since more of these GPUs would not help."""
    for pool in filter(None, (deployment, deployment.prefill_pool)):
        for why in (*engine_of(pool).refusals(pool), *nvfp4_on_amd(pool)):
            if isinstance(why, GpuLacks) and pool.gpu:
                raise InputError(
                    f"The engine would refuse to start on {pool.gpu.label}: {why}. "
                    "Choose another GPU, or another model."
                )


def _check_fit(named: Mapping[str, Any], first: Deployment, limits: Mapping[str, Any]) -> None:
    """Weights that leave no room under the lowest limits leave none under any."""
    try:
        capacity(first)
    except InputError as error:
        lowest = {name: min(filter(None, each), default=None) for name, each in limits.items()}
        try:
            capacity(deploy({**named, **lowest}))
        except InputError:
            raise error from None


def _starting(trace: Trace, deployment: Deployment, any_layout: bool) -> Deployment:
    """Shorten an unset --max-model-len to what the KV pool holds. Raise if it would not start."""
    room, layout = capacity(deployment), parallelism(deployment.split)
    if room.tokens and (deployment.kv_cache_tokens or deployment.num_gpu_blocks_override):
        # A stated pool says nothing of whether the weights fit, or of which TP it was seen at.
        unstated = replace(deployment, kv_cache_tokens=None, num_gpu_blocks_override=None)
        if (own := capacity(unstated).tokens) and any_layout and own < POOL_MARGIN * room.tokens:
            raise InputError(
                f"At {layout} there is memory for {own:,} KV tokens, not the {room.tokens:,} "
                "given. Give the --tp that they belong to."
            )
    held, length = room.longest, deployment.length_limit
    if held and (prefill := deployment.prefill_pool):
        held = min(held, capacity(prefill).longest or held)
    if held and length and held < length and not deployment.max_model_len:
        # The launch line's margin gives way to the trace's longest request.
        needed = min(_longest(trace, length), held - deployment.block_size)
        safe = length_that_starts(engine_of(deployment), deployment) or length
        deployment = replace(deployment, max_model_len=max(safe, needed))
        room = capacity(deployment)
    if room.refusals:
        raise InputError(f"The engine would refuse to start{_why_not(deployment)}")
    return deployment


def _why_not(deployment: Deployment) -> str:
    """The layout may be the search's own, so it is named only where it could be the cause."""
    why = capacity(deployment).refusals[0]
    of_a_flag = "--" in why and why in engine_of(deployment).refusals(deployment)
    where = "" if of_a_flag else f" at {parallelism(deployment.split)}"
    return f"{where}: {why}. Change that setting, or leave it to the search."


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
