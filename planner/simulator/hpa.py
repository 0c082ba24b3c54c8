"""How many replicas Kubernetes' HorizontalPodAutoscaler asks for, with its default `behavior`.

The metric is an average over pods, counted in thousandths. A replica that is starting has none yet.
"""

import numpy as np

from planner.simulator.indices import Indices, no_indices
from planner.simulator.jit import Array, Record, allocating, kernel, struct, wide, zeros
from planner.simulator.request import NEVER

MILLI = 1000
TOLERANCE_PERCENT = 10
# In any such period it adds up to so many replicas, or doubles them if that is more.
SCALE_UP_PERIOD, SCALE_UP_PODS = 15 * 10**9, 4


@kernel
def recommend(total: int, serving: int, current: int, target: int) -> int:
    """The size that would bring the metric to its target, given its sum over those that serve."""
    average = total // serving
    if average <= target:
        total += (current - serving) * target  # so that starting ones do not cause a scale-down
    damped = total // current
    reverses = average > target > damped
    if reverses or 100 * abs(damped - target) <= TOLERANCE_PERCENT * target:
        return current
    return (damped * current + target - 1) // target


@struct
class Hpa:
    rule: Record
    wanted_at: Array  # by size: when that many or more were last recommended
    changed_at: Indices
    sizes: Indices  # after each of those changes

    def decide(self, total: int, serving: int, now: int) -> int:
        current = wide(self.sizes.items[self.sizes.size - 1])
        size = min(max(current, wide(self.rule.floor)), wide(self.rule.ceiling))
        if size == current and serving:
            wanted = recommend(total, serving, current, wide(self.rule.target))
            size = self.limited(wanted, current, now)
        if size != current:
            self.changed_at.append(now)
            self.sizes.append(size)
        return size

    def limited(self, wanted: int, current: int, now: int) -> int:
        wanted = min(max(wanted, wide(self.rule.floor)), wide(self.rule.ceiling))
        self.note(wanted, now)
        if wanted > current:
            before = self.size_at(now - SCALE_UP_PERIOD)
            return min(wanted, max(current, 2 * before, before + SCALE_UP_PODS))
        while current > wanted and self.wanted_at[current] <= now - self.rule.cooldown:
            current -= 1
        return current

    def note(self, wanted: int, now: int) -> None:
        for size in range(wanted + 1):
            self.wanted_at[size] = now

    def size_at(self, time: int) -> int:
        change = self.sizes.size - 1
        while change and self.changed_at.items[change] > time:
            change -= 1
        return wide(self.sizes.items[change])


@allocating
def new_hpa(rule: Record, replicas: int) -> Hpa:
    hpa = Hpa(rule, zeros(rule.ceiling + 1, np.int64), no_indices(), no_indices())
    for size in range(rule.ceiling + 1):  # the first size counts as a recommendation
        hpa.wanted_at[size] = rule.origin if size <= replicas else -NEVER
    hpa.changed_at.append(wide(rule.origin))
    hpa.sizes.append(replicas)
    return hpa
