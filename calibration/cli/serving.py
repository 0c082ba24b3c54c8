"""`servecast validate` and `servecast calibrate refine`: predictions against measured runs."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from planner.cli import console
from planner.cli.deployment_options import CostOptions, DeploymentOptions
from planner.cli.groups import with_groups
from planner.cli.trace_options import TraceOptions
from planner.errors import InputError
from planner.spec import resolve_names

if TYPE_CHECKING:
    from calibration.serving.predict import Pricing
    from calibration.serving.runs import Run

LOG_PARTS = 8  # a log of requests is judged in this many stretches


@with_groups
def validate(
    source: TraceOptions,
    settings: DeploymentOptions,
    costs: CostOptions,
    plot: Annotated[
        Path | None, Option(help="Draw predicted against measured: .svg, .png or .html.")
    ] = None,
    as_json: console.JsonFlag = False,
) -> None:
    """Replay a table of benchmark runs, or a log with latencies, and report the error."""
    from calibration.serving.validation import compare, report

    pricing = costs.load().of
    runs, notes = _load(source, settings, pricing)
    with console.progress("Replaying") as advance:
        result = report(compare(runs, pricing, advance), pricing, notes)
    if plot:
        from calibration.serving.plot import validation_chart
        from planner.report.theme import save_chart

        save_chart(validation_chart(result["runs"]), plot)
    console.warn(result["warnings"])
    if as_json:
        console.print_json(result)
    else:
        _show_validation(result)


@with_groups
def refine(
    source: TraceOptions,
    settings: DeploymentOptions,
    costs: CostOptions,
    name: Annotated[str | None, Option(help="Name of the new profile.")] = None,
    out: Annotated[Path | None, Option(help="Also write the profile to this file.")] = None,
    as_json: console.JsonFlag = False,
) -> None:
    """Adjust a profile to your own benchmark runs or log, and save it for the next plan."""
    from calibration.serving.refine import refine as refine_profiles
    from calibration.serving.refine import targets
    from planner.files import replacing
    from planner.store.store import open_store

    pricing = costs.load().of
    runs, notes = _load(source, settings, pricing)
    if (name or out) and len(targets(runs)) > 1:
        raise InputError("The runs cover several deployments. Leave out --name and --out.")
    origin = ", ".join(path.name for path in source.paths)
    with console.progress("Fitting") as advance:
        results = refine_profiles(runs, pricing, origin, advance)
    results = [replace(r, profile=replace(r.profile, name=name or r.profile.name)) for r in results]
    with open_store(costs.db) as store:
        for result in results:
            store.save_profile(result.profile)
    if out:
        with replacing(out) as draft:
            draft.write_text(results[0].profile.to_json())
    summaries = [result.to_json() for result in results]
    notes += [warning for result in results for warning in result.warnings()]
    console.warn(notes)
    if as_json:
        console.print_json({"profiles": summaries, "warnings": notes})
    else:
        for summary in summaries:
            _show_refinement(summary)


def _load(
    source: TraceOptions, settings: DeploymentOptions, pricing: "Pricing"
) -> tuple[list["Run"], list[str]]:
    from calibration.serving.runs import runs_of_trace
    from calibration.serving.table import read_runs
    from calibration.serving.validation import infer_scheduling

    flags = resolve_names(vars(settings))
    # Standard input can be read only once, so it is taken for a log.
    tables = [None if str(path) == "-" else read_runs(path, flags) for path in source.paths]
    if not any(tables):
        trace = source.load()
        return runs_of_trace(trace, flags, LOG_PARTS), list(trace.warnings)
    if not all(tables) or source != TraceOptions(source.paths):
        raise InputError("A table of runs takes no request logs, nor the flags that shape them.")
    return infer_scheduling([run for table in tables for run in table or ()], pricing)


def _show_validation(result: dict[str, Any]) -> None:
    from calibration.serving.runs import LABELS

    for group, metrics in result["errors"].items():
        rows = [
            (
                LABELS[m],
                f"{e['runs']}",
                f"{e['error']:.1%}",
                f"{e['median']:.1%}",
                f"{e['bias']:+.1%}",
            )
            for m, e in metrics.items()
        ]
        console.print_table((group.capitalize(), "runs", "mean error", "median", "bias"), rows)
        console.out.print()
    if len(result["servers"]) > 1:
        shown = ("tpot_mean_ms", "ttft_mean_ms")
        rows_by_server = [
            (server, *(f"{e[m]['error']:.1%}" if m in e else "–" for m in shown))
            for server, e in result["servers"].items()
        ]
        console.print_table(
            ("Unsaturated, by server", *map(LABELS.__getitem__, shown)), rows_by_server
        )
        console.out.print()
    if result["worst"]:
        worst = [(w["run_id"], LABELS[w["metric"]], f"{w['error']:+.1%}") for w in result["worst"]]
        console.print_table(("Worst runs", "", "error"), worst, text=2)
        console.out.print(
            f"\n{result['inside_band']:.0%} of scored runs are inside the error band."
        )
    used = ", ".join(f"{name} ({source})" for name, source in result["profiles"].items())
    console.out.print(f"Step costs: {used}. A positive bias means that predictions are too high.")


def _show_refinement(summary: dict[str, Any]) -> None:
    from calibration.serving.runs import LABELS

    console.out.print(f"Saved profile {summary['name']}, ±{summary['band']:.0%}", style="bold")
    rows = [
        (LABELS[metric], f"{before['error']:.1%}", f"{summary['after'][metric]['error']:.1%}")
        for metric, before in summary["before"].items()
    ]
    console.print_table(("Held-out error", "before", "after"), rows)
    console.out.print(", ".join(f"{k} ×{v:.2f}" for k, v in summary["multipliers"].items()) + "\n")
