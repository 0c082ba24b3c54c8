"""A plan as a file: HTML that needs no network or script, Markdown, or JSON."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from planner.errors import InputError
from planner.files import replacing
from planner.report.escape import printable
from planner.report.render import render
from planner.report.theme import chart_spec
from planner.sizing.results.plan import CapacityPlan

if TYPE_CHECKING:
    from planner.report.outline import Block

TEMPLATE = Path(__file__).with_name("report.html.jinja")


def as_html(plan: CapacityPlan) -> str:
    from jinja2 import Environment, StrictUndefined

    from planner.report.outline import byline, outline, title

    jinja = Environment(autoescape=True, trim_blocks=True, undefined=StrictUndefined)
    template = jinja.from_string(TEMPLATE.read_text(encoding="utf-8"))
    sections = outline(plan)
    blocks = (block for section in sections for block in section.blocks)
    charts = [draw for block in blocks if block.kind == "charts" for draw in block.body[0]]
    specs = [chart_spec(draw()) | {"background": "transparent"} for draw in charts]
    svgs = {draw: svg.decode() for draw, svg in zip(charts, render(specs, "svg"), strict=True)}
    page = template.render(title=title(plan), byline=byline(plan), sections=sections, svgs=svgs)
    return printable(page)


def as_markdown(plan: CapacityPlan) -> str:
    """A chart's place is taken by its table, where it has one."""
    from planner.report.outline import byline, outline, title

    parts = [f"# {_text(title(plan))}", _text(byline(plan))]
    for section in outline(plan):
        if section.heading:
            parts.append(f"## {section.heading}")
        parts += map(_markdown, section.blocks)
    return printable("\n\n".join(filter(None, parts))) + "\n"


def _markdown(block: "Block") -> str:
    body = block.body
    match block.kind:
        case "heading":
            return f"## {_text(body)}"
        case "text":
            return _text(body)
        case "caution":
            return f"**{_text(body)}**"
        case "code":
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
            return f"{fence}sh\n{body}\n{fence}"
        case "items":
            return "\n".join(f"- {_text(item)}" for item in body)
        case "facts" | "tiles":
            return "\n".join(f"- **{name}:** {'; '.join(map(_text, rest))}" for name, *rest in body)
        case "table":
            return _table(block.header, body)
        case "charts":
            return _table(block.header, body[1])


def _text(text: str) -> str:
    """Text that stays text: no markup, link or new block."""
    escaped = re.sub(r"[\\`*_\[\]<>|&~$]|^[#+-]|:(?=//)|(?<=www)\.", r"\\\g<0>", text.strip())
    return " ".join(escaped.split())


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(map(_text, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) if lines[1:] else ""


def as_json(plan: CapacityPlan) -> str:
    return json.dumps(plan, indent=2, allow_nan=False) + "\n"


FORMATS = {".html": as_html, ".htm": as_html, ".md": as_markdown, ".json": as_json}


def check_path(path: Path) -> None:
    """Refuse a report that could not be written, before a search is spent on it."""
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"Cannot write a report as {path.name}. Use .html, .md or .json.")
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"Cannot write {path}. Name a file in a folder that exists.")


def write_report(plan: CapacityPlan, path: Path) -> None:
    check_path(path)
    try:
        text = FORMATS[path.suffix.lower()](plan)
    except InputError as error:
        raise InputError(f"Cannot write {path}. {error}") from error
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")
