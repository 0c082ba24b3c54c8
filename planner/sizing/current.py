"""Whether today's deployment holds, and whether flags alone would make it."""

from dataclasses import replace

from planner.cost.select import Costs
from planner.errors import InputError
from planner.replay.scaling import most_replicas
from planner.sizing.caching import Setups
from planner.sizing.design import Design
from planner.sizing.drafts import ACCEPTANCE, DRAFTS
from planner.sizing.fleets import FleetDescriber
from planner.sizing.layouts import LAYOUT
from planner.sizing.limits import LIMITS
from planner.sizing.results.fleets import CurrentFleet
from planner.sizing.search import Search
from planner.sizing.space import build_space
from planner.sizing.trial import Conditions, Trial


def assess_current(
    search: Search, design: Design, describer: FleetDescriber, costs: Costs, setups: Setups
) -> CurrentFleet:
    today = Trial(design, design.deployment.replicas)
    fleet = describer.describe(today)
    at_most = replace(today, replicas=most_replicas(design.deployment))  # if it is autoscaled
    fix = None if fleet["met"] else _fix(search, at_most, describer, costs)
    if not (fleet["met"] or fix):  # then with a router and host memory
        trials = (replace(today, design=each) for each in setups.of_design(design).values())
        fix = next((trial for trial in trials if search.outcome(trial).met), None)
    slow_end = replace(today, conditions=Conditions(band_position=1.0))
    return {
        **fleet,
        "holds_at_slow_end": search.outcome(slow_end).met,
        "fix": describer.describe(fix) if fix else None,
    }


def _fix(search: Search, today: Trial, describer: FleetDescriber, costs: Costs) -> Trial | None:
    """Other limits on the same replicas, or failing that another layout on the same GPUs."""
    question = describer.question
    free = (*(LAYOUT if today.design.has_experts else ["tp"]), *LIMITS)
    searched = {"replicas", *free, *question.choices()} - {"gpu"}
    if DRAFTS in searched:  # today's acceptance length is of today's drafts alone
        searched.add(ACCEPTANCE)
    flags = today.design.flags(today.replicas)
    kept = {name: value for name, value in flags.items() if name not in searched}
    held = {
        name: value for name, value in question.given().items() if name in searched - {"replicas"}
    }
    same_gpus = replace(
        question,
        settings=kept | held,
        search=[text for text in question.search if text.partition("=")[0].strip() != "gpu"],
    )
    try:
        designs = build_space(describer.trace, same_gpus, costs).designs
    except InputError:
        return None
    by_gpus = replace(search, by_cost=False)
    trials = [Trial(design, by_gpus.affords(design, today.gpus)) for design in designs]
    trials = [trial for trial in trials if trial.replicas > 0]
    same_layout = (t for t in trials if t.design.deployment.split == today.deployment.split)
    return search.best_of(same_layout) or search.best_of(trials)
