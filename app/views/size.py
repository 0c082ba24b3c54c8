"""The search for the cheapest fleet that meets the SLO."""

import streamlit as st

from app import controls, gate, plan, scenario, session, sidebar, ui
from app.scenario import Sizing
from app.settings import LABELS, as_text, parameter
from app.state import State
from planner.errors import InputError
from planner.report import saved
from planner.sizing.caching import HOST_GIB_PER_GPU
from planner.sizing.plan import default_name, make_plan
from planner.sizing.results.plan import CapacityPlan
from planner.sizing.unattainable import Unattainable

ALSO = {
    "router": "Every router",
    "scheduler": "Schedulers",
    "autoscale": "An autoscaling rule",
    "split": "A separate prefill pool",
    "kv-cache-dtype=auto,fp8": "fp8 KV cache",
    "spec-tokens=0": "No speculation",
}
NOT_OF_TODAY = ("model", "closed_loop", "concurrency")


def page() -> None:
    visitor = session.current()
    sidebar.show(searching=True)
    gate.check()
    ui.title(
        "Size a fleet",
        "Finds the cheapest fleet that meets the SLO in the sidebar. What is set there is held, "
        "and what says “searched” is chosen for you.",
    )
    start, state = _ask(), visitor.state
    sizing = Sizing.of(state)
    if start:
        visitor.sized = None
    if found := _search(sizing) if start else scenario.recalled(sizing.key):
        visitor.sized = state, found
    elif visitor.sized:
        ui.notice("warning", "The settings have changed since this search. Run it again.")
    elif not start:
        ui.notice("info", "No search has been run with these settings in the last hour.")
    if visitor.sized:
        asked, found = visitor.sized
        plan.show(found, lambda: (asked, []))
        _save(found)
    ui.command(sizing.origin.command("plan", sizing.question.words()))


def _ask() -> bool:
    """Whether to search now."""
    visitor, state = session.current(), controls.shown(searching=True)
    first, second, third = st.columns((1, 1, 2), vertical_alignment="bottom")
    first.number_input(
        LABELS["headroom"],
        0.0,
        1000.0,
        step=10.0,
        format="%g",
        help="Carry this much more traffic.",
        **controls.bound("headroom", state.headroom, lambda pct: visitor.set("headroom", pct)),
    )
    with second:
        controls.control("spare")
    gpus = [f"gpu={gpu}" for gpu in state.other_gpus]
    third.multiselect(
        LABELS["search"],
        list(dict.fromkeys([*ALSO, *state.search])),
        format_func=lambda word: ALSO.get(word, word),
        help="Each makes the search several times longer. Type others as `--search` takes them.",
        placeholder="Nothing else",
        accept_new_options=True,
        **controls.bound(
            "also", list(state.search), lambda w: visitor.enter("search", [*w, *gpus])
        ),
    )
    sidebar.other_gpus()
    if "autoscale" in state.search or "autoscale" in state.fleet:
        sidebar.prices(state.gpus(), "reserved_price")
    in_use = bool(state.pick(("current", "minimize", "host_memory", "deployable")))
    with st.expander("Today's fleet, host memory, routers, and what to minimize", in_use):
        _today(visitor.state)
        controls.row(
            lambda: controls.control("host_memory", f"{HOST_GIB_PER_GPU} for each GPU", 128.0),
            lambda: controls.control("deployable", "false"),
            lambda: controls.control("minimize", "cost, if GPUs differ"),
        )
    return st.button("Run the search", "search", type="primary")


def _today(state: State) -> None:
    visitor, searched = session.current(), state.as_searched()

    def store(text: str) -> None:
        visitor.enter("current", [text]) if text.strip() else visitor.set("current", None)

    own = (
        f"{parameter(name)}={as_text(value).replace(',', ';' if name == 'autoscale' else ',')}"
        for name, value in state.deployment().items()
        if name not in NOT_OF_TODAY and (value != searched.get(name) or name == "gpu")
    )
    with st.container(horizontal=True, vertical_alignment="bottom"):
        st.text_input(
            LABELS["current"],
            placeholder="such as replicas=6,tp=1",
            help="The plan then says whether it holds, and whether flags alone would make it.",
            **controls.bound("current", state.current or "", store),
        )
        st.button("Take the What-if fleet", "today", on_click=store, args=(",".join(own),))


def _search(sizing: Sizing) -> CapacityPlan | None:
    source, trace = sizing.traffic.source, sizing.traffic.load()
    try:
        with ui.progress("Searching") as advance:
            found = make_plan(
                trace, sizing.question, sizing.costs, origin=sizing.origin, progress=advance
            )
    except Unattainable as error:
        ui.notice("error", str(error))
        ui.warnings(error.details["warnings"])
        return None
    found["reproduce"]["files"][source.path] = source.digest  # an upload has no file to read
    found["name"] = default_name(found)
    scenario.remember(sizing.key, found)
    return found


def _save(found: CapacityPlan) -> None:
    ui.heading(
        "Save it",
        "Everyone who uses this database can then read the report. The trace is not kept.",
    )
    with st.container(horizontal=True, vertical_alignment="bottom"):
        name = st.text_input("Name", found["name"], key=f"name {found['name']}").strip()
        pressed = st.button("Save plan", "save")
    other = next((p for p in saved.list_plans() if p["name"] == name), None) if pressed else None
    if other:
        made = f"{other['created'][:10]}, for {other['recommended']['gpus']:,} GPUs"
        ui.notice(
            "warning", f"A plan named {name} exists ({made}). Replace it, or change the name?"
        )
        st.button("Replace it for everyone", "replace", on_click=_store, args=(found, name))
    elif pressed:
        _store(found, name)
    if said := st.session_state.pop("saved", None):
        ui.notice(*said)


def _store(found: CapacityPlan, name: str) -> None:
    try:
        saved.save_plan(found, name)
        st.session_state.saved = "info", f"Saved as plan {name}."
    except InputError as error:
        st.session_state.saved = "error", str(error)


page()
