"""Predicted against measured, as a chart."""

from collections.abc import Sequence
from typing import Any

import altair as alt

from calibration.serving.runs import LABELS
from calibration.serving.validation import ValidationRow
from planner.report.theme import GUIDE

PANELS = ("tpot_mean_ms", "ttft_mean_ms", "throughput_rps")


def validation_chart(runs: Sequence[ValidationRow]) -> Any:
    """One panel for each metric, from the `runs` of a validation report."""
    scored = [run for run in runs if run["group"] != "unscored"] or runs
    measured = {metric for run in scored for metric in run["measured"]}
    shown = [metric for metric in PANELS if metric in measured] or sorted(measured)
    return alt.hconcat(*(_panel(scored, metric) for metric in shown))


def _panel(runs: Sequence[ValidationRow], metric: str) -> Any:
    points: list[dict[str, Any]] = [
        {
            "run": run["run_id"],
            "server": run["server"] or "measured",
            "load": run["group"],
            "measured": run["measured"][metric],
            "predicted": run["predicted"][metric],
        }
        for run in runs
        if metric in run["measured"] and run["predicted"].get(metric)
    ]
    values = [point[side] for point in points for side in ("measured", "predicted")] or [1]
    ends = [min(values) / 1.2, max(values) * 1.2]
    unit = "requests/s" if metric.endswith("rps") else "ms"
    scale, axis = (
        alt.Scale(type="log", domain=ends, nice=False),
        alt.Axis(format=",~g", tickCount=4),
    )
    x = alt.X("measured:Q", title=f"Measured, {unit}", scale=scale, axis=axis)
    y = alt.Y("predicted:Q", title=f"Predicted, {unit}", scale=scale, axis=axis)
    line = alt.Chart({"values": [{"measured": end, "predicted": end} for end in ends]})
    legend = alt.Legend(title=None, orient="bottom", direction="vertical", labelLimit=400)
    dots = (
        alt.Chart({"values": points})
        .mark_point(size=28, filled=True, opacity=0.75)
        .encode(
            x,
            y,
            alt.Color("server:N", legend=legend),
            alt.Shape("load:N", legend=legend, sort="descending"),
            tooltip=["run:N", "measured:Q", "predicted:Q"],
        )
    )
    guide = line.mark_line(color=GUIDE, strokeWidth=1).encode(x, y)
    return (guide + dots).properties(title=LABELS[metric], width=240, height=240)
