"""The look that every chart shares, and saving a chart as a file."""

from pathlib import Path
from typing import Any

from planner.errors import InputError
from planner.files import replacing

# Okabe and Ito's palette: distinct to colour-blind readers, on light and dark pages.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#999999", "#B8A900")
GUIDE = "#888888"
LIMIT = COLOURS[5]  # the line that an SLO draws
# For more categories than those.
MANY_COLOURS = (*COLOURS, "#7B5EA7", "#8C613C", "#66C2A5", "#E7298A")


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
    import vl_convert

    spec = chart_spec(chart)
    match path.suffix.lower():
        case ".png":
            content = vl_convert.vegalite_to_png(spec, scale=2)
        case ".svg":
            content = vl_convert.vegalite_to_svg(spec).encode()
        case ".html":
            content = vl_convert.vegalite_to_html(spec, bundle=True).encode()
        case _:
            raise InputError(f"Cannot draw a chart as {path.name}. Use .svg, .png or .html.")
    with replacing(path) as draft:
        draft.write_bytes(content)
