"""Which sequence limits need no replay, once a fleet has missed clearly under a higher one.

A ladder is the trials that differ only in that limit, the highest first. A lower limit that the
batch never reached changes next to nothing. One that it did reach holds requests in the queue,
which cannot bring first tokens sooner unless it spares them a preemption.
"""

from collections.abc import Hashable, Iterable

from planner.engines import capacity, engine_of
from planner.sizing.design import Design
from planner.sizing.trial import Outcome, Trial

# A lower limit leaves a little more memory for KV. Beyond these ratios, that could matter.
SAME_POOL, SAME_FULL_POOL = 1.1, 1.005


def ladders(trials: Iterable[Trial]) -> list[list[Trial]]:
    found: dict[Hashable, list[Trial]] = {}
    for trial in trials:
        found.setdefault((trial.design.ladder, trial.replicas, trial.conditions), []).append(trial)
    return [sorted(each, key=lambda trial: -trial.design.limits[0]) for each in found.values()]


def rules_out(missed: Design, outcome: Outcome, lower: Design) -> bool:
    miss = outcome.clear_miss
    if not miss or engine_of(missed.deployment).whole_batches:  # these wait for a batch to fill
        return False
    if lower.limits[0] < miss.peak_running and not miss.queued:
        return False
    same = SAME_FULL_POOL if miss.filled_memory else SAME_POOL
    return all(
        (capacity(other).blocks or 0) <= same * (capacity(own).blocks or 0)
        for own, other in zip(missed.pools, lower.pools, strict=True)
    )
