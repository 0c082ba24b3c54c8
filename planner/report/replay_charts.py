"""Altair charts of one replay, each beside a baseline's in grey if there is one."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import altair as alt

from planner.deployment.slo import Objective
from planner.metrics.results import StepTimeline
from planner.report.charts import Datum, chart_of, level, panel, time_axis
from planner.report.theme import COLOURS, GUIDE, LIMIT
from planner.sizing.results.whatif import ExaminedFleet, Explanation

NAMES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Gap between tokens",
    "e2e": "End to end",
}
LEVELS = {
    "queue": ("Queue, over all replicas", "Requests waiting", "~s"),
    "batch_size": ("Batch of a busy replica", "Requests running", "~s"),
    "kv_use": ("KV cache", "Share in use", "~%"),
}
PERCENTILES = {0.5: "p50", 0.1: "p90", 0.01: "p99", 0.001: "p99.9"}


def _lines(now: Sequence[Datum], before: Sequence[Datum], title: str, x: Any, y: Any) -> Any:
    rows = [{**row, "of": "baseline"} for row in before] + [{**row, "of": "now"} for row in now]
    scale = alt.Scale(domain=["now", "baseline"], range=[COLOURS[0], GUIDE])
    colour = alt.Color("of:N", scale=scale, legend=None)
    return panel(rows, title).mark_line(strokeWidth=2, strokeJoin="round").encode(x, y, colour)


def distribution(
    metric: str,
    fleet: ExaminedFleet,
    baseline: ExaminedFleet | None,
    objectives: Sequence[Objective],
) -> Any:
    """Latency by percentile. A diamond marks the point that an objective limits."""
    now, before = (
        [{"slower": p["slower"], "value": p["ms"]} for p in each["distributions"][metric]]
        if each
        else []
        for each in (fleet, baseline)
    )
    axis = alt.Axis(values=list(PERCENTILES), labelExpr=_lookup(PERCENTILES), labelOverlap=False)
    scale = alt.Scale(type="log", domain=[1, min(PERCENTILES)], nice=False)
    x = alt.X("slower:Q", title="Percentile of those served", axis=axis, scale=scale)
    ticks = alt.Axis(format=",~f", tickCount=5)
    limits = [(o, ms) for o in objectives for name, ms in o.limits_ms if name == metric]
    top = max([*(row["value"] for row in now + before), *(1.15 * ms for _, ms in limits)])
    y = alt.Y(
        "value:Q", title=f"{metric.upper()} (ms)", axis=ticks, scale=alt.Scale(domain=[0, top])
    )
    layers = [_lines(now, before, NAMES[metric], x, y)]
    for objective, limit in limits:
        layers.append(level(limit, "SLO"))
        # A mean, or a limit on part of the traffic, is no point of this curve.
        if objective.percentile and not (objective.scope or objective.window_s):
            slower = max(1 - objective.percentile / 100, min(PERCENTILES))
            point = chart_of([{"slower": slower, "value": limit}]).encode(x, y)
            layers.append(point.mark_point(shape="diamond", filled=True, size=90, color=LIMIT))
    return alt.layer(*layers)


def _lookup(labels: dict[float, str]) -> str:
    return "".join(f"datum.value == {key} ? '{text}' : " for key, text in labels.items()) + "''"


def level_over_time(name: str, fleet: Explanation, baseline: Explanation | None) -> Any:
    """One of `LEVELS`."""
    both: Any = [each["series"] if each else {"time_s": [], name: []} for each in (fleet, baseline)]
    unit, x = time_axis(max(time for series in both for time in series["time_s"]))
    now, before = (
        [{"time": time / unit, "value": v} for time, v in zip(s["time_s"], s[name], strict=True)]
        for s in both
    )
    title, meaning, digits = LEVELS[name]
    top = max([1, *(row["value"] or 0 for row in now + before)])
    axis = alt.Axis(format=digits if top >= 1000 or "%" in digits else "~f", tickCount=5)
    y = alt.Y("value:Q", title=meaning, axis=axis, scale=alt.Scale(domain=[0, top], nice=True))
    return _lines(now, before, title, x, y)


def step_timeline(timeline: StepTimeline, window_s: tuple[float, float]) -> Any:
    """A bar for each step, as wide as it lasted. Drag to pan; pinch or Ctrl-scroll to zoom."""
    steps = timeline["steps"]
    rows = [
        {**step, "phase": phase, "low": low, "high": low + tokens}
        for step in steps
        for phase, low, tokens in (
            ("decode", 0, step["decode"]),
            ("prefill", step["decode"], step["prefill"]),
        )
        if tokens
    ]
    # A pipeline's steps overlap, and must show through each other.
    overlap = any(b["start_s"] < a["start_s"] + 0.9 * a["ms"] / 1000 for a, b in pairwise(steps))
    ticks = alt.Axis(values=[0, *(10**power for power in range(1, 7))], format=",d")
    phases = alt.Scale(domain=["decode", "prefill"], range=list(COLOURS[:2]))
    zoom = alt.selection_interval(
        "zoom", bind="scales", encodings=["x"], zoom="wheel![event.ctrlKey]"
    )
    return (
        panel(rows, "", height=200)
        .transform_calculate(end_s="datum.start_s + 0.9 * datum.ms / 1000")  # leaves a seam
        .mark_rect(clip=True, opacity=0.5 if overlap else 1)
        .encode(
            alt.X(
                "start_s:Q",
                title="Time from the first arrival (s)",
                scale=alt.Scale(domain=list(window_s), nice=False),
                axis=alt.Axis(tickCount=8, grid=False),
            ),
            alt.X2("end_s:Q"),
            alt.Y("low:Q", title="Tokens in the step", scale=alt.Scale(type="symlog"), axis=ticks),
            alt.Y2("high:Q"),
            alt.Color("phase:N", scale=phases, legend=alt.Legend(orient="top", title=None)),
            tooltip=[
                alt.Tooltip("ms:Q", title="Step (ms)", format=",.1f"),
                alt.Tooltip("prefill:Q", title="Prefill tokens"),
                alt.Tooltip("decode:Q", title="Decode tokens"),
                alt.Tooltip("preempted:Q", title="Requests preempted"),
            ],
        )
        .add_params(zoom)
    )
