"""The designs that a search chooses among: everything about a fleet but its size."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np

from planner.catalog.gpus import Gpu
from planner.catalog.shard import valid_tps
from planner.cost.profile import Cost
from planner.cost.select import Costs
from planner.cost.step import plain_work
from planner.deployment import MAX_REPLICAS, NO_BUDGET, Deployment, flag
from planner.engines import capacity, deploy, resolve_names
from planner.engines.launch import POOL_MARGIN
from planner.errors import InputError
from planner.metrics.notices import Code, Notice
from planner.sizing.question import SPLIT, Question
from planner.sizing.results import parallelism
from planner.trace.trace import Trace

BUDGET = "max_num_batched_tokens"
# None stands for the engine's default. Designs that tie are preferred in this order.
LIMITS = {
    BUDGET: (None, 8192, 4096, 2048, 1024, 512, 256, 16384),
    "max_num_seqs": (None, 1024, 256, 128, 64, 32, 16, 8),
}
MAX_DESIGNS = 100_000
PREFILL_ROOM = (1, 1.3, 1.7, 2.5)  # prefill pools to try, over the least that could keep up


@dataclass(frozen=True, eq=False)
class Design:
    settings: Mapping[str, Any]  # the flags that give `deployment`
    deployment: Deployment
    cost: Cost
    prices: tuple[float | None, ...] = ()  # of a GPU-hour in the main pool and in a prefill pool
    family: int = 0  # designs of one family differ only in the scheduler's limits

    def at(self, replicas: int) -> Deployment:
        return replace(self.deployment, replicas=replicas)

    def changed(self, **settings: Any) -> "Design":
        """With settings that do not change the cost of a step."""
        deployment = replace(self.deployment, **settings)
        return replace(self, settings={**self.settings, **settings}, deployment=deployment)

    def gpus(self, replicas: int) -> int:
        deployment = self.deployment
        return deployment.gpus + (replicas - deployment.replicas) * deployment.gpus_per_replica

    def hourly(self, replicas: int) -> float | None:
        main, prefill = self.prices
        if not (main and prefill):
            return None
        return round(main * replicas * self.deployment.gpus_per_replica + prefill * self.gpus(0), 9)

    def flags(self, replicas: int) -> dict[str, Any]:
        settings = {**self.settings, "replicas": replicas}
        return {name: value for name, value in settings.items() if value is not None}


@dataclass
class Space:
    designs: list[Design] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # why whole families cannot run
    untried: list[Notice] = field(default_factory=list)  # values of --search that no design has

    def gpus(self) -> list[Gpu | None]:
        families = {design.family: design.deployment for design in self.designs}
        return list(dict.fromkeys(gpu for each in families.values() for gpu in pool_gpus(each)))


def design_of(settings: Mapping[str, Any], question: Question, costs: Costs) -> Design:
    deployment = deploy(settings)
    return Design(settings, deployment, costs.of(deployment), _prices(question, deployment))


def pool_gpus(deployment: Deployment) -> tuple[Gpu | None, Gpu | None]:
    """The GPU of the main pool, and of the pool that prefills."""
    return deployment.gpu, (deployment.prefill_pool or deployment).gpu


def _prices(question: Question, deployment: Deployment) -> tuple[float | None, ...]:
    return tuple(question.price_of(gpu)[0] for gpu in pool_gpus(deployment))


def build_space(trace: Trace, question: Question, costs: Costs) -> Space:
    """Every design that would start, and could hold the trace's longest request if any can."""
    given, space = question.given(), Space()
    named = resolve_names(given)
    choices = {name: [value] for name, value in given.items()} | question.choices()
    model = named.get("model")
    tps = valid_tps(model, bool(given.get("enable_expert_parallel"))) if model else []
    choices.setdefault("tp", tps or [1])
    limits = {name: choices.pop(name, values) for name, values in LIMITS.items()}
    if math.prod(len(values) or 1 for values in (choices | limits).values()) > MAX_DESIGNS:
        raise InputError(f"That is over {MAX_DESIGNS:,} designs. List fewer values in --search.")
    if choices.get(SPLIT) == [] and not model:
        raise InputError("--search split needs the size of a token's KV. Give --model.")

    any_layout = any(len(choices.get(name, ())) > 1 for name in ("tp", "pipeline_parallel_size"))
    too_small: list[Design] = []
    refused: list[tuple[Mapping[str, Any], str]] = []
    for family, settings in enumerate(_families(trace, choices, model, costs)):
        try:
            designs = _family(trace, settings, model, limits, costs, any_layout)
        except InputError as error:
            refused.append((settings, str(error)))
            continue
        prices = _prices(question, designs[0].deployment)
        designs = [replace(design, prices=prices, family=family) for design in designs]
        large_enough = [
            d for d in designs if _holds(trace, d.deployment, "max_model_len" in settings)
        ]
        space.designs += large_enough
        if not large_enough:
            too_small += designs
    if space.designs:
        refused += [(design.settings, _too_small(design.deployment)) for design in too_small]
    space.designs = space.designs or too_small
    if not space.designs:
        raise InputError(refused[-1][1])
    space.left_out = list(dict.fromkeys(why for _, why in refused))
    for name, values in question.choices().items():
        tried = {design.settings.get(name) for design in space.designs}
        for value in (value for value in values if value not in tried):
            reasons = [why for settings, why in refused if settings.get(name) == value]
            why = reasons[-1] if reasons else "It does not run with the other settings."
            choice = f"{flag(name)} {value}"
            text = f"{choice} was left out of the search. {why}"
            space.untried.append(Notice(Code.NOT_SEARCHED, text, subject=choice))
    return space


def _too_small(deployment: Deployment) -> str:
    gpu = f" on {deployment.gpu.label}" if deployment.gpu else ""
    return (
        f"{deployment.scheduler} at {_layout(deployment)}{gpu} cannot take the trace's longest "
        "request. Give --max-model-len to cut such requests short."
    )


def _layout(deployment: Deployment) -> str:
    return parallelism(deployment.tp, deployment.pipeline_parallel_size)


def _combinations(choices: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for values in product(*choices.values()):
        yield dict(zip(choices, values, strict=True))


def _families(
    trace: Trace, choices: Mapping[str, Any], model: Any, costs: Costs
) -> Iterator[dict[str, Any]]:
    split = choices.get(SPLIT) == []
    for settings in _combinations({**choices, SPLIT: [None]} if split else choices):
        if settings.get("num_speculative_tokens") == 0:
            settings["acceptance_length"] = None  # it is that of the designs with drafts
        if not split:
            yield settings
            continue
        for pool in (None, *_prefill_pools(trace, settings | {"model": model}, costs)):
            yield settings | {SPLIT: pool}


def _prefill_pools(trace: Trace, settings: dict[str, Any], costs: Costs) -> list[int]:
    """Sizes worth trying, from how many replicas the trace's prompts would keep busy."""
    try:
        deployment = deploy(settings | {SPLIT: 1})
        cost = costs.of(deployment)
    except InputError:
        return []
    prompts = trace.prompt_tokens.astype(float)
    busy_ms = (cost.prefill or cost).step.gpu_ms(plain_work(prompts, 1, 0, prompts**2 / 2)).sum()
    busy_ms /= (deployment.prefill_pool or deployment).pipeline_parallel_size
    least = min(busy_ms / 1000 / max(trace.span_s, 1), MAX_REPLICAS / max(PREFILL_ROOM))
    return sorted({math.ceil(least * room) for room in PREFILL_ROOM} | {math.ceil(least) + 1})


def _family(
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
    for chosen in _combinations(limits):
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
                f"At {_layout(deployment)} there is memory for {room:,} KV tokens, not the "
                f"{pool:,} given. Give the --tp that they belong to."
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
            f"The engine would refuse to start at {_layout(deployment)}: {refusals[0]}. "
            "Change that setting, or leave it to the search."
        )
    return deployment


def _longest(trace: Trace, limit: int) -> int:
    """The most tokens of any request that the model itself could take."""
    tokens = trace.prompt_tokens.astype(np.int64) + trace.output_tokens
    return min(int(tokens.max(where=trace.prompt_tokens < limit, initial=0)), limit)


def _holds(trace: Trace, deployment: Deployment, length_given: bool) -> bool:
    """Whether the limits that the search chose leave room for the longest request."""
    model, prompts = deployment.model, trace.prompt_tokens
    length = deployment.length_limit or NO_BUDGET
    if not deployment.enable_chunked_prefill and (
        prompts.max(where=prompts < length, initial=0) > deployment.max_num_batched_tokens
    ):
        return False
    return length_given or not model or length >= _longest(trace, model.max_positions)
