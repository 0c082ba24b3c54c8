"""The designs that a search chooses among: everything about a fleet but its size."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np

from planner.capacity import capacity
from planner.catalog.shard import valid_tps
from planner.cost.profile import Cost
from planner.cost.select import Costs
from planner.errors import InputError
from planner.sizing.question import Question
from planner.spec import Deployment, resolve_names
from planner.trace.trace import Trace

# None stands for the engine's default. Designs that tie are preferred in this order.
LIMITS = {
    "max_num_batched_tokens": (None, 8192, 4096, 2048, 1024, 512, 256, 16384),
    "max_num_seqs": (None, 1024, 512, 256, 128, 64, 32, 16, 8),
}
MAX_DESIGNS = 100_000
POOL_MARGIN = 0.9  # a real KV pool may be this much of the estimate


@dataclass(frozen=True, eq=False)
class Design:
    settings: Mapping[str, Any]  # the flags that give `deployment`
    deployment: Deployment
    cost: Cost
    price: float | None  # of a GPU-hour
    family: int = 0  # designs of one family differ only in the scheduler's limits

    def at(self, replicas: int) -> Deployment:
        return replace(self.deployment, replicas=replicas)

    def flags(self, replicas: int) -> dict[str, Any]:
        settings = {**self.settings, "replicas": replicas}
        return {name: value for name, value in settings.items() if value is not None}


@dataclass
class Space:
    designs: list[Design] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # why whole families cannot run


def design_of(settings: Mapping[str, Any], question: Question, costs: Costs) -> Design:
    deployment = Deployment.of(settings)
    return Design(settings, deployment, costs.of(deployment), question.price_of(deployment.gpu)[0])


def build_space(trace: Trace, question: Question, costs: Costs) -> Space:
    """Every design that would start, and could hold the trace's longest request if any can."""
    given, space = question.given(), Space()
    named = resolve_names(given)
    choices = {name: [value] for name, value in given.items()} | question.choices()
    model = named.get("model")
    tps = valid_tps(model, bool(given.get("enable_expert_parallel"))) if model else []
    choices.setdefault("tp", tps or [1])
    limits = {name: choices.pop(name, values) for name, values in LIMITS.items()}
    if np.prod([float(len(values)) for values in (choices | limits).values()]) > MAX_DESIGNS:
        raise InputError(f"That is over {MAX_DESIGNS:,} designs. List fewer values in --search.")

    cramped: list[Design] = []
    for family, settings in enumerate(_combinations(choices)):
        try:
            designs = _family(trace, settings, model, limits, costs, len(choices["tp"]) > 1)
        except InputError as error:
            space.left_out.append(str(error))
            continue
        price = question.price_of(designs[0].deployment.gpu)[0]
        designs = [replace(design, price=price, family=family) for design in designs]
        roomy = [d for d in designs if "max_model_len" in settings or _holds(trace, d.deployment)]
        space.designs += roomy
        if not roomy:
            cramped += designs
    if space.designs:
        space.left_out += [
            f"At TP {d.tp} the KV cache{f' of {d.gpu.label}' if d.gpu else ''} cannot hold the "
            "trace's longest request. Give --max-model-len to cut such requests short."
            for d in (design.deployment for design in cramped)
        ]
    space.designs = space.designs or cramped
    if not space.designs:
        raise InputError(space.left_out[-1])
    space.left_out = list(dict.fromkeys(space.left_out))
    return space


def _combinations(choices: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for values in product(*choices.values()):
        yield dict(zip(choices, values, strict=True))


def _family(
    trace: Trace,
    settings: dict[str, Any],
    model: Any,
    limits: Mapping[str, Any],
    costs: Costs,
    any_tp: bool,
) -> list[Design]:
    named = resolve_names(settings | {"model": model})
    cost = costs.of(Deployment.of(named | {name: values[0] for name, values in limits.items()}))
    found: dict[Deployment, Design] = {}
    errors = []
    for chosen in _combinations(limits):
        try:
            deployment = _starting(trace, Deployment.of(named | chosen), any_tp)
        except InputError as error:
            errors.append(error)
            continue
        stated = {name: getattr(deployment, name) for name in (*LIMITS, "max_model_len")}
        found.setdefault(deployment, Design(settings | stated, deployment, cost, None))
    if not found:
        raise errors[0]
    return list(found.values())


def _starting(trace: Trace, deployment: Deployment, any_tp: bool) -> Deployment:
    """Shorten an unset --max-model-len to what the KV pool holds. Raise if it would not start."""
    pool, length = capacity(deployment).tokens, deployment.length_limit
    if pool and (deployment.kv_cache_tokens or deployment.num_gpu_blocks_override):
        # A stated pool says nothing of whether the weights fit, or of which TP it was seen at.
        unstated = replace(deployment, kv_cache_tokens=None, num_gpu_blocks_override=None)
        if (room := capacity(unstated).tokens) and any_tp and room < POOL_MARGIN * pool:
            raise InputError(
                f"At TP {deployment.tp} there is memory for {room:,} KV tokens, not the {pool:,} "
                "given. Give the --tp that they belong to."
            )
    if pool and length and pool < length and not deployment.max_model_len:
        safe = max(int(pool * POOL_MARGIN) // 1024 * 1024, _longest(trace, length))
        fitting = max(2, min(safe, pool - deployment.block_size))
        deployment = replace(deployment, max_model_len=fitting)
    if refusals := capacity(deployment).refusals:
        raise InputError(
            f"The engine would refuse to start at TP {deployment.tp}: {refusals[0]}. "
            "Change that setting, or leave it to the search."
        )
    return deployment


def _longest(trace: Trace, limit: int) -> int:
    """The most tokens of any request that the model itself could take."""
    tokens = trace.prompt_tokens + trace.output_tokens
    return min(int(tokens.max(where=trace.prompt_tokens < limit, initial=0)), limit)


def _holds(trace: Trace, deployment: Deployment) -> bool:
    model, length = deployment.model, deployment.max_model_len
    return not (model and length) or length >= _longest(trace, model.max_positions)
