"""Plans in the terminal: the decision first."""

import textwrap

from planner.cli.console import out, print_facts, print_table
from planner.report import agents, autoscaling, findings, rivals, speculation, wording
from planner.sizing.results import CapacityPlan


def print_plan(plan: CapacityPlan) -> None:
    fleet = plan["recommended"]
    predicted = fleet["predicted"]
    headline = (
        f"{findings.size_in_nodes(fleet)}{agents.for_whom(plan)}, as {findings.layout(fleet)}"
    )
    out.print(f"Recommended: {headline}{findings.short_margin(plan)}", style="bold")
    if guesses := plan.get("guesses"):
        out.print(wording.rests_on(guesses), style="yellow")
    out.print(f"{findings.margins(plan)}\nStart each replica, behind {findings.router(fleet)}:")
    out.print(f"\n{textwrap.indent(fleet['launch_command'], '  ')}\n")
    others = [
        *rivals.why_this_layout(plan),
        *rivals.why_these_limits(plan),
        *rivals.runners_up(plan),
    ]
    print_facts([*findings.decision(plan), *autoscaling.facts(plan), *agents.facts(plan), *others])
    if rule := autoscaling.rule_to_run(plan):
        out.print(f"\n  --autoscale {rule}")
    out.print()
    print_table(findings.SLO_HEADER, findings.slo_rows(predicted["slo"]), text=4)
    out.print()
    print_table(*wording.latency_table(predicted, "Latency"))
    out.print()
    print_facts([*findings.stress_results(plan), *speculation.facts(plan), findings.basis(plan)])
