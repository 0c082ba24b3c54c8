"""Whether today's deployment holds, and whether flags alone would make it."""

from dataclasses import replace

from planner.cost.select import Costs
from planner.errors import InputError
from planner.sizing.fleets import FleetDescriber
from planner.sizing.results import CurrentFleet
from planner.sizing.search import Search
from planner.sizing.space import LIMITS, Design, build_space
from planner.sizing.trial import Conditions, Trial


def assess_current(
    search: Search, design: Design, describer: FleetDescriber, costs: Costs
) -> CurrentFleet:
    today = Trial(design, design.deployment.replicas)
    fleet = describer.describe(today)
    fix = None if fleet["met"] else _fix(search, today, describer, costs)
    slow_end = replace(today, conditions=Conditions(band_position=1.0))
    return {
        **fleet,
        "holds_at_slow_end": search.outcome(slow_end).met,
        "fix": describer.describe(fix) if fix else None,
    }


def _fix(search: Search, today: Trial, describer: FleetDescriber, costs: Costs) -> Trial | None:
    """Other limits on the same replicas, or failing that another TP on the same GPUs."""
    question = describer.question
    searched = {"tp", "replicas", *LIMITS, *question.choices()} - {"gpu"}
    kept = {name: value for name, value in today.design.settings.items() if name not in searched}
    held = {name: value for name, value in question.given().items() if name in ("tp", *LIMITS)}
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
    same_layout = (t for t in trials if _layout(t.design) == _layout(today.design))
    return search.best_of(same_layout) or search.best_of(trials)


def _layout(design: Design) -> tuple[int, int]:
    return design.deployment.tp, design.deployment.pipeline_parallel_size
