"""`servecast replay`: one deployment on one trace."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from planner.cli import console
from planner.cli.deployment_options import CostOptions, DeploymentOptions
from planner.cli.groups import with_groups
from planner.cli.outputs import check_outputs
from planner.cli.slo_options import SLO_MISSED, SloOptions
from planner.cli.trace_options import TraceOptions
from planner.engines import deploy
from planner.errors import InputError


@with_groups
def replay(
    source: TraceOptions,
    settings: DeploymentOptions,
    costs: CostOptions,
    slo: SloOptions,
    slower_steps: Annotated[
        str, Option(metavar="SHARE", help="Also require the SLO with steps so much slower.")
    ] = "0",
    headroom: Annotated[
        str, Option(metavar="SHARE", help="Also require it with so much more traffic.")
    ] = "0",
    spare: Annotated[
        int, Option(metavar="N", help="Also require it with up to N replicas out of service.")
    ] = 0,
    requests_out: Annotated[Path | None, Option(help="Write each request's times as CSV.")] = None,
    steps_out: Annotated[Path | None, Option(help="Write every step's batch as CSV.")] = None,
    series_out: Annotated[
        Path | None, Option(help="Write queue, batch size, KV use and latency over time as CSV.")
    ] = None,
    chart_out: Annotated[
        Path | None, Option(help="Draw autoscaled replicas and load as .svg, .png or .html.")
    ] = None,
    perfetto_out: Annotated[
        Path | None, Option(help="Write a window of steps for ui.perfetto.dev.")
    ] = None,
    perfetto_window: Annotated[
        str | None, Option(metavar="START:END", help="That window. Default: 0:10s.")
    ] = None,
    explain: Annotated[
        bool | None, Option(help="Attribute latency. Default: up to 100,000 requests.")
    ] = None,
    as_json: console.JsonFlag = False,
) -> None:
    """Predict the latency and throughput of one deployment. Exits with 3 if it misses an SLO."""
    objectives = slo.parse()
    if perfetto_window and not perfetto_out:
        raise InputError("--perfetto-window needs --perfetto-out FILE.json.")
    if series_out and explain is False:
        raise InputError("--series-out needs what --no-explain leaves out. Give only one.")
    if chart_out and not settings.autoscale:
        raise InputError("--chart-out draws what an autoscaler did. Give --autoscale.")
    inputs = (*source.paths, costs.profile, settings.model, settings.gpu)
    check_outputs((requests_out, steps_out, series_out, chart_out, perfetto_out), inputs)
    deployment = deploy(vars(settings) | {"seed": source.seed})
    cost = costs.load().of(deployment)
    trace = source.load().warn(*settings.warnings)

    from planner.cli import display
    from planner.metrics.scaling import size_over_time
    from planner.metrics.summary import summarize
    from planner.replay import explains_quickly
    from planner.replay import replay as run_replay
    from planner.report import autoscaling, perfetto, tables
    from planner.report.theme import save_chart
    from planner.sizing.margins import check_margins

    window = perfetto.parse_window(perfetto_window or "0:10s", trace)
    steps = True if steps_out else window if perfetto_out else False
    if explain is None:
        explain = bool(series_out) or explains_quickly(trace, deployment)
    display.announce(trace)
    with console.progress("Replaying") as advance:
        margins = check_margins(trace, deployment, cost, objectives, slower_steps, headroom, spare)
        result = run_replay(
            trace, deployment, cost, keep_steps=steps, explain=explain, progress=advance
        )
    if requests_out:
        tables.write_requests(result, requests_out)
    if steps_out:
        tables.write_steps(result, steps_out)
    if series_out:
        tables.write_series(result, series_out)
    if chart_out:
        save_chart(autoscaling.chart(size_over_time(result), {}), chart_out)
    if perfetto_out:
        perfetto.write_perfetto(result, window, perfetto_out)
    summary = summarize(result, objectives)
    if margins:
        summary["margins"] = margins
    console.warn_of_first(summary["warnings"])
    if as_json:
        console.print_json(summary)
    else:
        display.show_replay(deployment, summary)
    if not all(check["met"] for check in (*summary["slo"], *margins)):
        raise Exit(SLO_MISSED)
    if not summary["requests"]["completed"]:
        raise InputError("No request could be served. The warnings above say which limit to raise.")
