"""The fleets that came nearest to the chosen ones, and why each lost."""

from collections.abc import Hashable
from dataclasses import replace

from planner.sizing.design import Design
from planner.sizing.fleets import judged_fleet
from planner.sizing.results import Candidate, Role, parallelism
from planner.sizing.search import Search
from planner.sizing.trial import Conditions, Trial

MAX_FAMILIES = 8
MAX_EXPENSE_RATIO = 4


def candidates(search: Search, minimum: Trial, recommended: Trial) -> list[Candidate]:
    """The chosen fleets, the engine's defaults, and the best that other families have to offer."""
    chosen: dict[Trial, Role] = {
        minimum.to_completion(): "minimum",
        recommended.to_completion(): "recommended",
    }
    defaults = next(d for d in search.designs if d.family == minimum.design.family)
    trials = [*reversed(chosen), Trial(defaults, minimum.replicas)]
    for fleet in (minimum, *_runners_up(search, minimum)):
        steps = (0,) if search.replicas else (-1, 0, 1) if fleet is minimum else (-1, 0)
        trials += [Trial(fleet.design, fleet.replicas + n) for n in steps if fleet.replicas + n]
    outcomes = search.run(trial.to_completion() for trial in trials)

    def role(trial: Trial) -> Role:
        if trial in chosen or not outcomes[trial].met:
            return chosen.get(trial, "misses")
        own, best = search.preference(trial), search.preference(minimum)
        if (search.expense(trial), own.hourly) != (search.expense(minimum), best.hourly):
            return "costs more"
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


def _runners_up(search: Search, minimum: Trial) -> list[Trial]:
    """The cheapest other families, each sized with its likely limits and with the winner's.

    An expert model has many. Each layout of the winner's variant is sized, under every limit if it
    is one pool, and each other variant in its best layout.
    """

    def group(design: Design) -> Hashable:
        if _rivals_layout(design, minimum):
            return design.deployment.split
        return design.variant if design.has_experts else design.family

    likely: dict[Hashable, list[Design]] = {}
    for design in [*search.likely_designs(), *search.sharing_limits(minimum)]:
        if not _rivals_layout(design, minimum) or _within_reach(search, design, minimum):
            likely.setdefault(group(design), []).append(design)
    del likely[group(minimum.design)]
    sized, failed = [], []
    for key, designs in likely.items():
        family = replace(search, designs=designs, at_least=search.expense(minimum), lookback=1)
        # A family that needs many times the expense is no runner-up, and may never pass.
        if found := family.best_of(
            family.within(designs, Conditions(), MAX_EXPENSE_RATIO * search.expense(minimum))
        ):
            if _rivals_layout(found.design, minimum) and not found.deployment.prefill_replicas:
                family = replace(family, designs=[d for d in search.designs if group(d) == key])
            sized.append(family.cheapest(Conditions(), found) or found)
        else:
            failed.append(Trial(designs[0], family.sizes(designs[0], Conditions())[0]))
    ranked = [*sorted(sized, key=search.expense), *failed]
    layouts = [trial for trial in ranked if _rivals_layout(trial.design, minimum)]
    return [*layouts, *[trial for trial in ranked if trial not in layouts][:MAX_FAMILIES]]
