"""Plots of held-out error."""

from collections.abc import Sequence

import altair as alt

from calibration.steps.profile import Calibration

MOST_POINTS = 1000  # of each phase
SHOWN_ERROR = 0.5
PHASES = ["decode", "mixed", "prefill"]
AXES = {"step_ms": "Measured step (ms)", "tokens": "Batched tokens", "kv_tokens": "KV tokens read"}


def residual_chart(calibrations: Sequence[Calibration]) -> alt.VConcatChart:
    """A row for each fit. A trend along an axis shows a cost that the fit has missed."""
    chart: alt.VConcatChart = alt.vconcat(*map(_row, calibrations))
    return chart


def _row(calibration: Calibration) -> alt.HConcatChart:
    residuals = calibration.fit.residuals
    outside = int((residuals.error.abs() > SHOWN_ERROR).sum())
    points = residuals.sample(frac=1, random_state=0).groupby("phase").head(MOST_POINTS)
    points = points.assign(error=points.error.clip(-SHOWN_ERROR, SHOWN_ERROR)).sort_values("phase")
    dots = alt.Chart(points, width=250, height=220).mark_point(filled=True, size=20, opacity=0.55)
    dots = dots.encode(
        y=alt.Y("error", title="Predicted over measured", axis=alt.Axis(format="+.0%")),
        color=alt.Color("phase", scale=alt.Scale(domain=PHASES), title=None),
        shape=alt.Shape("phase", scale=alt.Scale(domain=PHASES), title=None),
    )
    zero = alt.Chart().mark_rule(color="grey").encode(y=alt.datum(0))
    panels = []
    for column, title in AXES.items():
        scale = alt.Scale(type="linear" if column == "kv_tokens" else "log", nice=False, padding=8)
        axis = alt.Axis(format="~s" if column == "kv_tokens" else ",", tickCount=4)
        panels.append(dots.encode(x=alt.X(column, title=title, scale=scale, axis=axis)) + zero)
    errors = calibration.profile.held_out_error.items()
    subtitle = "Mean held-out error: " + ", ".join(f"{phase} {e:.1%}" for phase, e in errors) + "."
    if outside:
        subtitle += f" Steps beyond ±{SHOWN_ERROR:.0%}, drawn at the edge: {outside}."
    heading = alt.Title(calibration.profile.name, subtitle=subtitle, anchor="start")
    row: alt.HConcatChart = alt.hconcat(*panels, title=heading)
    return row
