"""`servecast validate` and `servecast calibrate refine`: predictions against measured runs."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from calibration.cli.display import print_summary, shown_db
from calibration.cli.endpoint import GuestOptions, serve_trace
from planner.cli import console
from planner.cli.deployment_options import CostOptions, MeasuredOptions
from planner.cli.groups import with_groups
from planner.cli.trace_options import TraceOptions
from planner.engines import resolve_names
from planner.errors import InputError

if TYPE_CHECKING:
    from calibration.serving.predict import Pricing
    from calibration.serving.refine import Refinement
    from calibration.serving.runs import BenchmarkRun
    from calibration.serving.validation import Validation, ValidationRow
    from planner.trace.trace import Trace

LOG_PARTS = 8  # a log of requests is judged in this many stretches


@with_groups
def validate(
    source: TraceOptions,
    settings: MeasuredOptions,
    costs: CostOptions,
    guest: GuestOptions,
    endpoint: Annotated[
        str | None,
        Option(metavar="URL", help="Send the trace to this server, and measure it there."),
    ] = None,
    requests_out: Annotated[
        Path | None, Option(help="Write what --endpoint measured, as a log that `refine` takes.")
    ] = None,
    plot: Annotated[
        Path | None, Option(help="Draw predicted against measured: .svg, .png or .html.")
    ] = None,
    as_json: console.JsonFlag = False,
) -> None:
    """Set predictions beside benchmark results, a log with latencies, or a live server."""
    console.warn(settings.warnings)
    from calibration.serving.runs import runs_of_trace
    from calibration.serving.validation import compare_or_pass, report

    pricing, served = cache(costs.load().of), None
    if endpoint is not None:
        flags = resolve_names(vars(settings))
        served, flags = serve_trace(endpoint, guest, source.load(), flags, pricing)
        runs, notes = runs_of_trace(served.trace, flags, on_time=True), list(served.trace.warnings)
    elif requests_out or guest != GuestOptions():
        raise InputError("--requests-out, and the flags that limit a load, need --endpoint.")
    else:
        runs, notes = _load(source, settings, pricing, parts=1)
    with console.progress("Replaying") as advance:
        compared, passed_over = compare_or_pass(runs, pricing, advance)
    result = report(compared, pricing, notes, passed_over)
    if plot:
        from calibration.serving.plot import validation_chart
        from planner.report.theme import save_chart

        save_chart(validation_chart(result["runs"]), plot)
    console.warn(result["warnings"])
    if as_json:
        console.print_json(result)
    else:
        _show_validation(result)
    if served and requests_out:
        from planner.trace.write import write_trace

        write_trace(served.trace, requests_out)
    if served and served.failure:
        raise served.failure


@with_groups
def refine(
    source: TraceOptions,
    settings: MeasuredOptions,
    costs: CostOptions,
    name: Annotated[str | None, Option(help="Name of the new profile.")] = None,
    out: Annotated[Path | None, Option(help="Also write the profile to this file.")] = None,
    as_json: console.JsonFlag = False,
) -> None:
    """Adjust a profile to your own benchmark runs or log, and save it for the next plan."""
    console.warn(settings.warnings)
    from calibration.serving.refine import refine as refine_profiles
    from calibration.serving.refine import targets
    from calibration.steps.summary import summarize
    from planner.engines import deploy
    from planner.files import replacing
    from planner.store.store import open_store

    pricing = costs.load().of
    runs, notes = _load(source, settings, pricing, parts=LOG_PARTS if len(source.paths) == 1 else 1)
    for run in runs:
        if run.unmodelled:
            raise InputError(f"{run.name}: {run.unmodelled}")
    if (name or out) and len(targets(runs)) > 1:
        raise InputError("The runs cover several deployments. Leave out --name and --out.")
    origin = ", ".join(path.name for path in source.paths)
    with console.progress("Fitting") as advance:
        results = refine_profiles(runs, pricing, origin, advance)
    results = [replace(r, profile=replace(r.profile, name=name or r.profile.name)) for r in results]
    with open_store(costs.db) as store:
        if name:  # which the user chose, and so must get
            store.save_profile(results[0].profile)
        else:
            results = [replace(r, profile=store.save_fit(r.profile)) for r in results]
    if out:
        with replacing(out) as draft:
            draft.write_text(results[0].profile.to_json())
    models = [deploy(members[0].settings).model for members in targets(runs).values()]
    summaries = [result.to_json() for result in results]
    changed = [
        summarize(r.profile, m, shown_db(costs.db)) for r, m in zip(results, models, strict=True)
    ]
    notes += [warning for result in results for warning in result.warnings()]
    console.warn(notes)
    if as_json:
        profiles = [{**s, "summary": c} for s, c in zip(summaries, changed, strict=True)]
        console.print_json({"profiles": profiles, "warnings": notes})
    else:
        for summary, change in zip(summaries, changed, strict=True):
            _show_refinement(summary)
            print_summary(change)


def _load(
    source: TraceOptions, settings: MeasuredOptions, pricing: "Pricing", parts: int
) -> tuple[list["BenchmarkRun"], list[str]]:
    """`parts` is how many runs to make of a benchmark that lists its requests."""
    from calibration.serving.results import read_results
    from calibration.serving.runs import Sent, runs_of_trace
    from calibration.serving.table import read_runs
    from calibration.serving.unrecorded import infer_settings
    from planner.trace.formats import LOAD_GENERATOR

    def read(log: Any, name: str = "") -> "Trace":
        return replace(source, paths=[log], run=None).load(name)

    flags = resolve_names(vars(settings))
    runs: list[BenchmarkRun] = []
    notes, logs = [], []
    for path in source.paths:
        # A pipe can be read only once, so it is taken for a log.
        if path.is_file() and (table := read_runs(path, flags)):
            runs += table
        elif path.is_file() and (found := read_results(path, flags, read, source.run, parts)):
            runs += found[0]
            notes += found[1]
        else:
            logs.append(path)
    shaped = source != TraceOptions(source.paths, run=source.run)
    if runs and (logs or (shaped and not all(isinstance(run.load, Sent) for run in runs))):
        raise InputError(
            "Tables of runs and benchmark summaries take no request logs, nor the flags that "
            "shape them."
        )
    if logs:
        # Each benchmark had the server to itself, whereas the files of a log are one stream.
        trace = source.load()
        apart = trace.format == "aiperf" and len(logs) > 1
        for one in map(read, logs) if apart else [trace]:
            runs += runs_of_trace(one, flags, parts if one.format == "aiperf" else LOG_PARTS)
            notes += one.warnings
    if loops := sorted(
        {r.load.clients for r in runs if isinstance(r.load, Sent) and r.load.clients}
    ):
        notes.append(
            "Requests were sent as others ended, so they were replayed as a closed loop, with "
            f"concurrency {', '.join(map(str, loops))}."
        )
    runs, inferred = infer_settings(runs, pricing)
    return runs, [note for note in dict.fromkeys(notes + inferred) if note != LOAD_GENERATOR]


def _show_run(run: "ValidationRow") -> None:
    from calibration.serving.runs import LABELS

    rows = []
    for metric, measured in run["measured"].items():
        unit = "{:,.2f}/s" if metric.endswith("rps") else "{:,.1f} ms"
        predicted = run["predicted"].get(metric, 0.0)
        error = f"{predicted / measured - 1:+.1%}"
        rows.append((LABELS[metric], unit.format(measured), unit.format(predicted), error))
    console.print_table((run["run_id"], "measured", "predicted", "error"), rows)


def _show_validation(result: "Validation") -> None:
    if len(result["runs"]) == 1:
        _show_run(result["runs"][0])
    else:
        _show_errors(result)
    used = ", ".join(f"{name} ({source})" for name, source in result["profiles"].items())
    console.out.print(f"Step costs: {used}. A plus sign means that predictions are too high.")


def _show_errors(result: "Validation") -> None:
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


def _show_refinement(summary: "Refinement") -> None:
    from calibration.serving.runs import LABELS

    console.out.print(f"Saved profile {summary['name']}, ±{summary['band']:.0%}", style="bold")
    rows = [
        (LABELS[metric], f"{before['error']:.1%}", f"{summary['after'][metric]['error']:.1%}")
        for metric, before in summary["before"].items()
    ]
    console.print_table(("Held-out error", "before", "after"), rows)
    console.out.print(", ".join(f"{k} ×{v:.2f}" for k, v in summary["multipliers"].items()) + "\n")
