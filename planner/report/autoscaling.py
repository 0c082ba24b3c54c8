"""A plan's scaling rule in words, and the chart of replicas and load over time."""

from collections.abc import Mapping
from typing import Any

from planner.deployment import Autoscale
from planner.report.findings import Fact, duration, money
from planner.report.wording import count
from planner.sizing.results.autoscaling import Autoscaling
from planner.sizing.results.plan import CapacityPlan

HEADER = ("Floor", "Ceiling", "Target", "Mean replicas", "A month", "Tightest limit used")
_WATCHES = {
    "requests": "{:g} running and waiting requests on each",
    "waiting": "{:g} waiting requests on each",
    "kv": "{:.0%} of each KV cache in use",
}


def rule_to_run(plan: CapacityPlan) -> str | None:
    """None unless the plan has a rule that holds, and that does change the fleet's size."""
    if not ((found := plan.get("autoscaling")) and found["met"]):
        return None
    rule = Autoscale.parse(found["rule"])
    return found["rule"] if rule.min < rule.max else None


def facts(plan: CapacityPlan) -> list[Fact]:
    if not (found := plan.get("autoscaling")):
        return []
    rule, every = Autoscale.parse(found["rule"]), f"every {duration(found['window_s'])}"
    fixed = f"{count(found['fixed_replicas'], 'fixed replica')}"
    aim = f"{sizes(rule)}, aiming at {_WATCHES[rule.metric].format(rule.target)}"
    if not found["met"]:
        text = f"{aim}, does not meet the SLO in {every} with these margins. {fixed} would."
        return [("Autoscaling", text)]
    if rule.min == rule.max:
        text = f"does not pay: no rule that meets the SLO in {every} costs less than {fixed}."
        if found["reserved_replicas"]:
            text += f" Reserved, those cost {money(found['fixed_cost_per_month'])} a month."
        return [("Autoscaling", text)]
    text = (
        f"{aim}. If a replica starts in {duration(rule.startup_s)}, that meets the SLO in {every} "
        f"with the same margins. It takes {found['gpu_hours']:,.1f} GPU-hours for this trace, "
        f"against {found['fixed_gpu_hours']:,.1f} for the {fixed} that do the same."
    )
    if found["fixed_replicas"] > plan["recommended"]["replicas"]:
        text += " The recommended fleet is smaller, as it is judged on the whole trace."
    return [("Autoscaling", text), *_money(found, plan)]


def sizes(rule: Autoscale) -> str:
    most = count(rule.max, "replica")
    return f"{rule.min:,} to {most}" if rule.min < rule.max else most


def _money(found: Autoscaling, plan: CapacityPlan) -> list[Fact]:
    if (saving := found["saving_per_month"]) is None:
        return []
    kept, fixed = found["reserved_replicas"], money(found["fixed_cost_per_month"])
    change = f"{money(abs(saving))} ({abs(found['saving']):.0%}) {'less' if saving > 0 else 'more'}"
    same = count(found["fixed_replicas"], "fixed replica")
    text = f"{money(found['cost_per_month'])} a month: {change} than the {fixed} of {same}"
    if kept is None:
        price = "an example price" if plan["recommended"]["price_is_example"] else "one price"
        return [("Its cost", f"{text}, at {price}. --reserved-price says what to reserve.")]
    gpus = count(found["reserved_gpus"] or 0, "GPU")
    reserve = f"{count(kept, 'replica')} ({gpus}), and rent the rest on demand"
    if plan["recommended"]["prefill_replicas"]:
        reserve += ". The prefill pool is taken at the lower of its prices"
    return [
        ("Reserve", f"{reserve if kept else 'nothing: renting on demand costs less'}."),
        ("Its cost", f"{text} at the lower price."),
    ]


def rows(found: Autoscaling) -> list[tuple[str, ...]]:
    return [
        (
            f"{rule['min']:,}",
            f"{rule['max']:,}",
            f"{rule['target']:g}",
            f"{rule['mean_replicas']:,.2f}",
            money(rule["cost_per_month"]),
            f"{rule['use']:.0%}",
        )
        for rule in found["rules_tried"]
    ]


def chart(series: Mapping[str, list[Any]], marks: Mapping[str, int]) -> Any:
    """Replicas as areas, and arrivals as a line on an axis of its own. `marks` are fixed sizes."""
    import altair as alt

    from planner.report.charts import WIDE, level, panel, time_axis
    from planner.report.theme import COLOURS, GUIDE, LIMIT

    starts = series["time_s"]
    times = [*starts, 2 * starts[-1] - starts[-2]]
    unit, x = time_axis(times[-1])
    names = {"replicas": "starting or draining", "serving": "serving", "arrivals_per_s": "arrivals"}
    paid, serving, arrivals = (
        [
            {"time": time / unit, "value": value, "of": name}
            for time, value in zip(times, [*series[key], series[key][-1]], strict=True)
        ]
        for key, name in names.items()
    )
    colours = alt.Scale(domain=list(names.values()), range=[COLOURS[4], COLOURS[0], LIMIT])
    legend = alt.Legend(orient="bottom", title=None, columnPadding=30)
    colour = alt.Color("of:N", scale=colours, legend=legend)
    top = 1.15 * max(*series["replicas"], *marks.values())
    axis, scale = alt.Axis(tickMinStep=1, format="d"), alt.Scale(domain=[0, top], nice=False)
    y = alt.Y("value:Q", title="Replicas", axis=axis, scale=scale, stack=None)
    sizes = [
        panel(each, "", WIDE - 40)
        .mark_area(opacity=0.4, interpolate="step-after")
        .encode(x, y, colour)
        for each in (paid, serving)
    ]
    sizes += [
        level(size, name, COLOURS[2] if name == "reserved" else GUIDE)
        for name, size in marks.items()
        if size
    ]
    rate = alt.Scale(domain=[0, 1.15 * max(series["arrivals_per_s"])], nice=False)
    right = alt.Axis(orient="right", grid=False, tickCount=5)
    load = (
        panel(arrivals, "", WIDE - 40)
        .mark_line(strokeWidth=1.5, interpolate="step-after")
        .encode(x, alt.Y("value:Q", title="Requests per second", axis=right, scale=rate), colour)
    )
    both = alt.layer(alt.layer(*sizes), load, title="Replicas and load over time")
    return both.resolve_scale(y="independent")
