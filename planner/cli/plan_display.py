"""Plans in the terminal: the decision first."""

import textwrap

from planner.cli.console import out, print_facts, print_table
from planner.report import agents, autoscaling, decision, findings, rivals, speculation, wording
from planner.sizing.results.plan import CapacityPlan


def print_plan(plan: CapacityPlan) -> None:
    fleet = plan["recommended"]
    predicted = fleet["predicted"]
    headline = (
        f"{findings.size_in_nodes(fleet)}{agents.for_whom(plan)}, as {findings.layout(fleet)}"
    )
    out.print(f"Recommended: {headline}{findings.short_margin(plan)}", style="bold")
    if guesses := plan.get("guesses"):
        out.print(wording.rests_on(guesses), style="yellow")
    _print_decision(plan)
    out.print(f"\n{findings.margins(plan)}\nStart each replica, behind {findings.router(fleet)}:")
    out.print(f"\n{textwrap.indent(fleet['launch_command'], '  ')}\n")
    others = [
        *rivals.why_this_layout(plan),
        *rivals.why_these_limits(plan),
        *rivals.runners_up(plan),
    ]
    print_facts([findings.minimum(plan), *autoscaling.facts(plan), *agents.facts(plan), *others])
    if rule := autoscaling.rule_to_run(plan):
        out.print(f"\n  --autoscale {rule}")
    out.print()
    print_table(findings.SLO_HEADER, findings.slo_rows(predicted["slo"]), text=4)
    out.print()
    print_table(*wording.latency_table(predicted, "Latency"))
    out.print()
    print_facts([*findings.stress_results(plan), *speculation.facts(plan), findings.basis(plan)])


def _print_decision(plan: CapacityPlan) -> None:
    """The same as the report's first page."""
    rows = decision.adding_up(plan)
    width = max(len(gpus) for gpus, _ in rows)
    names = [f"Why {plan['recommended']['gpus']:,}", *[""] * len(rows)]
    why = [(name, f"{n:>{width}}  {text}") for name, (n, text) in zip(names, rows, strict=False)]
    print_facts(
        [
            ("Cost", decision.cost(plan)),
            *decision.renting(plan),
            *why,
            ("Range", decision.range_of_need(plan)),
            *((f"  {name}", text) for name, text in decision.sources(plan)),
            ("Rests on", ""),
            *((f"  {name}", text) for name, text in decision.basis(plan)),
        ]
    )
