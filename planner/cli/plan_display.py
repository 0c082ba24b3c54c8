"""Plans in the terminal: the decision first."""

import textwrap

from planner.cli.console import out, print_facts, print_table
from planner.deployment.slo import METRICS
from planner.report import findings, wording
from planner.report.findings import Json


def print_plan(plan: Json) -> None:
    fleet = plan["recommended"]
    predicted = fleet["predicted"]
    out.print(f"Recommended: {findings.size(fleet)}, as {findings.layout(fleet)}", style="bold")
    out.print(f"{findings.margins(plan)}\nStart each replica, behind a {fleet['router']} router:")
    out.print(f"\n{textwrap.indent(fleet['launch_command'], '  ')}\n")
    print_facts([*findings.decision(plan), *findings.runners_up(plan)])
    out.print()
    print_slo(predicted["slo"])
    out.print()
    rows = [(m.upper(), *map(wording.ms, predicted[f"{m}_ms"].values())) for m in METRICS]
    print_table(("Latency", *predicted["ttft_ms"]), rows)
    out.print()
    print_facts([*findings.stress_results(plan), findings.basis(plan)])


def print_slo(checks: list[Json]) -> None:
    print_table(findings.SLO_HEADER, findings.slo_rows(checks), text=len(findings.SLO_HEADER))
