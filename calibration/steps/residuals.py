"""Plots of held-out error."""

from collections.abc import Sequence
from typing import Any

import altair as alt

from calibration.steps.profile import Calibration
from planner.report.theme import GUIDE

MOST_POINTS = 1000  # of each phase
SHOWN_ERROR = 0.5
PHASES = ["decode", "mixed", "prefill"]
AXES = {"step_ms": "Measured step (ms)", "tokens": "Batched tokens", "kv_tokens": "KV tokens read"}


def residual_chart(calibrations: Sequence[Calibration]) -> alt.VConcatChart:
    """A row for each fit. A trend along an axis shows a cost that the fit has missed."""
    chart: alt.VConcatChart = alt.vconcat(*map(_row, calibrations))
    return chart


def fit_chart(calibration: Calibration) -> Any:
    """Held-out predictions against measured steps. A perfect fit lies on the line."""
    times = calibration.fit.residuals[["step_ms", "predicted_ms"]].to_numpy()
    ends = [float(times[times > 0].min()) / 1.2, float(times.max()) * 1.2]
    scale, axis = alt.Scale(type="log", domain=ends, nice=False), alt.Axis(format=",", tickCount=4)
    x = alt.X("step_ms:Q", title=AXES["step_ms"], scale=scale, axis=axis)
    y = alt.Y("predicted_ms:Q", title="Fitted step (ms)", scale=scale, axis=axis)
    line = alt.Chart({"values": [{"step_ms": end, "predicted_ms": end} for end in ends]})
    return line.mark_line(color=GUIDE, strokeWidth=1).encode(x, y) + _dots(calibration).encode(x, y)


def _dots(calibration: Calibration) -> Any:
    residuals = calibration.fit.residuals
    points = residuals.sample(frac=1, random_state=0).groupby("phase").head(MOST_POINTS)
    points = points.assign(error=points.error.clip(-SHOWN_ERROR, SHOWN_ERROR)).sort_values("phase")
    dots = alt.Chart(points, width=250, height=220).mark_point(filled=True, size=20, opacity=0.55)
    return dots.encode(
        color=alt.Color("phase", scale=alt.Scale(domain=PHASES), title=None),
        shape=alt.Shape("phase", scale=alt.Scale(domain=PHASES), title=None),
    )


def residual_panels(calibration: Calibration) -> list[Any]:
    y = alt.Y("error", title="Predicted over measured", axis=alt.Axis(format="+.0%"))
    dots = _dots(calibration).encode(y=y)
    zero = alt.Chart().mark_rule(color="grey").encode(y=alt.datum(0))
    panels = []
    for column, title in AXES.items():
        scale = alt.Scale(type="linear" if column == "kv_tokens" else "log", nice=False, padding=8)
        axis = alt.Axis(format="~s" if column == "kv_tokens" else ",", tickCount=4)
        panels.append(dots.encode(x=alt.X(column, title=title, scale=scale, axis=axis)) + zero)
    return panels


def _row(calibration: Calibration) -> alt.HConcatChart:
    outside = int((calibration.fit.residuals.error.abs() > SHOWN_ERROR).sum())
    errors = calibration.profile.held_out_error.items()
    subtitle = "Mean held-out error: " + ", ".join(f"{phase} {e:.1%}" for phase, e in errors) + "."
    if outside:
        subtitle += f" Steps beyond ±{SHOWN_ERROR:.0%}, drawn at the edge: {outside}."
    heading = alt.Title(calibration.profile.name, subtitle=subtitle, anchor="start")
    row: alt.HConcatChart = alt.hconcat(*residual_panels(calibration), title=heading)
    return row
