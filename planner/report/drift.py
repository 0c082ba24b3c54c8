"""A plan's check in words, for the terminal and the dashboard."""

from planner.deployment import Autoscale
from planner.metrics.results import MeasuredSlo
from planner.report import autoscaling, findings
from planner.report.wording import count, ms, verdict
from planner.sizing.drift.results import PlanCheck, TrafficChange

Row = tuple[str, ...]

SLO_HEADER = ("SLO", "Predicted", "Verdict", "Measured", "Verdict")
CHANGE_HEADER = ("Traffic", "Planned", "Now", "Effect on capacity")
COST_HEADER = ("Latency", "Predicted", "Measured", "Ratio")
FIGURES = {
    "rate": ("Mean rate", "{:,.3g}/s"),
    "prompt length": ("Mean prompt", "{:,.0f} tokens"),
    "output length": ("Mean output", "{:,.0f} tokens"),
    "hit rate": ("Cache hit rate", "{:.0%}"),
    "bursts": ("Bursts and the rest", "peak {:.2f}×"),
}


def headline(found: PlanCheck) -> str:
    fleet, name = found["fleet"], f"Plan {found['plan']}" if found["plan"] else "The plan"
    state = "holds" if found["met"] else f"misses its SLO, {' and '.join(found['missed'])}"
    if scaled := found["autoscaling"]:
        sizes = autoscaling.sizes(Autoscale.parse(scaled["rule"]))
        return f"{name} {state}: {sizes} on {fleet['gpu_label']}, under its scaling rule"
    return f"{name} {state}: {findings.size(fleet)}, as {findings.layout(fleet)}"


def slo_rows(found: PlanCheck) -> list[Row]:
    """Predictions are at the measured step costs, where those are outside the band."""
    measured = {row["slo"]: _measured(row) for row in found["measured"]}
    rows = (found["autoscaling"] or found["corrected"] or found["fleet"]["predicted"])["slo"]
    return [
        (
            row["slo"],
            findings.predicted(row),
            verdict(row["met"]),
            *measured.get(row["slo"], ("", "")),
        )
        for row in rows
    ]


def _measured(row: MeasuredSlo) -> Row:
    figure = f"{row['attained']:.1%}" if "attained" in row else "–"
    if "range_ms" in row:
        low, high = row["range_ms"]
        bounds = f"{ms(low)} to {ms(high)}" if high else f"over {ms(low)}"
        figure = ms(low) if ms(low) == ms(high) else bounds
    decided = row["verdict"] in ("met", "missed")
    return figure, verdict(row["verdict"] == "met") if decided else row["verdict"]


def change_rows(found: PlanCheck) -> list[Row]:
    return [_change(change) for change in found["changes"]]


def _change(change: TrafficChange) -> Row:
    label, form = FIGURES[change["factor"]]
    figures = ("–" if x is None else form.format(x) for x in (change["planned"], change["now"]))
    return (
        label,
        *figures,
        f"{round(change['effect'] - 1, 2) + 0:+.0%}" if change["effect"] else "–",
    )


def cost_rows(found: PlanCheck) -> list[Row]:
    return [
        (
            f"{row['metric'].upper()} {row['statistic']}",
            ms(row["predicted_ms"]),
            ms(row["measured_ms"]),
            f"{row['measured_ms'] / row['predicted_ms']:.2f}",
        )
        for row in (found["step_costs"]["latencies"] if found["step_costs"] else [])
    ]


def facts(found: PlanCheck) -> list[tuple[str, str]]:
    headroom = _holds(found["holds_to_load"])
    if corrected := found["corrected"]:
        headroom = (
            f"{_holds(corrected['holds_to_load'])} at the measured step costs, which the SLO's "
            f"predictions use; {headroom} at the plan's"
        )
    steps = "not checked: the input has no measured latencies at this load"
    if costs := found["step_costs"]:
        served = count(costs["replicas"], "replica") if costs["replicas"] else "the rule's replicas"
        steps = (
            f"{costs['factor']:.2f}× the plan's, going by {costs['fitted_to'].upper()} on "
            f"{served}: "
            f"{'within' if costs['within_band'] else 'outside'} the band of ±{costs['band']:.0%}"
        )
    planned = f"When planned, it held {found['planned_holds_to_load']:g}×."
    capacity = [("Headroom", f"{headroom}. {planned}")]
    if scaled := found["autoscaling"]:
        now, then = scaled["replica_count"], scaled["planned_replica_count"]
        fixed = count(found["fleet"]["replicas"], "replica")
        capacity = [
            (
                "Autoscaling",
                f"judged in every {findings.duration(scaled['window_s'])}. It runs "
                f"{now['mean']:,.2f} replicas on average and {now['peak']:,} at most. When "
                f"planned, it ran {then['mean']:,.2f} and {then['peak']:,}.",
            ),
            ("Fixed fleet", f"{fixed}, on which capacity is compared: {headroom}. {planned}"),
        ]
    return [
        *capacity,
        ("Step costs", steps),
        ("Next step", found["next_step"]["sentence"]),
    ]


def _holds(load: float | None) -> str:
    if load is None:
        return "misses at any load"
    return f"holds {'only ' if load < 1 else ''}{load:g}× this traffic"
