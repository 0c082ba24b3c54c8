"""`servecast replay`: one deployment on one trace."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from planner.cli import console
from planner.cli.deployment_options import CostOptions, DeploymentOptions
from planner.cli.groups import with_groups
from planner.cli.slo_options import SLO_MISSED, SloOptions
from planner.cli.trace_options import TraceOptions
from planner.errors import InputError
from planner.spec import Deployment


@with_groups
def replay(
    source: TraceOptions,
    settings: DeploymentOptions,
    costs: CostOptions,
    slo: SloOptions,
    requests_out: Annotated[Path | None, Option(help="Write each request's times as CSV.")] = None,
    steps_out: Annotated[Path | None, Option(help="Write every step's batch as CSV.")] = None,
    as_json: console.JsonFlag = False,
) -> None:
    """Predict the latency and throughput of one deployment. Exits with 3 if it misses an SLO."""
    objectives = slo.parse()
    deployment = Deployment.of(vars(settings))
    cost = costs.load().of(deployment)
    trace = source.load()

    from planner.cli import display
    from planner.metrics.summary import summarize
    from planner.replay import replay as run_replay
    from planner.report.tables import write_requests, write_steps

    display.announce(trace)
    with console.progress("Replaying") as advance:
        result = run_replay(trace, deployment, cost, keep_steps=bool(steps_out), progress=advance)
    if requests_out:
        write_requests(result, requests_out)
    if steps_out:
        write_steps(result, steps_out)
    summary = summarize(result, objectives)
    console.warn(summary["warnings"])
    if as_json:
        console.print_json(summary)
    else:
        display.show_replay(deployment, summary)
    if not all(check["met"] for check in summary["slo"]):
        raise Exit(SLO_MISSED)
    if not summary["requests"]["completed"]:
        raise InputError("No request could be served. The warnings above say which limit to raise.")
