"""Cost per million tokens against speed per user, on the visitor's own traffic."""

import streamlit as st

from app import gate, plan, scenario, session, sidebar, ui
from app.scenario import Sizing
from planner.report import findings, wording
from planner.report import frontier as report
from planner.sizing.frontier import Frontier, efficient, frontier


def page() -> None:
    sidebar.show(searching=True)
    gate.check()
    ui.title("Cost against speed", "What a faster answer costs, for each GPU and layout.")
    sidebar.other_gpus()
    sizing = Sizing.of(session.current().state)
    key = f"frontier {sizing.key}"
    found: Frontier | None = scenario.recalled(key)
    if not found and st.button("Draw the curves", "draw", type="primary"):
        trace = sizing.traffic.load()
        with ui.progress("Replaying") as advance:
            found = frontier(trace, sizing.question, sizing.costs, sizing.origin, advance)
        scenario.remember(key, found)
        st.rerun()
    if found:
        _show(found)
    else:
        ui.text("", report.METHOD)


def _show(found: Frontier) -> None:
    ui.text(report.headline(found))
    if found["guesses"]:
        ui.caution(wording.rests_on(found["guesses"]))
    by_gpu = report.several_gpus(found)
    if by_gpu:
        by_gpu = st.radio("A curve for each", ("GPU", "layout"), horizontal=True) == "GPU"
    ui.chart(report.chart(found, by_gpu), 460)
    prices = dict.fromkeys(
        f"{point['fleet']['gpu_label']} at {findings.price(point['fleet'])}"
        for point in found["points"]
    )
    ui.text("", f"{report.METHOD} Prices: {'. '.join(prices)}.")
    ui.warnings([*found["warnings"], *(f"Left out: {why}" for why in found["left_out"])])
    best = report.meeting(found) or efficient(found["points"])
    ui.heading("The fleets that no other beats in both")
    ui.table(report.HEADER, report.rows(best, found))
    points = best + [point for point in found["points"] if point not in best]
    with st.container(horizontal=True, vertical_alignment="bottom"):
        index = st.selectbox(
            "Any fleet of the chart", range(len(points)), 0, lambda i: report.name(points[i], found)
        )
        fleet = points[index]["fleet"]
        if st.button("Open in What-if", "open"):
            asked = session.current().state, list[str]()
            plan.try_out(asked, fleet["settings"], fleet["predicted"]["slo"])
    ui.command(fleet["replay_command"])


page()
