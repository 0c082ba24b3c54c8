"""Upload a log, see what was understood of it, and choose a stretch."""

import math
import shlex
from functools import partial
from typing import Any

import streamlit as st

from app import controls, gate, scenario, session, ui
from app.scenario import Traffic
from app.settings import DRAWING, READING, SHAPING, STRETCH
from planner.cli.trace import facts
from planner.errors import InputError
from planner.report import cache_charts, charts, findings
from planner.sizing.results.evidence import TrafficSummary
from planner.trace.fields import ALIASES, parse_columns
from planner.trace.options import parse_duration

FIELDS = {
    "arrival": "Arrival time",
    "prompt_tokens": "Prompt tokens",
    "output_tokens": "Output tokens",
}
FURTHER_FIELDS = {"session_id": "Session", "tenant": "Tenant", "cached_tokens": "Cached tokens"}
BUSIEST_S = {"10s": 10, "1m": 60, "10m": 600, "1h": 3600, "24h": 86_400}
PREVIEWED = 30  # columns


def page() -> None:
    visitor = session.current()
    with st.sidebar:
        controls.trace()
        gate.upload_log("log")
        ui.text("", "An upload is held in memory for this browser tab alone.")
        controls.more((name for name in READING if name != "columns"), "More ways to read it")
    gate.check(needs_costs=False)
    state = visitor.state.changed(dict.fromkeys(("rate_scale", *SHAPING, *DRAWING)))
    traffic, whole = Traffic.of(state), Traffic.of(state.changed(dict.fromkeys(STRETCH)))
    note = "As it was read, before any traffic multiple. The other pages use this trace."
    ui.title(traffic.source.label, note)
    try:
        summary = whole.describe()
    except InputError as error:
        ui.notice("error", str(error))
        _columns(traffic)
    else:
        if summary["synthetic"]:
            ui.notice("info", "This trace is synthetic, not real traffic. Upload your own.")
        elif summary.get("interval_s"):
            ui.notice("info", "These requests are synthesized from counts. Short bursts are lost.")
        with ui.folded("Map columns", "mapping", "columns" in state.reading) as opened:
            if opened:
                _columns(traffic)
        _stretch(summary, Traffic.of(state.changed({"busiest": None})))
        _show(traffic.describe(), traffic.hit_rates())
    seed = ["--seed", str(state.fleet["seed"])] if "seed" in state.fleet else []
    ui.command(shlex.join(["servecast", "trace", "inspect", *traffic.words, *seed]))


def _show(summary: TrafficSummary, cache: dict[str, Any] | None) -> None:
    drawn = [charts.lengths(summary)]
    ui.side_by_side([*drawn, cache_charts.hits_against_size(cache)] if cache else drawn, 260)
    if cache and cache["requests"] < summary["requests"]:
        ui.text("", f"The hit rates are those of the first {cache['requests']:,} requests.")
    left, right = st.columns(2, gap="medium")
    with left:
        skipped = [] if summary["skipped"] else [("Skipped", "nothing")]
        ui.facts([*facts(dict(summary)), *skipped])
    with right:
        lengths = {"prompt": summary["prompt_length"], "output": summary["output_length"]}
        rows = [(name, *(f"{n:,.0f}" for n in found.values())) for name, found in lengths.items()]
        ui.table(("Tokens", *summary["prompt_length"]), rows)
        if turns := summary.get("session_turns"):
            each = {"turns": turns, "pause (s)": summary["think_s"] or {}}
            rows = [(name, *(f"{n:,.1f}" for n in of.values())) for name, of in each.items() if of]
            ui.table(("Sessions", *turns), rows)
    ui.warnings(summary["warnings"])


def _stretch(whole: TrafficSummary, windowed: Traffic) -> None:
    """The whole log's arrivals, with the part that is kept marked on them."""
    visitor, last = session.current(), math.floor(whole["span_s"]) + 1
    state, chart = visitor.state, st.container()

    def choose(window: str | None, busiest: str | None) -> None:
        visitor.open(visitor.state.changed({"window": window, "busiest": busiest}))

    with st.container(horizontal=True, vertical_alignment="bottom"):
        lengths = [text for text, seconds in BUSIEST_S.items() if seconds < last]
        for text in lengths[-3:]:
            kind: Any = "primary" if state.busiest == text else "secondary"
            label = f"Busiest {findings.duration(BUSIEST_S[text])}"
            st.button(label, f"busiest {text}", on_click=choose, args=(None, text), type=kind)
        cut = bool(state.window or state.busiest)
        st.button("Whole log", "whole", on_click=choose, args=(None, None), disabled=not cut)
    first, _, second = (state.window or ":").partition(":")
    start, end = (parse_duration(text, "--window") for text in (first or "0", second or f"{last}s"))
    if state.busiest:
        length = parse_duration(state.busiest, "--busiest")
        start += windowed.busiest_start_s(length)
        end = min(start + length, end)
    st.slider(
        "Window, in seconds from the first arrival",
        0,
        last,
        help="Keep only this stretch.",
        **controls.bound(
            "stretch",
            tuple(sorted(min(round(s), last) for s in (start, end))),
            lambda to: choose(None if to == (0, last) else f"{to[0]}s:{to[1]}s", None),
        ),
    )
    if whole["rate_series"]:
        with chart:
            ui.chart(charts.arrivals(whole, (start, end) if cut else None), 230)


def _columns(traffic: Traffic) -> None:
    visitor = session.current()
    try:
        stated = parse_columns(visitor.state.get("columns"))
        chosen = {ALIASES.get(field, field): column for field, column in stated.items()}
    except InputError:  # which reading the trace has just shown
        chosen = {}
    try:
        own = scenario.columns(traffic.source)
    except InputError:  # likewise
        own = {}

    def store(name: str, column: str | None) -> None:
        named = (chosen | {name: (column or "").strip()}).items()
        visitor.set("columns", ",".join(f"{field}={text}" for field, text in named if text))

    for fields in (FIELDS, FURTHER_FIELDS):
        for place, (name, label) in zip(st.columns(3), fields.items(), strict=True):
            place.selectbox(
                label,
                list(dict.fromkeys([*own, *chosen.values()])),
                None,
                placeholder="detected",
                accept_new_options=True,
                help="One of the file's columns. Type DATE+TIME to join two.",
                **controls.bound(f"column {name}", chosen.get(name), partial(store, name)),
            )
    roles = {column: (FIELDS | FURTHER_FIELDS).get(name, name) for name, column in chosen.items()}
    shown = sorted(own, key=lambda name: name not in roles)[:PREVIEWED]
    if rows := [(name, " · ".join(own[name]), roles.get(name, "")) for name in shown]:
        ui.table(("Column", "First values", "Chosen as"), rows)
        ui.text("", "Only numbers and times are shown, since text may be a prompt or a key.")


page()
