"""The look that every chart shares, and saving a chart as a file."""

from pathlib import Path
from typing import Any

from planner.errors import InputError
from planner.files import replacing
from planner.report.render import render

# Okabe and Ito's palette: distinct to colour-blind readers, on light and dark pages.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#999999", "#B8A900")
GUIDE = "#888888"
LIMIT = COLOURS[5]  # the line that an SLO draws
# For more categories than those.
MANY_COLOURS = (*COLOURS, "#7B5EA7", "#8C613C", "#66C2A5", "#E7298A")
# One for each part of a latency, in the ledger's order: waits are warm, and work is cool.
PART_COLOURS = (
    *("#E7298A", "#E69F00", "#D55E00", "#8C613C", "#F0E442", "#F4A6A0"),
    *("#0072B2", "#56B4E9", "#66C2A5", "#007A59", "#7B5EA7", "#A31621", "#B8A900", "#999999"),
)


def themed(chart: Any) -> Any:
    return (
        chart.configure(font="Helvetica, Arial, sans-serif")
        .configure_range(category=list(COLOURS))
        .configure_axis(gridColor=GUIDE, gridOpacity=0.2, titleFontWeight="normal")
        .configure_view(stroke=None)
    )


def chart_spec(chart: Any) -> dict[str, Any]:
    import altair

    with altair.data_transformers.disable_max_rows():
        spec: dict[str, Any] = themed(chart).to_dict()
    return spec


def save_chart(chart: Any, path: Path) -> None:
    """Write an Altair chart as SVG, PNG, or HTML that opens offline."""
    if (kind := path.suffix.lower()[1:]) not in ("png", "svg", "html"):
        raise InputError(f"Cannot draw a chart as {path.name}. Use .svg, .png or .html.")
    [content] = render([chart_spec(chart)], kind)
    with replacing(path) as draft:
        draft.write_bytes(content)
