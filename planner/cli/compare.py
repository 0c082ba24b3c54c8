"""`servecast compare`: named configurations side by side."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from planner.cli import console
from planner.cli.db import DbOption
from planner.errors import InputError


def compare(
    scenario: Annotated[Path, Argument(metavar="SCENARIO.yaml", help="See examples/.")],
    trace: Annotated[Path | None, Option(help="Replay this log instead of the file's.")] = None,
    db: DbOption = None,
    as_json: console.JsonFlag = False,
) -> None:
    """Replay the configurations of a scenario file side by side."""
    from planner.cli import display
    from planner.metrics.summary import summarize
    from planner.replay import explains_quickly, replay
    from planner.scenario.read import read_scenario

    loaded, summaries = read_scenario(scenario, trace, db), {}
    each = loaded.configurations.values()
    display.announce(next(iter(each)).trace)
    for name, case in loaded.configurations.items():
        explain = explains_quickly(case.trace, case.deployment)
        with console.progress(name) as advance:
            result = replay(
                case.trace, case.deployment, case.cost, explain=explain, progress=advance
            )
        summaries[name] = summarize(result, case.objectives)
    display.warn_of_each(summaries)
    if as_json:
        console.print_json({"description": loaded.description, "configurations": summaries})
    else:
        display.show_comparison(loaded.description, summaries)
    if not any(summary["requests"]["completed"] for summary in summaries.values()):
        raise InputError("No request could be served. The warnings above say which limit to raise.")
