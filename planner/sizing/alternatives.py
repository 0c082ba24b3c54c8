"""For each GPU, engine, layout or other value that was searched: the fleet to buy with it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from planner.deployment import flag
from planner.engines import launch_command
from planner.sizing.caching import Setups
from planner.sizing.design import Design
from planner.sizing.fleets import FleetDescriber, judged_fleet
from planner.sizing.limits import LIMITS
from planner.sizing.promises import each_and_all, with_spares
from planner.sizing.question import SPLIT, Question
from planner.sizing.results.fleets import POOLS, Alternative, AlternativeFleet
from planner.sizing.search import Search
from planner.sizing.space import Space
from planner.sizing.trial import Conditions, Trial
from planner.sizing.unattainable import why_none


def alternatives(
    search: Search,
    setups: Setups,
    space: Space,
    describer: FleetDescriber,
    margins: Conditions,
    recommended: Trial,
) -> tuple[list[Alternative], list[Trial]]:
    """And a fleet for each that can run, even if it misses. `search` pays for the spares."""
    untried = {notice.subject: notice.text for notice in space.untried}
    rows: list[Alternative] = []
    fleets: list[Trial] = []
    for name, value in _asked(describer.question):
        designs = [design for design in search.designs if _value(design, name) == value]
        chosen = _value(recommended.design, name) == value
        own = replace(search, designs=designs, thorough=False)
        fleet = recommended if chosen else _to_buy(own, setups, margins) if designs else None
        reason = None
        if fleet:
            fleets.append(fleet)
        elif designs:
            reason = why_none(setups.fullest(own), margins)
            fleets.append(Trial(designs[0], search.replicas or 1))
        else:
            reason = untried.get(f"{flag(name)} {value}", "It does not run with these settings.")
        rows.append(
            {
                "setting": name,
                "value": value,
                "chosen": chosen,
                "recommended": _described(search, fleet, margins, describer) if fleet else None,
                "reason": reason,
            }
        )
    return rows, fleets


def _asked(question: Question) -> Iterator[tuple[str, Any]]:
    for name, values in question.choices().items():
        if name == SPLIT and not values:
            yield from ((POOLS, 1), (POOLS, 2))
        elif name not in LIMITS and len(values) > 1:
            yield from ((name, value) for value in values)


def _value(design: Design, name: str) -> Any:
    return len(design.pools) if name == POOLS else design.settings.get(name)


def _to_buy(search: Search, setups: Setups, margins: Conditions) -> Trial | None:
    if not (found := setups.cheapest(search, margins)):
        return None
    fleet = setups.to_run(search, setups.plainest(search, found))
    return with_spares(search, fleet, search.spare, each_and_all(margins))


def _described(
    search: Search, fleet: Trial, margins: Conditions, describer: FleetDescriber
) -> AlternativeFleet:
    return {
        **judged_fleet(fleet, search.outcome(fleet.to_completion())),
        "slowdown": margins.slowdown(fleet.design) - 1,
        "launch_command": launch_command(fleet.deployment),
        "check_command": describer.check_command(fleet, margins),
    }
