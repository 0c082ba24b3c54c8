"""One fleet on one trace, replayed whenever a control moves."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import streamlit as st

from app import gate, session, sidebar, ui, url, verdict
from app.changes import changes
from app.scenario import WhatIf
from app.settings import LABELS, SEARCHED
from app.state import State
from planner.deployment.slo import METRICS
from planner.errors import InputError
from planner.metrics.results import AutoscalerUse, LabelledAttribution
from planner.report import agents, autoscaling, charts, findings, replay_charts, wording
from planner.simulator.run import is_compiled
from planner.sizing.results.whatif import ExaminedFleet, Explanation, Headroom, SlowestRequest

LENGTHS_S = (0.5, 1.0, 2.0, 5.0, 10.0)


class Baseline(NamedTuple):
    fleet: ExaminedFleet | None = None
    explanation: Explanation | None = None
    headroom: Headroom | None = None


def page() -> None:
    """The verdict takes one plain replay, and is drawn before anything else is worked out."""
    visitor = session.current()
    sidebar.show()
    gate.check()
    what_if = WhatIf.of(visitor.state)
    top, notes = st.container(), st.container()
    if not is_compiled():
        with (
            notes,
            st.spinner("Compiling the simulator. This happens once, and takes some seconds."),
        ):
            what_if.examine()
    fleet = what_if.examine()
    in_full = not what_if.is_long or st.session_state.get("in full") == what_if.key
    with notes:
        before = _baseline(what_if, in_full)
        _beside_the_search(visitor.state, fleet)
        ui.warnings(fleet["predicted"]["warnings"])
    with top:
        show_verdict = partial(_verdict, _heading(what_if, fleet), fleet, before)
    if not in_full:
        show_verdict(pending="not replayed yet")
        _offer_the_rest(what_if)
        _latency(what_if, fleet, before.fleet)
        _details(fleet)
        return
    show_verdict(pending="replaying other loads")
    with what_if.headroom() as headroom:
        _latency(what_if, fleet, before.fleet)
        why = what_if.explain()
        _evidence(what_if, fleet, why, before.explanation)
        fleet["predicted"]["longest_wait_ms"] = why["longest_wait_ms"]
        _details(fleet)
        show_verdict(why, headroom())


def _offer_the_rest(what_if: WhatIf) -> None:
    ui.text(
        "",
        "The verdict is of the whole trace. On one this long, headroom and the causes of latency "
        "take several times longer. The busiest stretch, on the Traces page, is quicker.",
    )
    ask = partial(st.session_state.update, {"in full": what_if.key})
    st.button("Find headroom and causes", "explain", on_click=ask)


def _evidence(
    what_if: WhatIf, fleet: ExaminedFleet, why: Explanation, before: Explanation | None
) -> None:
    ui.heading("Load over time")
    if what_if.deployment.autoscale:
        ui.chart(autoscaling.chart(why["series"], {}), 280)
    levels = [n for n in replay_charts.LEVELS if n != "kv_use" or fleet["predicted"]["kv_use"]]
    ui.side_by_side([replay_charts.level_over_time(name, why, before) for name in levels], 190)
    if why["attribution"] and fleet["slowest"]:
        _tail(why["attribution"])
        _steps(what_if, fleet["slowest"], fleet["predicted"].get("autoscaler"))


def _heading(what_if: WhatIf, fleet: ExaminedFleet) -> Any:
    """Returns the place for the verdict's figures."""
    visitor, traffic = session.current(), what_if.traffic.describe()
    outcome = "meets the SLO" if fleet["met"] else "misses the SLO"
    trace, rate = _traffic_name(visitor.state), traffic["requests_per_s"]["mean"]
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
            args=(visitor, "baseline", None if visitor.baseline else visitor.state),
        )
    if guesses := fleet["predicted"]["guesses"]:
        ui.caution(wording.rests_on(guesses))
    return st.empty()


def _traffic_name(state: State) -> str:
    parts = (
        state.trace.name,
        state.window and f"window {state.window}",
        state.busiest and f"its busiest {state.busiest}",
        f"at {state.rate_scale:g}×" if state.rate_scale != 1 else "",
    )
    return ", ".join(filter(None, parts))


def _beside_the_search(state: State, fleet: ExaminedFleet) -> None:
    """Whatever would let this page and a plan seem to disagree."""
    opened, checks = session.current().expected or (None, [])
    then, now = (
        {c["slo"]: findings.predicted(c) for c in each}
        for each in (checks, fleet["predicted"]["slo"])
    )
    same = opened and url.identified(opened) == state
    if same and (moved := [f"{k} at {v}" for k, v in then.items() if now.get(k) != v]):
        ui.notice(
            "warning",
            f"The plan found {'; '.join(moved)} for this fleet. The step costs, the trace or "
            "servecast itself have changed since, and the figures here are today's.",
        )
    if apart := [LABELS[name] for name in state.held if name not in SEARCHED]:
        ui.text("", f"Chosen by the search, and not held on the Size page: {', '.join(apart)}.")
    margins = (
        state.headroom and f"{state.headroom:g}% more traffic",
        state.spare and wording.count(state.spare, "spare replica"),
    )
    if asked := " and ".join(margin for margin in margins if margin):
        ui.text("", f"The Size page adds margins ({asked}). This verdict is without them.")


def _baseline(now: WhatIf, in_full: bool) -> Baseline:
    """It is judged by today's SLO, so that the two can be compared."""
    if not (baseline := session.current().baseline):
        return Baseline()
    try:
        pinned = WhatIf.of(replace(baseline, slo=now.state.slo, slo_window=now.state.slo_window))
        found = Baseline(pinned.examine())
        if in_full and (now.is_long or not pinned.is_long):
            with pinned.headroom() as headroom:
                found = Baseline(found.fleet, pinned.explain(), headroom())
    except InputError as error:
        ui.notice("warning", f"The baseline cannot be shown. {error}")
        return Baseline()
    changed = ", ".join(changes(now, pinned)) or "nothing has changed yet"
    ui.notice("info", f"Against the baseline, drawn in grey: {changed}.")
    return found


def _verdict(
    place: Any,
    fleet: ExaminedFleet,
    before: Baseline,
    why: Explanation | None = None,
    headroom: Headroom | None = None,
    pending: str = "",
) -> None:
    cause = why["attribution"]["sentence"] if why and why["attribution"] else ""
    with place.container():
        ui.tiles(verdict.tiles(fleet, headroom, before.fleet, before.headroom, pending))
        served = fleet["predicted"]["requests"]["completed"]
        ui.text(cause if served else "No request could be served.", verdict.basis(fleet, headroom))


def _latency(what_if: WhatIf, fleet: ExaminedFleet, before: ExaminedFleet | None) -> None:
    objectives = what_if.question.objectives()
    limited = {metric for objective in objectives for metric, _ in objective.limits_ms}
    shown = [m for m in METRICS if (m != "itl" or m in limited) and fleet["distributions"][m]]
    ui.side_by_side([replay_charts.distribution(m, fleet, before, objectives) for m in shown], 200)


def _tail(causes: LabelledAttribution) -> None:
    ui.heading("Where the tail comes from", "Mean time of the median and the slowest requests.")
    splits = {"ttft": causes["ttft"], "tpot": causes.get("tpot"), "e2e": causes["e2e"]}
    drawn = [
        charts.attribution(split, causes["labels"], replay_charts.NAMES[metric], columns=1)
        for metric, split in splits.items()
        if split
    ]
    ui.side_by_side(drawn, 270)


@st.fragment
def _steps(what_if: WhatIf, slowest: SlowestRequest, scaled: AutoscalerUse | None) -> None:
    with ui.folded("Steps of one replica", "steps") as opened:
        if opened:
            _timeline(what_if, slowest, scaled)


def _timeline(what_if: WhatIf, slowest: SlowestRequest, scaled: AutoscalerUse | None) -> None:
    fleet = what_if.deployment
    note = "Each bar is a step, as wide as it lasted."
    if fleet.pipeline_parallel_size > 1:
        note += " Bars overlap, since each stage of the pipeline works on a batch of its own."
    if fleet.num_speculative_tokens:
        note += " Decode tokens include the drafts that are verified."
    ui.text(
        "",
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


def _details(fleet: ExaminedFleet) -> None:
    summary = fleet["predicted"]
    ui.heading("All figures")
    left, right = st.columns(2, gap="medium")
    with left:
        ui.table(*wording.latency_table(summary, "Latency"))
        if sessions := summary.get("sessions"):
            ui.table(*agents.session_table(sessions))
    with right:
        ui.facts(wording.facts(summary))
    ui.command(fleet["replay_command"])
    ui.text("", "Start each replica with:")
    ui.code(fleet["launch_command"])


page()
