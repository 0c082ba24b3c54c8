"""Finds the cheapest scaling rule for one design.

A higher target costs less and is slower to react, so each floor has about one highest target that
passes. That is found by bisection for a few floors, and then for those around the cheapest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from planner.deployment import Autoscale
from planner.deployment.autoscale import MOST_SCALED
from planner.sizing.billing import Tariff
from planner.sizing.design import Design
from planner.sizing.search import Search
from planner.sizing.trial import Conditions, Outcome, Trial

# Each is about a tenth above the last, which is as finely as the HPA's tolerance tells them apart.
TARGETS = sorted({float(f"{1.1**power:.2g}") for power in range(-48, 97)})
FIRST_FLOORS = 4
FINALISTS = 3  # that are replayed under every margin
STEPS_BACK = 3  # lower targets that a finalist may fall back on
HIGHER_CEILING = 1.25  # room to work off the queue that a late start leaves


def under_rule(design: Design, rule: Autoscale) -> Design:
    settings = {**design.settings, "autoscale": str(rule)}
    return replace(design.changed(autoscale=rule), settings=settings)


@dataclass(frozen=True)
class RuleSearch:
    search: Search
    design: Design
    tariff: Tariff
    promised: Sequence[Conditions]  # the hardest first
    fixed: int  # replicas that pass without scaling
    start: int | None  # the size at first; by default `fixed`, within a rule's limits
    trials: dict[Autoscale, Trial] = field(default_factory=dict)

    def trial(self, rule: Autoscale) -> Trial:
        if rule not in self.trials:
            start = self.start or rule.within(self.fixed)
            self.trials[rule] = Trial(under_rule(self.design, rule), start)
        return self.trials[rule]

    def outcome(self, rule: Autoscale, conditions: Conditions) -> Outcome:
        return self.search.outcome(replace(self.trial(rule), conditions=conditions))

    def holds(self, rule: Autoscale) -> bool:
        return all(self.outcome(rule, conditions).met for conditions in self.promised)

    def hourly(self, rule: Autoscale, conditions: Conditions) -> float:
        return round(self.tariff.hourly(self.outcome(rule, conditions).paid_s), 9)

    def cheapest(self, bounds: Autoscale, given: Sequence[Autoscale]) -> list[Autoscale]:
        """Rules within `bounds` that keep every promise, cheapest first. One is of fixed size."""
        size = max(self.fixed, bounds.min)
        if size > bounds.max:
            return []
        frontier = self._frontier(replace(bounds, max=size), bounds.max)
        finalists = [*given, *filter(None, map(self._backed_off, frontier[:FINALISTS]))]
        # With one size to choose from, the target plays no part.
        steady = replace(frontier[0] if frontier else bounds, min=size, max=size)
        kept = [rule for rule in dict.fromkeys([steady, *finalists]) if self.holds(rule)]
        return sorted(kept, key=lambda rule: self.hourly(rule, Conditions()))

    def _frontier(self, widest: Autoscale, most: int) -> list[Autoscale]:
        """The best rule for each floor that was tried, cheapest first, under all the margins."""
        hardest, floors = self.promised[0], range(widest.min, widest.max)
        found: dict[int, Autoscale | None] = {}

        def ranked() -> list[Autoscale]:
            rules = filter(None, found.values())
            return sorted(rules, key=lambda rule: (self.hourly(rule, hardest), -rule.min))

        def consider(floor: int) -> None:
            if floor in found or floor not in floors:
                return
            known = ranked()
            if known and self.tariff.fixed_hourly(floor) > self.hourly(known[0], hardest):
                return
            near = min(known, key=lambda rule: abs(rule.min - floor)).target if known else None
            found[floor] = self._highest_target(replace(widest, min=floor), near)

        stride = max(1, math.ceil(len(floors) / FIRST_FLOORS))
        for floor in floors[::stride]:
            consider(floor)
        while stride > 1:
            best, stride = ranked()[0].min if ranked() else floors[-1], (stride + 1) // 2
            for floor in (best, best - stride, best + stride):
                consider(floor)
        ceiling = min(math.ceil(widest.max * HIGHER_CEILING), most, MOST_SCALED)
        if (known := ranked()) and ceiling > widest.max:
            found[0] = self._highest_target(replace(known[0], max=ceiling), known[0].target)
        return ranked()

    def _highest_target(self, rule: Autoscale, near: float | None) -> Autoscale | None:
        rules = [replace(rule, target=t) for t in TARGETS if t <= 1 or rule.metric != "kv"]
        passing, failing = -1, len(rules)
        place, stride = (TARGETS.index(near), 1) if near else (len(rules) // 2, len(rules))
        while failing - passing > 1:
            if self.outcome(rules[place], self.promised[0]).met:
                passing, place = place, place + stride
            else:
                failing, place = place, place - stride
            stride *= 2
            if not passing < place < failing:
                place = (passing + failing) // 2
        return rules[passing] if passing >= 0 else None

    def _backed_off(self, rule: Autoscale) -> Autoscale | None:
        """Faster steps leave fewer requests under way, so the same target buys fewer replicas."""
        targets = TARGETS[TARGETS.index(rule.target) :: -1][: STEPS_BACK + 1]
        return next(filter(self.holds, (replace(rule, target=each) for each in targets)), None)
