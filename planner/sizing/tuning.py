"""Which limits a fleet gets. Each stays at its default unless a change clearly pays."""

import math
from collections.abc import Sequence
from dataclasses import replace

from planner.sizing.design import Design
from planner.sizing.limits import BUDGET
from planner.sizing.promises import broken_promise, each_and_all, with_spares
from planner.sizing.question import Question
from planner.sizing.results.fleets import ChangedLimit
from planner.sizing.search import EPSILON, LOAD_PRECISION, Preference, Search
from planner.sizing.trial import Trial

MORE_TRAFFIC = 1.1  # that a change must carry, if it saves no GPUs
SAMPLES = 3  # of the same traffic, on each of which it must do so too
SPREAD = 2.0  # how far the load at which a fleet breaks may be from the trace's on another sample


def plainest(search: Search, best: Trial) -> Trial:
    """Of the fleets that cost the same: the preferred, with the fewest limits changed."""
    tiers: dict[tuple[Preference, tuple[int, bool]], list[Trial]] = {}
    for trial in search.within(search.designs, best.conditions, search.expense(best) + EPSILON):
        if search.expense(trial) == search.expense(best):
            tiers.setdefault((search.preference(trial), _changes(trial.design)), []).append(trial)
    own = search.preference(best), _changes(best.design)
    for tier in sorted(tier for tier in tiers if tier <= own):
        if passed := search.highest_passing(tiers[tier]):
            by_family = {trial.design.family: trial for trial in reversed(passed)}
            return _most_headroom(search, [t for t in passed if t in by_family.values()])
    return best


def _changes(design: Design) -> tuple[int, bool]:
    """A tight sequence limit falls off a cliff as traffic grows, so the budget is changed first."""
    return len(design.moved), BUDGET not in dict(design.moved)


def _most_headroom(search: Search, fleets: Sequence[Trial]) -> Trial:
    best, *others = fleets
    while others and (load := search.breaking_load(best)[1]):
        stressed = search.ranked(trial.loaded(load) for trial in others)
        best, *others = [replace(trial, conditions=best.conditions) for trial in stressed] or [best]
    return best


def with_more_headroom(search: Search, robust: Trial, fleet: Trial, spare: int) -> Design:
    """The design of `fleet`, which is `robust` with its spares, after each change that pays."""
    while breaks := search.breaking_load(fleet)[1]:
        load, own = round(MORE_TRAFFIC * breaks, 2), dict(fleet.design.moved)
        near = (
            replace(fleet, design=design).loaded(load)
            for design in search.designs
            if design.family == fleet.design.family
            and len(own.items() - set(design.moved)) <= 1
            and len(set(design.moved) - own.items()) <= 1
        )
        passed = sorted(search.highest_passing(near), key=lambda trial: _changes(trial.design))
        other = replace(fleet, design=passed[0].design) if passed else fleet
        if (
            other == fleet
            or broken_promise(search, other, spare, each_and_all(robust.conditions))
            or search.breaking_load(other)[0] < breaks
            or not all(_gains_on(search, fleet, other, breaks, seed) for seed in range(SAMPLES))
        ):
            break
        fleet = other
    return fleet.design


def _gains_on(search: Search, fleet: Trial, other: Trial, breaks: float, seed: int) -> bool:
    """Whether on that sample `other` carries clearly more than a load that `fleet` misses."""
    sample = replace(fleet.conditions, sample=seed)
    fleet, other = (replace(each, conditions=sample) for each in (fleet, other))
    low, high = breaks / SPREAD, breaks * SPREAD
    while high / low > LOAD_PRECISION:
        load = math.sqrt(low * high)
        if search.outcome(fleet.loaded(load)).met:
            low = load
        elif search.outcome(other.loaded(MORE_TRAFFIC * load)).met:
            return True
        else:
            high = load
    return False


def changed_limits(
    search: Search, robust: Trial, fleet: Trial, question: Question
) -> list[ChangedLimit]:
    """What the recommended fleet would be with each changed limit put back, and that one alone."""
    family = {d.moved: d for d in search.designs if d.family == fleet.design.family}
    found: list[ChangedLimit] = []
    promised = each_and_all(robust.conditions)
    for name, value in fleet.design.moved:
        plain = family.get(tuple(each for each in fleet.design.moved if each[0] != name))
        sized = search.fewest(replace(robust, design=plain)) if plain else None
        sized = sized and with_spares(search, sized, question.spare, promised)
        as_cheap = sized and sized.gpus <= fleet.gpus
        found.append(
            {
                "setting": name,
                "value": value,
                "instead_of": getattr(plain.deployment, name) if plain else None,
                "listed": name in question.choices(),
                "gpus_without": sized.gpus if sized else None,
                "holds_to_load_without": search.load_limits(replace(fleet, design=plain))[0]
                if plain and as_cheap
                else None,
            }
        )
    return found
