"""One fleet on one trace, replayed whenever a control moves."""

from typing import Any

import streamlit as st

from app import controls, session, ui, verdict
from app.scenario import WhatIf
from app.settings import changes, pick
from planner.deployment.slo import METRICS
from planner.errors import InputError
from planner.metrics.results import AutoscalerUse, LabelledAttribution, ReplaySummary
from planner.report import agents, autoscaling, charts, findings, replay_charts, wording
from planner.simulator.run import is_compiled
from planner.sizing.results import ExaminedFleet, Headroom, SlowestRequest

LENGTHS_S = (0.5, 1.0, 2.0, 5.0, 10.0)


def page() -> None:
    visitor = session.current()
    controls.sidebar()
    controls.stop_at_problems()
    what_if = WhatIf.of(visitor.settings)
    top, notes = st.container(), st.container()
    if not is_compiled():
        with (
            notes,
            st.spinner("Compiling the simulator. This happens once, and takes some seconds."),
        ):
            what_if.examine()
    with what_if.headroom() as headroom:
        fleet = what_if.examine()
        with notes:
            before, headroom_before = _baseline()
            ui.warnings(fleet["predicted"]["warnings"])
        with top:
            figures = _heading(what_if, fleet)
        _verdict(figures, fleet, None, before, headroom_before)
        _evidence(what_if, fleet, before)
        _verdict(figures, fleet, headroom(), before, headroom_before)


def _evidence(what_if: WhatIf, fleet: ExaminedFleet, before: ExaminedFleet | None) -> None:
    _latency(what_if, fleet, before)
    ui.heading("Load over time")
    if what_if.deployment.autoscale:
        ui.chart(autoscaling.chart(fleet["series"], {}), 280)
    levels = [n for n in replay_charts.LEVELS if n != "kv_use" or fleet["predicted"]["kv_use"]]
    ui.side_by_side([replay_charts.level_over_time(name, fleet, before) for name in levels], 190)
    if fleet["attribution"] and fleet["slowest"]:
        _tail(fleet["attribution"])
        _steps(what_if, fleet["slowest"], fleet["predicted"].get("autoscaler"))
    _details(fleet["predicted"])
    ui.command(fleet["replay_command"])
    ui.text("", "Start each replica with:")
    ui.code(fleet["launch_command"])


def _heading(what_if: WhatIf, fleet: ExaminedFleet) -> Any:
    """Returns the place for the verdict's figures."""
    visitor, traffic = session.current(), what_if.traffic.describe()
    outcome = "meets the SLO" if fleet["met"] else "misses the SLO"
    trace, rate = visitor.settings["trace"], traffic["requests_per_s"]["mean"]
    span = findings.duration(traffic["span_s"]) + (f", {rate:,.1f} a second" if rate else "")
    if what_if.deployment.concurrency or what_if.deployment.closed_loop:
        served = fleet["predicted"]
        span = f"a closed loop, which took {findings.duration(served['duration_s'])}"
    if active := traffic["active_sessions"]:
        span += f", from {wording.count(active, 'active session')}"
    nodes = f"{wording.count(fleet['nodes'], 'node')}: " if fleet["nodes"] else ""
    with st.container(horizontal=True, vertical_alignment="center"):
        ui.title(
            f"{findings.size(fleet)} {outcome}",
            f"{nodes}{findings.layout(fleet)}, {findings.limits(fleet)}. "
            f"{trace}: {wording.count(traffic['requests'], 'request')} in {span}.",
        )
        st.button(
            "Unpin baseline" if visitor.baseline else "Pin as baseline",
            key="pin",
            help="Show each later change against these settings.",
            on_click=setattr,
            args=(visitor, "baseline", None if visitor.baseline else visitor.settings),
        )
    if guesses := fleet["predicted"]["guesses"]:
        ui.caution(wording.rests_on(guesses))
    return st.empty()


def _baseline() -> tuple[ExaminedFleet | None, Headroom | None]:
    """Its figures and headroom. It is judged by today's SLO, so that the two can be compared."""
    visitor = session.current()
    if not visitor.baseline:
        return None, None
    kept = {name: value for name, value in visitor.baseline.items() if name != "slo_window"}
    settings = kept | pick(visitor.settings, ("slo", "slo_window"))
    try:
        pinned = WhatIf.of(settings)
        with pinned.headroom() as headroom:
            found = pinned.examine(), headroom()
    except InputError as error:
        ui.notice("warning", f"The baseline cannot be shown. {error}")
        return None, None
    changed = ", ".join(changes(visitor.settings, settings))
    ui.notice(
        "info", f"Against the baseline, drawn in grey: {changed or 'nothing has changed yet'}."
    )
    return found


def _verdict(
    place: Any,
    fleet: ExaminedFleet,
    headroom: Headroom | None,
    before: ExaminedFleet | None,
    headroom_before: Headroom | None,
) -> None:
    with place.container():
        ui.tiles(verdict.tiles(fleet, headroom, before, headroom_before))
        ui.text(
            fleet["bottleneck"] or "No request could be served.", verdict.basis(fleet, headroom)
        )


def _latency(what_if: WhatIf, fleet: ExaminedFleet, before: ExaminedFleet | None) -> None:
    objectives = what_if.question.objectives()
    limited = {metric for objective in objectives for metric, _ in objective.limits_ms}
    shown = [m for m in METRICS if (m != "itl" or m in limited) and fleet["distributions"][m]]
    ui.side_by_side([replay_charts.distribution(m, fleet, before, objectives) for m in shown], 200)


def _tail(causes: LabelledAttribution) -> None:
    ui.heading("Where the tail comes from", "Mean time of the median and the slowest requests.")
    splits = {"ttft": causes["ttft"], "tpot": causes.get("tpot"), "e2e": causes["e2e"]}
    for metric, split in splits.items():
        if split:
            ui.chart(charts.attribution(split, causes["labels"], replay_charts.NAMES[metric]), 185)


@st.fragment
def _steps(what_if: WhatIf, slowest: SlowestRequest, scaled: AutoscalerUse | None) -> None:
    fleet = what_if.deployment
    note = "Each bar is a step, as wide as it lasted."
    if fleet.pipeline_parallel_size > 1:
        note += " Bars overlap, since each stage of the pipeline works on a batch of its own."
    if fleet.num_speculative_tokens:
        note += " Decode tokens include the drafts that are verified."
    ui.heading(
        "Steps of one replica",
        f"{note} Decoding requests wait out every prefill above them. Drag to pan, pinch or "
        "Ctrl-scroll to zoom, and double-click to reset.",
    )
    first, second, third = st.columns(3)
    start = first.number_input(
        "From (s)",
        0.0,
        1e9,
        None,
        1.0,
        "%g",
        "steps_from",
        "Counted from the first arrival.",
        placeholder="the slowest first token",
    )
    length = second.selectbox(
        "Length", LENGTHS_S, 2, findings.duration, "steps_for", "How much of the replay to draw."
    )
    replica = third.number_input(
        "Replica",
        0,
        fleet.replicas + (scaled["started"] if scaled else 0) + fleet.prefill_replicas - 1,
        None,
        help="Counted from 0. A prefill pool's come last.",
        placeholder="that of the slowest first token",
    )
    if start is None:
        start = max(0.0, round(slowest["first_token_s"] - 0.6 * length, 2))
    window = (start, start + length)
    timeline = what_if.steps(window, replica, slowest["request"])
    if timeline["steps"]:
        ui.chart(replay_charts.step_timeline(timeline, window), 280)
    drawn = len(timeline["steps"])
    cut = f" The first {drawn:,} are drawn." if drawn < timeline["count"] else ""
    ui.text(
        "",
        f"Replica {timeline['replica']} starts {wording.count(timeline['count'], 'step')} in this "
        f"stretch.{cut} The request that waited longest for its first token arrived at "
        f"{slowest['arrival_s']:,.2f} s and got it at {slowest['first_token_s']:,.2f} s.",
    )


def _details(summary: ReplaySummary) -> None:
    ui.heading("All figures")
    left, right = st.columns(2, gap="medium")
    with left:
        ui.table(*wording.latency_table(summary, "Latency"))
        if sessions := summary.get("sessions"):
            ui.table(*agents.session_table(sessions))
    with right:
        ui.facts(wording.facts(summary))


page()
