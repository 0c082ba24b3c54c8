"""The search for the cheapest fleet that meets the SLO."""

from collections.abc import Callable
from typing import Any

import streamlit as st

from app import controls, offered, plan, profiles, scenario, session, ui
from app.settings import ALL, Settings, as_text, pick
from planner.report import saved
from planner.sizing.caching import HOST_GIB_PER_GPU
from planner.sizing.plan import default_name, make_plan
from planner.sizing.question import MEASURES, Question
from planner.sizing.results import CapacityPlan
from planner.sizing.unattainable import Unattainable

ALSO = {
    "router": "Every router",
    "scheduler": "Schedulers",
    "autoscale": "An autoscaling rule",
    "split": "A separate prefill pool",
    "kv-cache-dtype=auto,fp8": "fp8 KV cache",
    "spec-tokens=0": "No speculation",
}
KEPT: dict[str, Any] = {"persist_state": "session"}  # while another page is open


def page() -> None:
    visitor = session.current()
    controls.sidebar(searching=True)
    controls.stop_at_problems()
    ui.title(
        "Size a fleet",
        "Searches replicas, the layout and the two scheduler limits for the cheapest fleet that "
        "meets the SLO in the sidebar, and the router and offload size if prompts share prefixes. "
        "What is set there is held.",
    )
    settings = visitor.settings
    start, question = _ask(settings)
    traffic, origin = scenario.Traffic.of(settings), scenario.origin(settings)
    inputs = repr((traffic, question, origin))
    if start:
        visitor.sized = None
        if found := _search(traffic, question, settings):
            visitor.sized = inputs, found
    if visitor.sized:
        asked, found = visitor.sized
        if asked != inputs:
            ui.notice("warning", "The settings have changed since this search. Run it again.")
        plan.show(found)
        _save(found)
    ui.command(origin.command("plan", question.words()))


def _ask(settings: Settings) -> tuple[bool, Question]:
    """Whether to search now, and for what."""
    first, second, third, fourth = st.columns((1, 1, 2, 1), vertical_alignment="bottom")
    headroom = first.number_input(
        "Headroom (%)", 0, 1000, step=10, key="headroom", help="Carry this much more.", **KEPT
    )
    spare = second.number_input(
        "Spare replicas", 0, 1000, key="spare", help="That may be out of service.", **KEPT
    )
    also = third.multiselect(
        "Also search",
        list(ALSO),
        format_func=ALSO.__getitem__,
        key="also",
        help="Each makes the search several times longer.",
        placeholder="Nothing else",
        **KEPT,
    )
    start = fourth.button("Run the search", "search", type="primary", width="stretch")
    with st.expander("Other GPUs, prices, host memory and today's fleet"):
        asked, fixed = _further(settings)
    free = {k: v for k, v in settings.items() if k not in controls.SEARCHED or k in fixed}
    asked["search"] = [*(word for word in ALSO if word in also), *asked.get("search", ())]
    return start, scenario.question(
        free, headroom=f"{headroom}%" if headroom else 0, spare=spare, **asked
    )


def _further(settings: Settings) -> tuple[dict[str, Any], list[str]]:
    """More of the question, and the settings to hold fixed."""
    asked: dict[str, Any] = {}
    left, right = st.columns(2)
    others = left.multiselect(
        "Other GPUs",
        offered.gpus(),
        key="gpus",
        help="Compared by cost if all have a price.",
        **KEPT,
    )
    if others:
        asked["search"] = [f"gpu={','.join(gpu for gpu in offered.gpus() if gpu in others)}"]
        prices = left.text_input(
            "Prices per GPU-hour",
            key="prices",
            placeholder="h100=2.5,h200=3.4",
            help="In dollars. Some have an example price. If one has none, the fewest GPUs win.",
            **KEPT,
        )
        if prices:
            asked["price"] = [prices]
    asked["minimize"] = left.selectbox(
        "Minimize", MEASURES, None, key="minimize", help="By default, cost if GPUs differ.", **KEPT
    )
    asked["host_memory"] = left.number_input(
        "Host memory a node (GiB)",
        0.0,
        1e5,
        None,
        128.0,
        "%g",
        "host_memory",
        "The most that KV offloading may use, where prompts share prefixes. 0 allows none.",
        placeholder=f"{HOST_GIB_PER_GPU} for each GPU",
        **KEPT,
    )
    reserved = right.text_input(
        "Reserved price per GPU-hour",
        key="reserved",
        help="In dollars. With autoscaling, says what to reserve. `--price` is then on demand.",
        **KEPT,
    )
    asked["reserved_price"] = [reserved] if reserved else []
    today = pick(settings, controls.SEARCHED)
    fixed = right.multiselect(
        "Hold as in What-if",
        list(today),
        format_func=lambda name: ALL[name].label,
        key="fixed",
        help="The search leaves these alone.",
        **KEPT,
    )
    tip = "Says whether it holds, and whether flags alone would make it."
    if right.checkbox("Judge the What-if fleet as today's", key="today", help=tip, **KEPT):
        asked["current"] = ",".join(f"{name}={as_text(value)}" for name, value in today.items())
    return asked, fixed


def _search(
    traffic: scenario.Traffic, question: Question, settings: Settings
) -> CapacityPlan | None:
    trace, costs, place = traffic.load(), profiles.costs(settings), st.empty()
    try:
        found = make_plan(
            trace, question, costs, origin=scenario.origin(settings), progress=_bar(place)
        )
    except Unattainable as error:
        place.empty()
        ui.notice("error", str(error))
        ui.warnings(error.details["warnings"])
        return None
    place.empty()
    if isinstance(traffic.source.content, bytes):  # an upload has no file to take a digest of
        found["reproduce"]["files"][traffic.source.path] = traffic.source.version
    found["name"] = default_name(found)
    return found


def _bar(place: Any) -> Callable[[float], None]:
    """Drawing is also where Streamlit stops a run that the visitor has moved on from."""

    def advance(done: float) -> None:
        place.progress(done, "Searching. Moving any control stops it.")

    advance(0.0)
    return advance


def _save(found: CapacityPlan) -> None:
    ui.heading(
        "Save it",
        "Everyone who uses this database can then read the report. The trace is not kept.",
    )
    with st.container(horizontal=True, vertical_alignment="bottom"):
        name = st.text_input("Name", found["name"], help="It replaces any plan of that name.")
        pressed = st.button("Save plan", "save")
    if pressed:
        saved.save_plan(found, name)
        ui.notice("info", f"Saved as plan {name}.")


page()
