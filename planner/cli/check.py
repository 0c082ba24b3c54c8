"""`servecast plans check`: whether a saved plan holds on newer traffic."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from planner.cli import console
from planner.cli.deployment_options import CostOptions
from planner.cli.groups import with_groups
from planner.cli.origin import origin_of
from planner.cli.slo_options import SLO_MISSED
from planner.cli.trace_options import TraceOptions

if TYPE_CHECKING:
    from planner.sizing.drift.results import PlanCheck


@with_groups
def check(
    name: Annotated[str, Argument(help="As `servecast plans list` shows it.")],
    source: TraceOptions,
    costs: CostOptions,
    served_by: Annotated[
        int | None,
        Option(
            metavar="N", help="Replicas that the latencies were measured on, if not the plan's."
        ),
    ] = None,
    as_json: console.JsonFlag = False,
) -> None:
    """Replay a saved plan's fleet on a newer log or metrics. Exits with 3 if it misses the SLO.

    A miss may be predicted, or measured in the input. Step costs are the plan's, unless given.
    """
    from planner.cli import display
    from planner.report.saved import load_plan
    from planner.sizing.drift.check import check_plan, planned_costs

    plan = load_plan(name, costs.db)
    profile, step_cost = planned_costs(plan, costs.profile, costs.step_cost)
    costs = replace(costs, profile=profile, step_cost=step_cost)
    prices, trace = costs.load(), source.load()
    display.announce(trace)
    found = check_plan(plan, trace, prices, served_by=served_by, origin=origin_of(source, costs))
    console.warn_of_first(found["warnings"])
    (console.print_json if as_json else _print)(found)
    if not found["met"]:
        raise Exit(SLO_MISSED)


def _print(found: "PlanCheck") -> None:
    from planner.report import drift, wording

    console.out.print(drift.headline(found), style="bold")
    if found["guesses"]:
        console.out.print(wording.rests_on(found["guesses"]), style="yellow")
    for header, rows, text in (
        (drift.SLO_HEADER, drift.slo_rows(found), 5),
        (drift.CHANGE_HEADER, drift.change_rows(found), 1),
        (drift.COST_HEADER, drift.cost_rows(found), 1),
    ):
        if rows:
            console.out.print()
            console.print_table(header, rows, text)
    console.out.print()
    console.print_facts(drift.facts(found))
