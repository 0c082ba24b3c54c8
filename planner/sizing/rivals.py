"""The fleets that came nearest to the chosen ones, and why each lost."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from planner.sizing.design import Design
from planner.sizing.fleets import judged_fleet
from planner.sizing.results.fleets import Candidate, Role, parallelism
from planner.sizing.search import Search
from planner.sizing.trial import Conditions, Trial

MAX_FAMILIES = 8
MAX_EXPENSE_RATIO = 4


def candidates(
    search: Search, minimum: Trial, recommended: Trial, alternatives: Sequence[Trial]
) -> list[Candidate]:
    """The chosen fleets, the engine's defaults, other layouts, and the alternatives' designs."""
    chosen: dict[Trial, Role] = {
        minimum.to_completion(): "minimum",
        recommended.to_completion(): "recommended",
    }
    defaults = next(d for d in search.designs if d.family == minimum.design.family)
    trials = [*reversed(chosen), Trial(defaults, minimum.replicas)]
    for fleet in (minimum, *_other_layouts(search, minimum)):
        steps = (0,) if search.replicas else (-1, 0, 1) if fleet is minimum else (-1, 0)
        trials += [Trial(fleet.design, fleet.replicas + n) for n in steps if fleet.replicas + n]
    for fleet in alternatives:
        if fleet.design.variant not in (minimum.design.variant, recommended.design.variant):
            guess = round(fleet.replicas * minimum.gpus / recommended.gpus)
            passes = search.outcome(fleet).met
            trials.append((passes and search.fewest(Trial(fleet.design, guess))) or fleet)
    outcomes = search.run(trial.to_completion() for trial in trials)

    def role(trial: Trial) -> Role:
        if trial in chosen or not outcomes[trial].met:
            return chosen.get(trial, "misses")
        own, best = search.preference(trial), search.preference(minimum)
        if (search.expense(trial), own.hourly) != (search.expense(minimum), best.hourly):
            tied = search.expense(trial) == search.expense(minimum)
            return "unpriced" if tied and not trial.hourly else "costs more"
        if own.complexity != best.complexity:
            return "less simple"
        return "less headroom" if own.band == best.band else "less sure"

    ranked = sorted(outcomes, key=lambda trial: (search.expense(trial), outcomes[trial].use))
    return [{**judged_fleet(trial, outcomes[trial]), "role": role(trial)} for trial in ranked]


def larger_layouts(search: Search, minimum: Trial) -> list[str]:
    """An expert model's layouts that lose to the minimum with a single replica."""
    rivals = [design for design in search.designs if _rivals_layout(design, minimum)]
    small = {d.deployment.split for d in rivals if _within_reach(search, d, minimum)}
    splits = dict.fromkeys(design.deployment.split for design in rivals)
    return [parallelism(split) for split in splits if split not in small]


def _rivals_layout(design: Design, minimum: Trial) -> bool:
    return design.has_experts and design.variant == minimum.design.variant


def _within_reach(search: Search, design: Design, minimum: Trial) -> bool:
    return search.expense(Trial(design, search.replicas or 1)) <= search.expense(minimum)


def _other_layouts(search: Search, minimum: Trial) -> list[Trial]:
    """Each of the winner's variant, sized with its likely limits and with the winner's.

    An expert model's are sized under every limit, if they are one pool.
    """

    def group(design: Design) -> Hashable:
        return design.deployment.split if design.has_experts else design.family

    likely: dict[Hashable, list[Design]] = {}
    for design in dict.fromkeys([*search.likely_designs(), *search.sharing_limits(minimum)]):
        if design.variant == minimum.design.variant and (
            not design.has_experts or _within_reach(search, design, minimum)
        ):
            likely.setdefault(group(design), []).append(design)
    del likely[group(minimum.design)]
    sized, failed, least = [], [], search.expense(minimum)
    for key, designs in likely.items():
        family = replace(search, designs=designs, at_least=least, lookback=1)
        # A layout that needs many times the expense is no runner-up, and may never pass.
        if found := family.by_doubling(Conditions(), MAX_EXPENSE_RATIO * least):
            if found.design.has_experts and not found.deployment.prefill_replicas:
                own = (d for d in search.designs if _rivals_layout(d, minimum) and group(d) == key)
                family = replace(family, designs=list(own))
            sized.append(family.cheapest(Conditions(), found) or found)
        else:
            failed.append(Trial(designs[0], family.sizes(designs[0], Conditions())[0]))
    ranked = [*sorted(sized, key=search.expense), *failed]
    return ranked if minimum.design.has_experts else ranked[:MAX_FAMILIES]
