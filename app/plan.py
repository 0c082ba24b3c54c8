"""A plan on the screen, drawn from the same outline as its report."""

from collections.abc import Callable, Sequence
from functools import partial

import streamlit as st

from app import links, offered, profiles, session, ui
from app.links import Read
from app.state import Flags
from planner.manifests.contents import NOT_RUN, contents
from planner.manifests.render import manifests_of
from planner.metrics.results import SloRow
from planner.report import document, outline
from planner.report.outline import Block
from planner.report.wording import count
from planner.sizing.results.fleets import Candidate
from planner.sizing.results.plan import CapacityPlan

FIRST = ("alternatives", "autoscaling", "caching")  # sections that are shown unasked
DOWNLOADS = {
    ".html": ("Download report", "text/html"),
    ".md": ("Markdown", "text/markdown"),
    ".json": ("JSON", "application/json"),
}


def state_of(plan: CapacityPlan) -> Read:
    """The question that a saved plan answered, whichever release or front end asked it."""
    state, problems = links.of_command(plan["reproduce"]["command"], plan["reproduce"]["files"])
    return profiles.as_planned(state, plan), problems


def show(plan: CapacityPlan, asked: Callable[[], Read]) -> None:
    """The decision and the runners-up, then the rest of the report on request."""
    ui.title(f"Recommended: {outline.title(plan)}", outline.byline(plan))
    _downloads(plan)
    sections = {section.id: section for section in outline.outline(plan)}
    for block in sections.pop("decision").blocks:
        _draw(block)
    sections.pop("warnings", None)
    ui.warnings(plan["warnings"])
    for section in filter(None, (sections.pop(name, None) for name in FIRST)):
        ui.heading(section.heading)
        for block in section.blocks:
            _draw(block, 320)
        scaled = plan.get("autoscaling") if section.id == "autoscaling" else None
        if scaled and st.button("Replay this rule in What-if", "rule"):
            rule = links.of_command(scaled["replay_command"], {})[0]
            try_out(asked(), rule.fleet, scaled["predicted"]["slo"], rule.slo_window)
    frontier = sections.pop("frontier")
    ui.heading(frontier.heading)
    for block in frontier.blocks:
        if block.kind == "table":
            _candidates(plan["candidates"], block, asked)
        else:
            _draw(block, 340)
    ui.heading("The rest of the report")
    for section in sections.values():
        with ui.folded(section.heading, f"section {section.id}") as opened:
            for block in section.blocks if opened else ():
                _draw(block)


def _downloads(plan: CapacityPlan) -> None:
    name = offered.file_name(plan["name"])
    with st.container(horizontal=True):
        for suffix, (label, mime) in DOWNLOADS.items():
            st.download_button(
                label,
                partial(document.FORMATS[suffix], plan),
                name + suffix,
                mime,
                on_click="ignore",
                type="primary" if suffix == ".html" else "secondary",
            )
        if contents(plan):
            st.download_button(
                "Manifests",
                lambda: manifests_of(plan).zipped(),
                f"{name}-manifests.zip",
                "application/zip",
                help=NOT_RUN,
                on_click="ignore",
            )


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


def _candidates(candidates: Sequence[Candidate], table: Block, asked: Callable[[], Read]) -> None:
    for index, (fleet, cells) in enumerate(zip(candidates, table.body, strict=True)):
        _, layout, limits, cost, outcome = cells
        with st.container(horizontal=True, wrap=False, vertical_alignment="center"):
            chosen = fleet["role"] == "recommended"
            pressed = st.button(
                "What-if", f"candidate {index}", type="primary" if chosen else "secondary"
            )
            priced = f" · {cost} a month" if fleet["cost_per_month"] else ""
            note = f"{outcome} · sequences / tokens {limits}"
            ui.text(f"{count(fleet['gpus'], 'GPU')}{priced} · {layout}", note)
        if pressed:
            try_out(asked(), fleet["settings"], fleet["slo"])


def try_out(asked: Read, fleet: Flags, found: list[SloRow], slo_window: str | None = None) -> None:
    """Open a search's fleet in What-if, under that search's whole question."""
    visitor, (state, problems) = session.current(), asked
    flags, others = links.checked(fleet)
    tried = state.trying(flags, slo_window or state.as_searched().slo_window)
    visitor.open(tried, list(dict.fromkeys(problems + others)))
    visitor.expected = tried, found
    st.switch_page("views/what_if.py")
