"""Saved plans side by side."""

from collections.abc import Sequence

from planner.report import agents, autoscaling
from planner.report.findings import (
    Fact,
    basis,
    duration,
    gpus_range,
    layout,
    limits,
    money,
    predicted,
    price,
    size,
)
from planner.report.wording import count
from planner.sizing.results.plan import CapacityPlan


def made(plan: CapacityPlan) -> str:
    return f"{plan['created'][:16].replace('T', ' ')} UTC"


def overview(plan: CapacityPlan) -> dict[str, Fact]:
    """The figures by which plans are compared, each under a key that no rewording changes."""
    fleet, traffic = plan["recommended"], plan["traffic"]
    requests = f"{count(traffic['requests'], 'request')} in {duration(traffic['span_s'])}"
    holds = f"{plan['holds_to_load']:g}× the traffic" if traffic["span_s"] else "–"
    return {
        "created": ("Made", made(plan)),
        "model": ("Model", fleet["model"] or "–"),
        "traffic": ("Traffic", requests),
        "recommended": ("Recommended", size(fleet)),
        "nodes": ("Nodes", str(fleet.get("nodes") or "–")),
        "layout": ("Layout", f"{layout(fleet)}, {fleet['scheduler']}, {fleet['router']}"),
        "limits": ("Limits", limits(fleet)),
        "minimum": ("Minimum", size(plan["minimum"])),
        "gpus_range": ("Range", gpus_range(plan)),
        "cost_per_month": ("Cost a month", money(fleet["cost_per_month"])),
        "price": ("Price", price(fleet)),
        "cost_per_token": ("Per million tokens", money(fleet["cost_per_million_tokens"])),
        "holds_to_load": ("Holds to", holds),
        "profile": basis(plan),
        **{name: (name, text) for name, text in (*autoscaling.facts(plan), *agents.facts(plan))},
        **{row["slo"]: (row["slo"], predicted(row)) for row in fleet["predicted"]["slo"]},
    }


def side_by_side(plans: Sequence[CapacityPlan]) -> list[tuple[str, ...]]:
    """A row for each figure, and a column for each plan."""
    columns = [dict(overview(plan).values()) for plan in plans]
    labels = dict.fromkeys(label for column in columns for label in column)
    return [(label, *(column.get(label, "–") for column in columns)) for label in labels]
