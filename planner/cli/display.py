"""Results as terminal tables."""

from typing import Any

from planner.cli.console import err, out, print_facts, print_table
from planner.engine.run import is_compiled, is_kept
from planner.replay.inputs import engine_build
from planner.report import wording
from planner.slo import METRICS
from planner.spec import Deployment
from planner.trace.trace import Trace


def announce(trace: Trace, *deployments: Deployment) -> None:
    err.print(wording.traffic(trace), style="dim")
    if not all(map(is_compiled, set(map(engine_build, deployments)) or {"lean"})):
        every_time = "Set NUMBA_CACHE_DIR to a folder that can be written, to do it only once."
        again = "This happens once." if is_kept() else every_time
        err.print(f"Compiling the engine, which takes some seconds. {again}", style="dim")


def show_replay(deployment: Deployment, summary: dict[str, Any]) -> None:
    out.print(wording.fleet(deployment), style="bold")
    show_figures(summary)


def show_figures(summary: dict[str, Any]) -> None:
    out.print()
    rows = [(m.upper(), *map(wording.ms, summary[f"{m}_ms"].values())) for m in METRICS]
    print_table(("Latency", *summary["ttft_ms"]), rows)
    if summary["slo"]:
        out.print()
        rows = [
            (check["slo"], wording.ms(check["value_ms"], "unserved"), wording.verdict(check["met"]))
            for check in summary["slo"]
        ]
        print_table(("SLO", "predicted", ""), rows)
    out.print()
    print_facts(wording.facts(summary))
