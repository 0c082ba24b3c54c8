"""Altair charts of a plan's parts. Their data is binned, so a long trace makes them no larger."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import altair as alt

from planner.deployment.slo import Objective
from planner.metrics.results import LatencyBreakdown
from planner.report.findings import duration, figure_of, size
from planner.report.rivals import family, outcome
from planner.report.theme import COLOURS, GUIDE, LIMIT, MANY_COLOURS, PART_COLOURS
from planner.sizing.results.evidence import SloTimeline, TrafficSummary
from planner.sizing.results.fleets import Candidate
from planner.sizing.results.speculation import Speculation
from planner.sizing.results.stress import LoadPoint, ScalingSchedule

Datum = Mapping[str, Any]  # a row of a chart's data

WIDTH, WIDE, HEIGHT = 330, 720, 170
CEILING = 3  # latencies are drawn up to this many times their limit
USE_TICKS = [0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 0.7, 1, 1.5, 2, 3, 5, 10]
MAX_USE = 20


def chart_of(rows: Iterable[Datum], **properties: Any) -> Any:
    return alt.Chart({"values": tuple(rows)}, **properties)  # a list is copied at every step


def panel(rows: Iterable[Datum], title: str, width: int = WIDTH, height: int = HEIGHT) -> Any:
    return chart_of(rows, title=title, width=width, height=height)


def time_axis(span_s: float) -> tuple[float, Any]:
    """Seconds in the unit that suits a span, and an axis over it."""
    unit, name = (3600, "h") if span_s > 10_800 else (60, "min") if span_s > 180 else (1, "s")
    scale = alt.Scale(domain=[0, span_s / unit or 1], nice=False)
    axis = alt.Axis(title=f"Time from the first arrival ({name})", tickCount=6)
    return unit, alt.X("time:Q", axis=axis, scale=scale)


def level(value: float, label: str, colour: str = LIMIT) -> Any:
    """A dashed line across a chart, with its name."""
    # Channels are objects, since Altair takes milliseconds to convert each string.
    line = chart_of([{"value": value, "label": label}]).encode(alt.Y("value:Q"))
    name = line.mark_text(align="left", baseline="bottom", dx=4, dy=-3, color=colour)
    rule = line.mark_rule(color=colour, strokeDash=[5, 3])
    return rule + name.encode(alt.XValue(0), alt.Text("label:N"))


def arrivals(traffic: TrafficSummary, marked_s: tuple[float, float] | None = None) -> Any:
    rates, (unit, x) = traffic["rate_series"], time_axis(traffic["span_s"])
    step = traffic["span_s"] / unit / max(len(rates), 1)
    rows = [{"time": i * step, "rate": rate} for i, rate in enumerate(rates + rates[-1:])]
    area = (
        panel(rows, "Arrivals")
        .mark_area(color=COLOURS[0], opacity=0.6, interpolate="step-after")
        .encode(x, alt.Y("rate:Q", title="Requests per second"))
    )
    if not marked_s:
        return area
    start, end = (min(seconds, traffic["span_s"]) / unit for seconds in marked_s)
    band = chart_of([{"time": start, "end": end}]).encode(x, alt.X2("end:Q"))
    marked = band.mark_rect(color=COLOURS[1], fillOpacity=0.3, stroke=COLOURS[1])
    return (area + marked).properties(title="Arrivals, with the chosen stretch marked")


def lengths(traffic: TrafficSummary) -> Any:
    rows = [
        {"tokens": edge, "share": count / traffic["requests"], "of": name}
        for name, counts in (
            ("prompt", traffic["prompt_counts"]),
            ("output", traffic["output_counts"]),
        )
        for edge, count in zip(traffic["length_edges"], [*counts, 0], strict=True)
    ]
    decades = alt.Axis(values=[10**power for power in range(9)], format=",d")
    legend = alt.Legend(orient="top-left", title=None)
    return (
        panel(rows, "Lengths")
        .mark_line(interpolate="step-after")
        .encode(
            alt.X(
                "tokens:Q", title="Tokens", axis=decades, scale=alt.Scale(type="log", nice=False)
            ),
            alt.Y("share:Q", title="Share of requests", axis=alt.Axis(format="%")),
            alt.Color("of:N", legend=legend, sort=["prompt", "output"]),
        )
    )


def _against_limit(slo: str, rows: Sequence[Datum], x: Any) -> Any:
    """An objective's `value` beside its limit. A value off the scale is a triangle at its edge."""
    objective = Objective.parse(slo)
    if objective.attainment:
        limit, title = (objective.percentile or 0) / 100, "Requests within the limits"
        low, high, digits = max(0.0, min(limit - 0.02, 1 - CEILING * (1 - limit))), 1.0, "~%"
    else:
        titles = {"session": "Session (ms)", "slowdown": "Session, against an idle fleet"}
        limit = objective.limit_ms
        title = titles.get(objective.metric, f"{objective.metric.upper()} (ms)")
        values = (CEILING * limit if row["value"] is None else row["value"] for row in rows)
        low, high, digits = 0.0, min(CEILING * limit, 1.15 * max(limit, *values, 0)), ",~f"
    drawn = []
    for row in rows:
        value = high if row["value"] is None else min(max(row["value"], low), high)
        drawn.append({**row, "value": value, "off": value != row["value"]})
    scale = alt.Scale(domain=[low, high], nice=False)
    y = alt.Y("value:Q", title=title, scale=scale, axis=alt.Axis(format=digits, tickCount=5))
    base = panel(drawn, slo).encode(x, y)
    edge = "triangle-down" if objective.attainment else "triangle-up"
    line = base.mark_line(color=COLOURS[0], point=alt.OverlayMarkDef(size=14, color=COLOURS[0]))
    off = base.mark_point(shape=edge, filled=True, color=LIMIT, size=70, opacity=1)
    return line + off.transform_filter("datum.off") + level(limit, "SLO")


def latency_against_load(load_curve: Sequence[LoadPoint], index: int) -> Any:
    """The objective at `index`, as traffic grows."""
    checks = [(point["load"], point["slo"][index]) for point in load_curve]
    rows = [{"load": load, "value": figure_of(c)} for load, c in checks]
    x = alt.X("load:Q", title="Traffic, as a multiple of the trace", axis=alt.Axis(tickCount=6))
    now = chart_of([{"load": 1}]).mark_rule(color=GUIDE).encode(x)
    return _against_limit(checks[0][1]["slo"], rows, x) + now


def speculation(found: Speculation) -> Any:
    """Mean TPOT with drafts and without, and a line where they stop paying."""
    rows = [
        {
            "rate": point["requests_per_s"],
            "ms": each["tpot_ms"],
            "batch": each["batch_size"],
            "of": name,
        }
        for point in found["curve"]
        for name, each in (("with drafts", point["drafts"]), ("without", point["plain"]))
    ]
    x = alt.X("rate:Q", title="Requests per second", axis=alt.Axis(tickCount=8))
    lines = (
        panel(rows, "Mean TPOT with drafts and without", WIDE - 40)
        .mark_line(point=alt.OverlayMarkDef(size=18))
        .encode(
            x,
            alt.Y("ms:Q", title="TPOT (ms)", axis=alt.Axis(tickCount=5)),
            alt.Color("of:N", legend=alt.Legend(orient="top-left", title=None)),
            tooltip=[alt.Tooltip(f"{name}:Q", format=",.1f") for name in ("rate", "ms", "batch")],
        )
    )
    if not (stops := found["stops_paying"]):
        return lines
    mark = chart_of([{"rate": stops["requests_per_s"], "label": "stops paying"}]).encode(x)
    name = mark.mark_text(align="left", dx=4, color=LIMIT).encode(
        alt.YValue(8), alt.Text("label:N")
    )
    return lines + mark.mark_rule(color=LIMIT, strokeDash=[5, 3]) + name


def latency_over_time(timeline: SloTimeline, span_s: float) -> Any:
    (unit, x), width = time_axis(span_s), timeline["window_s"]
    rows = [
        {"time": (start + min(start + width, span_s)) / 2 / unit, "value": value}
        for start, value in zip(timeline["start_s"], timeline["value"], strict=True)
    ]
    title = f"{timeline['slo']}, every {duration(width)}"
    return _against_limit(timeline["slo"], rows, x).properties(title=title)


def frontier(candidates: list[Candidate]) -> Any:
    """Cost against the share of the tightest limit that each candidate uses."""
    priced = all(fleet["cost_per_month"] for fleet in candidates)
    rows: list[Datum] = [
        {
            "expense": fleet["cost_per_month"] if priced else fleet["gpus"],
            "value": min(max(MAX_USE if fleet["use"] is None else fleet["use"], 0.01), MAX_USE),
            "family": family(fleet, candidates),
            "verdict": "meets the SLO" if fleet["met"] else "misses it",
            "chosen": fleet["role"] == "recommended",
            "fleet": size(fleet),
            "outcome": outcome(fleet),
        }
        for fleet in candidates
    ]
    axis = alt.Axis(format="$,.0f" if priced else "d", tickMinStep=1, tickCount=8)
    span = [0, 1.05 * max(row["expense"] for row in rows)]
    ticks = alt.Axis(format="~%", values=USE_TICKS, labelOverlap="greedy")
    x_title, y_title = "Cost a month" if priced else "GPUs", "Share of the tightest limit used"
    base = panel(rows, "", WIDE - 130, 230).encode(
        alt.X("expense:Q", title=x_title, axis=axis, scale=alt.Scale(domain=span, nice=False)),
        alt.Y(
            "value:Q",
            title=y_title,
            axis=ticks,
            scale=alt.Scale(type="log", nice=False, padding=14),
        ),
    )
    shapes = alt.Scale(domain=["meets the SLO", "misses it"], range=["circle", "cross"])
    points = base.mark_point(filled=True, size=90, opacity=0.85).encode(
        alt.Color("family:N", title=None, scale=alt.Scale(range=list(MANY_COLOURS))),
        alt.Shape("verdict:N", title=None, scale=shapes, legend=alt.Legend(symbolFillColor=GUIDE)),
        tooltip=["fleet:N", "family:N", "outcome:N"],
    )
    ring = base.mark_point(size=330, color=GUIDE, strokeWidth=2).transform_filter("datum.chosen")
    best: list[Datum] = []
    for row in sorted(rows, key=lambda row: (row["expense"], row["value"])):
        if not best or row["value"] < best[-1]["value"]:
            best.append(row)
    line = chart_of(best).mark_line(color=GUIDE, strokeWidth=1).encode(x="expense:Q", y="value:Q")
    return ring + line + points + level(1, "SLO")


def schedule(scaling: ScalingSchedule, fixed: int) -> Any:
    """Beside the `fixed` number of replicas."""
    periods = scaling["periods"]
    unit, x = time_axis(periods[-1]["end_s"])
    rows = [{"time": p["start_s"] / unit, "value": p["replicas"]} for p in periods]
    rows.append({"time": periods[-1]["end_s"] / unit, "value": periods[-1]["replicas"]})
    top = 1.2 * max(fixed, *(period["replicas"] or 0 for period in periods))
    axis, scale = alt.Axis(tickMinStep=1, format="d"), alt.Scale(domain=[0, top], nice=False)
    needed = (
        panel(rows, f"If each {duration(scaling['period_s'])} were judged alone", WIDE, 130)
        .mark_area(color=COLOURS[0], opacity=0.6, interpolate="step-after")
        .encode(x, alt.Y("value:Q", title="Replicas", axis=axis, scale=scale))
    )
    return needed + level(fixed, "the fleet to buy")


def attribution(
    split: LatencyBreakdown, labels: Mapping[str, str], title: str, columns: int = 3
) -> Any:
    """Where the time of the median and the slowest requests went. A part keeps its colour."""
    groups = {"Median": split["median"], "Slowest 1%": split["slowest"]}
    least = sum(split["slowest"].values()) / 200
    shown = [part for part in labels if max(group[part] for group in groups.values()) > least]
    rows = [
        {"requests": name, "part": labels[part], "order": order, "ms": group[part]}
        for name, group in groups.items()
        for order, part in enumerate(shown)
    ]
    colours = dict(zip(labels, PART_COLOURS, strict=False))
    scale = alt.Scale(domain=[labels[part] for part in shown], range=[colours[p] for p in shown])
    legend = alt.Legend(orient="bottom", columns=columns, columnPadding=30, title=None)
    return (
        panel(rows, title, WIDE - 40, 60)
        .mark_bar()
        .encode(
            alt.X("ms:Q", title="Milliseconds", axis=alt.Axis(tickCount=8)),
            alt.Y("requests:N", title=None),
            alt.Color("part:N", scale=scale, legend=legend),
            alt.Order("order:Q"),
            tooltip=[alt.Tooltip("part:N"), alt.Tooltip("ms:Q", format=",.1f")],
        )
    )
