"""List, reopen, check, compare and delete saved plans."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from planner.cli import console
from planner.cli.check import check
from planner.cli.db import DbOption
from planner.errors import InputError

if TYPE_CHECKING:
    from planner.sizing.results.plan import CapacityPlan

app = typer.Typer(help=__doc__, no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="As `servecast plans list` shows it.")]
ReportOption = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="Write a report: .html, .md or .json. Repeat it for more."),
]
ManifestsOption = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Write Kubernetes YAML, a Compose file and alerts there."),
]


def show_plan(
    plan: "CapacityPlan", reports: list[Path] | None, as_json: bool, manifests: Path | None = None
) -> None:
    from planner.cli.plan_display import print_plan

    console.warn_of_first(plan["warnings"])
    try:
        (console.print_json if as_json else print_plan)(plan)  # first, in case a report fails
    finally:  # a closed pipe, as with `| head`, must not cost the report
        try:
            _write_reports(plan, reports or [])
        finally:
            if manifests:
                _write_manifests(plan, manifests)


def _write_manifests(plan: "CapacityPlan", folder: Path) -> None:
    from planner.manifests.folder import write_folder
    from planner.manifests.render import manifests_of

    manifests = manifests_of(plan)
    stale = write_folder(manifests.files, folder)
    removed = f" Removed an earlier plan's {', '.join(stale)}." if stale else ""
    console.err.print(f"Wrote {', '.join(manifests.files)} in {folder}.{removed}", style="dim")
    console.warn(manifests.notes)


def _write_reports(plan: "CapacityPlan", paths: list[Path]) -> None:
    """One that fails does not cost the others."""
    from planner.report.document import write_report

    failures = []
    for path in paths:
        try:
            write_report(plan, path)
        except InputError as error:
            failures.append(str(error))
        else:
            console.err.print(f"Wrote {path}.", style="dim")
    if failures:
        raise InputError(" ".join(failures))


@app.command("list")
def list_(db: DbOption = None, as_json: console.JsonFlag = False) -> None:
    """List saved plans, newest first."""
    from planner.report.comparison import made
    from planner.report.findings import gpus_range, size
    from planner.report.saved import list_plans

    plans = list_plans(db)
    if as_json:
        keys = (
            "name",
            "created",
            "minimum",
            "recommended",
            "gpus_range",
            "gpus_range_traffic",
            "gpus_range_overall",
        )
        console.print_json({"plans": [{k: v for k, v in p.items() if k in keys} for p in plans]})
    elif plans:
        rows = [(p["name"], made(p), size(p["recommended"]), gpus_range(p)) for p in plans]
        console.print_table(("Name", "Made", "Recommended", "Range"), rows, text=4)
    else:
        console.out.print("No plans are saved. `servecast plan` saves each one that it makes.")


@app.command()
def show(
    name: Name,
    report: ReportOption = None,
    manifests: ManifestsOption = None,
    db: DbOption = None,
    as_json: console.JsonFlag = False,
) -> None:
    """Show a saved plan, or write its report or manifests. Nothing is replayed."""
    from planner.report.saved import load_plan

    show_plan(load_plan(name, db), report, as_json, manifests)


app.command()(check)


@app.command()
def compare(
    names: Annotated[list[str], typer.Argument(metavar="NAME NAME...")],
    db: DbOption = None,
    as_json: console.JsonFlag = False,
) -> None:
    """Show saved plans side by side."""
    from planner.report.comparison import side_by_side
    from planner.report.saved import load_plan

    if len(names) < 2:
        raise InputError("Name two plans or more. `servecast plans list` shows them.")
    plans = [load_plan(name, db) for name in names]
    if as_json:
        console.print_json({"plans": plans})
    else:
        console.print_table(("", *names), side_by_side(plans), text=len(names) + 1)


@app.command()
def delete(name: Name, db: DbOption = None) -> None:
    """Delete a saved plan."""
    from planner.store.store import open_store

    with open_store(db) as store:
        store.delete_plan(name)
    console.out.print(f"Deleted plan {name}.")
