"""`servecast plan`: the fewest GPUs that meet an SLO."""

from dataclasses import dataclass
from typing import Annotated

from typer import Exit, Option

from planner.cli import console
from planner.cli.deployment_options import CostOptions, DeploymentOptions
from planner.cli.groups import with_groups
from planner.cli.origin import origin_of
from planner.cli.outputs import check_outputs
from planner.cli.plans import ManifestsOption, ReportOption, show_plan
from planner.cli.slo_options import SLO_MISSED, SloOptions
from planner.cli.trace_options import TraceOptions
from planner.engines.current import spelled_out
from planner.errors import InputError
from planner.sizing.question import Question
from planner.sizing.results.plan import CapacityPlan


@dataclass(frozen=True)
class SizingOptions:
    search: Annotated[
        list[str] | None,
        Option(
            metavar="SETTING[=A,B]",
            help="Also search a setting, such as router, scheduler, split, autoscale, "
            "gpu=h100,h200 or spec-tokens=0,3:2.5 (drafts:acceptance length).",
        ),
    ] = None
    price: Annotated[
        list[str] | None,
        Option(metavar="[GPU=]DOLLARS", help="What you pay per GPU-hour. Defaults are examples."),
    ] = None
    reserved_price: Annotated[
        list[str] | None,
        Option(
            metavar="[GPU=]DOLLARS",
            help="With autoscaling: a reserved GPU-hour's price. --price is then on demand.",
        ),
    ] = None
    minimize: Annotated[
        str | None, Option(metavar="gpus|cost", help="Default: cost if priced GPU types differ.")
    ] = None
    headroom: Annotated[
        str | None, Option(metavar="SHARE", help="Also carry this much more traffic, such as 20%.")
    ] = None
    spare: Annotated[int, Option(metavar="N", help="Add replicas that may be out of service.")] = 0
    current: Annotated[
        str | None,
        Option(
            metavar="SETTING=VALUE,...",
            help="Judge today's fleet: replicas=6,tp=1. Last may come a vLLM log or command line.",
        ),
    ] = None
    host_memory: Annotated[
        float | None,
        Option(
            metavar="GIB",
            help="Each node's memory that offloading may use; 0 for none. Default: 128 a GPU.",
        ),
    ] = None
    deployable: Annotated[
        bool,
        Option(
            "--deployable",
            help="Search only routers that manifests run as replayed. --manifests implies it.",
        ),
    ] = False


@with_groups
def plan(
    source: TraceOptions,
    slo: SloOptions,
    sizing: SizingOptions,
    settings: DeploymentOptions,
    costs: CostOptions,
    report: ReportOption = None,
    manifests: ManifestsOption = None,
    name: Annotated[str | None, Option(help="Save the plan under this name.")] = None,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Search on this Dask scheduler's workers.")
    ] = None,
    as_json: console.JsonFlag = False,
) -> None:
    """Find the fewest GPUs that meet an SLO. Exits with 3 if no fleet can.

    Searches replicas, TP, --max-num-seqs and --max-num-batched-tokens, and for a model with experts
    also expert parallelism and DP attention. Where prompts share prefixes, also the router and
    --kv-offloading-size. Any that you give is fixed.
    """
    asked = {key: value for key, value in (vars(slo) | vars(sizing)).items() if value is not None}
    asked["deployable"] |= bool(manifests)
    notes: tuple[str, ...] = ()
    if sizing.current:
        asked["current"], notes = spelled_out(sizing.current, settings.model)
    question = Question(vars(settings) | {"seed": source.seed or None}, **asked)

    from planner.cli import display
    from planner.manifests.contents import check_engine
    from planner.manifests.folder import check_folder
    from planner.report.document import check_path
    from planner.report.saved import check_name
    from planner.sizing.plan import default_name, make_plan
    from planner.sizing.unattainable import Unattainable

    check_outputs(report or (), (*source.paths, costs.profile, settings.model, settings.gpu))
    for path in report or ():
        check_path(path)
    if manifests:
        check_engine(settings.scheduler)
        check_folder(manifests)
    if name is not None:
        check_name(name)
    prices, trace = costs.load(), source.load().warn(*settings.warnings, *notes)
    display.announce(trace)
    try:
        with console.progress("Searching") as advance:
            origin = origin_of(source, costs)
            result = make_plan(
                trace, question, prices, origin=origin, cluster=cluster, progress=advance
            )
    except Unattainable as error:
        console.warn_of_first(error.details["warnings"])
        console.err.print(str(error), style="red")
        if report:
            console.warn(["No report was written. An earlier one is left as it was."])
        if manifests:
            console.warn(["No manifests were written. Earlier ones are left as they were."])
        if as_json:
            console.print_json(error.details)
        raise Exit(SLO_MISSED) from None
    result["name"] = name or default_name(result)
    _save(result, costs.db)
    show_plan(result, report, as_json, manifests)


def _save(result: CapacityPlan, url: str | None) -> None:
    from planner.report.saved import save_plan

    try:
        save_plan(result, result["name"], url)
    except InputError as error:  # the answer is worth showing all the same
        console.warn([f"The plan was not saved. {error}"])
    else:
        console.err.print(f"Saved as plan {result['name']}.", style="dim")
