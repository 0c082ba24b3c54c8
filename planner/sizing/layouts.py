"""The ways of spreading a model over GPUs that a search tries, as settings."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from planner.catalog.model import Model
from planner.catalog.shard import TP_CHOICES, valid_tps
from planner.cost.profile import Cost
from planner.cost.step import plain_work
from planner.deployment import MAX_REPLICAS, ParallelLayout, Pool
from planner.sizing.design import Design
from planner.trace.trace import Trace

Settings = dict[str, Any]

LAYOUT = tuple(item.name for item in fields(ParallelLayout))
SIZES = ("tp", "data_parallel_size", "pipeline_parallel_size")
DEALT = "enable_expert_parallel"
RANKS = (2, 4, 8, 16, 32, 64)  # the last fills most of a 72-GPU link domain
STAGES = range(2, 17)
WIDE_TP = 2 * TP_CHOICES[-1]
PREFILL_ROOM = (1, 1.3, 1.7, 2.5)  # prefill pools to try, over the least that could keep up


def tensor_parallel(model: Model | None, fixed: Settings, deal_experts: bool) -> list[Settings]:
    """Each TP of one node, and then each with whole experts. All keep what is `fixed`."""
    tps = valid_tps(model, bool(fixed.get(DEALT))) if model else []
    proposed: list[Settings] = [{"tp": tp} for tp in tps or [1]]
    if model and deal_experts:
        proposed += [{"tp": tp, DEALT: True} for tp in valid_tps(model, True)]
    return _merged(proposed, fixed)


def data_parallel(model: Model, fixed: Settings) -> list[Settings]:
    """Attention on ranks of one GPU each, or of the fixed TP, with the experts dealt among all."""
    assert model.experts
    most = min(RANKS[-1], model.experts.count) // fixed.get("tp", 1)
    proposed = [{"tp": 1, "data_parallel_size": dp, DEALT: True} for dp in RANKS if dp <= most]
    return _merged(proposed, fixed)


def across_nodes(in_a_node: Sequence[Settings], fixed: Settings) -> Iterator[list[Settings]]:
    """For a model that fits none of the layouts `in_a_node`. Each list is of growing layouts."""
    for widest in {layout.get(DEALT): layout for layout in in_a_node}.values():
        if fixed.get("tp", WIDE_TP) >= TP_CHOICES[-1] and "pipeline_parallel_size" not in fixed:
            yield [widest | {"pipeline_parallel_size": pp} for pp in STAGES]
        if "tp" not in fixed:
            yield [widest | {"tp": WIDE_TP}]


def gpus_given(fixed: Settings) -> set[int]:
    """In a replica of each pool whose size the user set."""
    sizes = ([fixed[pool + n] for n in SIZES if pool + n in fixed] for pool in ("", "prefill_"))
    return {math.prod(each) for each in sizes if each}


def _merged(proposed: Iterable[Settings], fixed: Settings) -> list[Settings]:
    found = []
    for layout in proposed:
        settings = fixed | {name: value for name, value in layout.items() if name not in fixed}
        alone = settings["tp"] * settings.get("data_parallel_size", 1) == 1
        if DEALT not in fixed and (alone or "expert_parallel_size" in fixed):
            settings.pop(DEALT, None)
        if settings not in found:
            found.append(settings)
    return found


def for_prefill(trace: Trace, designs: Sequence[Design]) -> list[Settings]:
    """Of these designs' layouts: that which prefills on fewest GPUs, and the quickest.

    Prefill gains little from more GPUs than it needs, so the quickest is among the smallest pools.
    """

    def gpus(design: Design) -> tuple[int, float]:
        busy = busy_replicas(trace, design.deployment, design.cost)
        each = design.deployment.gpus_per_replica
        return each * math.ceil(busy * PREFILL_ROOM[1]), each * busy

    def longest_ms(design: Design) -> float:
        return float(_prefill_ms(design.cost, np.percentile(trace.prompt_tokens, 99), 1))

    needs = {design: gpus(design) for design in designs}
    leanest = min(designs, key=needs.__getitem__)
    small = (design for design in designs if needs[design][0] <= 2 * needs[leanest][0])
    return [
        {f"prefill_{name}": getattr(design.deployment, name) for name in LAYOUT}
        for design in dict.fromkeys((leanest, min(small, key=longest_ms)))
    ]


def prefill_pool_sizes(trace: Trace, pool: Pool, cost: Cost) -> list[int]:
    least = min(busy_replicas(trace, pool, cost), MAX_REPLICAS / max(PREFILL_ROOM))
    return sorted({math.ceil(least * room) for room in PREFILL_ROOM} | {math.ceil(least) + 1})


def busy_replicas(trace: Trace, pool: Pool, cost: Cost) -> float:
    """How many the trace's prompts would keep busy, with one on each rank and stage at a time."""
    split = pool.split
    busy_ms = _prefill_ms(cost, trace.prompt_tokens.astype(float), split.dp).sum()
    return float(busy_ms / split.dp / split.pp / 1000 / max(trace.span_s, 1))


def _prefill_ms(cost: Cost, prompts: Any, busy_ranks: int) -> Any:
    own = cost.step.gpu_ms(plain_work(prompts, 1, 0, prompts**2 / 2))
    return own + cost.step.shared(prompts * busy_ranks)
