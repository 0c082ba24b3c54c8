"""A plan on the screen, drawn from the same outline as its report."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import streamlit as st

from app import offered, session, ui
from planner.manifests.contents import NOT_RUN, contents
from planner.manifests.render import manifests_of
from planner.metrics.results import BACKLOG
from planner.report import document, outline
from planner.report.outline import Block
from planner.sizing.results import Candidate, CapacityPlan

FIRST = ("alternatives", "autoscaling", "caching")  # sections that are shown unasked
DOWNLOADS = {
    ".html": ("Download report", "text/html"),
    ".md": ("Markdown", "text/markdown"),
    ".json": ("JSON", "application/json"),
}


def show(plan: CapacityPlan) -> None:
    """The decision and the frontier, then the rest of the report on request."""
    with st.container(horizontal=True, vertical_alignment="center"):
        ui.title(f"Recommended: {outline.title(plan)}", outline.byline(plan))
        for suffix, (label, mime) in DOWNLOADS.items():
            st.download_button(
                label,
                partial(document.FORMATS[suffix], plan),
                offered.file_name(plan["name"]) + suffix,
                mime,
                on_click="ignore",
                type="primary" if suffix == ".html" else "secondary",
            )
        if contents(plan):
            st.download_button(
                "Manifests",
                lambda: manifests_of(plan).zipped(),
                offered.file_name(plan["name"]) + "-manifests.zip",
                "application/zip",
                help=NOT_RUN,
                on_click="ignore",
            )
    sections = {section.id: section for section in outline.outline(plan)}
    for block in sections.pop("decision").blocks:
        _draw(block)
    sections.pop("warnings", None)
    ui.warnings(plan["warnings"])
    for section in filter(None, (sections.pop(name, None) for name in FIRST)):
        ui.heading(section.heading)
        for block in section.blocks:
            _draw(block, 320)
    frontier = sections.pop("frontier")
    ui.heading(frontier.heading)
    for block in frontier.blocks:
        if block.kind == "table":
            _candidates(plan["candidates"], block)
            trace = session.current().settings["trace"]
            ui.text("", f"What-if replays a fleet on the trace that is chosen now, {trace}.")
        else:
            _draw(block, 340)
    ui.heading("The rest of the report")
    for section in sections.values():
        with (
            expander := st.expander(section.heading, key=f"section {section.id}", on_change="rerun")
        ):
            for block in section.blocks if expander.open else ():
                _draw(block)


def _draw(block: Block, height: int = 240) -> None:
    match block.kind:
        case "tiles":
            ui.tiles(ui.Tile(*tile) for tile in block.body)
        case "table":
            ui.table(block.header, block.body)
        case "charts":
            ui.side_by_side([draw() for draw in block.body[0]], height, most=2)
        case _:
            getattr(ui, block.kind)(block.body)


def _candidates(candidates: Sequence[Candidate], table: Block) -> None:
    widths = (0.6, 2.2, 1.3, 1, 4, 1.2)
    for column, name in zip(st.columns(widths), table.header, strict=False):
        with column:
            ui.text("", name)
    with st.container(gap="xsmall"):
        for index, (fleet, cells) in enumerate(zip(candidates, table.body, strict=True)):
            *columns, last = st.columns(widths, vertical_alignment="center")
            for column, cell in zip(columns, cells, strict=True):
                with column:
                    ui.text(cell)
            kind: Any = "primary" if fleet["role"] == "recommended" else "secondary"
            if last.button("What-if", f"candidate {index}", type=kind, width="stretch"):
                _open(fleet)


def _open(fleet: Candidate) -> None:
    visitor = session.current()
    checks = [check for check in fleet["slo"] if check["slo"] != BACKLOG]
    window = checks[0].get("window_s")
    visitor.set("slo_window", f"{window:.15g}s" if window else None)
    visitor.adopt(fleet["settings"] | {"slo": [check["slo"] for check in checks]})
    st.switch_page("views/what_if.py")
