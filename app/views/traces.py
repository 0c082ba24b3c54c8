"""Upload a log, see what was understood of it, and choose a stretch."""

import math
import shlex
from functools import partial
from typing import Any

import streamlit as st

from app import controls, session, ui, uploads
from app.scenario import Traffic
from app.settings import DRAWING, OF_THE_FILE, SHAPING
from planner.cli.trace import facts
from planner.errors import InputError
from planner.report import cache_charts, charts
from planner.sizing.results import TrafficSummary
from planner.trace.fields import parse_columns
from planner.trace.options import parse_duration

FIELDS = {
    "arrival": "Arrival time",
    "prompt_tokens": "Prompt tokens",
    "output_tokens": "Output tokens",
}
STRETCH = ("window", "busiest")


def page() -> None:
    visitor = session.current()
    with st.sidebar:
        controls.control("trace", "choose one")
        st.file_uploader(
            "Upload a request log or metrics",
            key=_uploader(),
            on_change=_take_upload,
            help="CSV, JSON, Parquet or xlsx, or Prometheus' replies; plain, gzip or zstd.",
        )
        ui.text("", "An upload is held in memory for this browser tab alone.")
        controls.more(
            (n for n in OF_THE_FILE if n not in ("columns", *DRAWING)), "More ways to read it"
        )
    controls.stop_at_problems()
    settings = {k: v for k, v in visitor.settings.items() if k not in (*SHAPING, *DRAWING)}
    traffic = Traffic.of(settings)
    note = "As it was read, before any traffic multiple. What-if and Size use this trace."
    ui.title(traffic.source.label, note)
    try:
        whole = Traffic.of({k: v for k, v in settings.items() if k not in STRETCH}).describe()
    except InputError as error:
        ui.notice("error", str(error))
        _columns(expanded=True)
    else:
        if whole["synthetic"]:
            ui.notice("info", "This trace is synthetic, not real traffic. Upload your own.")
        elif whole.get("interval_s"):
            ui.notice("info", "These requests are synthesized from counts. Short bursts are lost.")
        _window(whole["span_s"])
        _show(traffic.describe(), traffic.hit_rates())
        _columns(expanded="columns" in settings)
    seed = ["--seed", str(settings["seed"])] if "seed" in settings else []
    ui.command(shlex.join(["servecast", "trace", "inspect", *traffic.words, *seed]))


def _uploader() -> str:
    return f"log {st.session_state.get('logs', 0)}"


def _take_upload() -> None:
    if file := st.session_state[_uploader()]:
        session.current().upload(uploads.request_log(file.name, file.getvalue()))
        # A new key empties the widget, which is then ready for the next file.
        st.session_state.logs = st.session_state.get("logs", 0) + 1


def _show(summary: TrafficSummary, cache: dict[str, Any] | None) -> None:
    kinds = [charts.arrivals] if summary["rate_series"] else []
    drawn = [chart(summary) for chart in (*kinds, charts.lengths)]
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


def _window(span_s: float) -> None:
    visitor, last = session.current(), math.floor(span_s) + 1
    start, _, end = visitor.settings.get("window", ":").partition(":")
    ends = (parse_duration(text, "--window") for text in (start or "0", end or f"{last}s"))

    def store(window: tuple[int, int]) -> None:
        visitor.set("window", None if window == (0, last) else f"{window[0]}s:{window[1]}s")

    st.slider(
        "Window, in seconds from the first arrival",
        0,
        last,
        help="Keep only this stretch. `--busiest`, in the sidebar, finds the fullest one.",
        **controls.bound("stretch", tuple(sorted(min(round(s), last) for s in ends)), store),
    )


def _columns(expanded: bool) -> None:
    visitor = session.current()
    try:
        chosen = parse_columns(visitor.settings.get("columns"))
    except InputError:  # which reading the trace has just shown
        chosen = {}

    def store(name: str, column: str) -> None:
        named = (chosen | {name: column.strip()}).items()
        visitor.set("columns", ",".join(f"{field}={text}" for field, text in named if text))

    with st.expander("Map columns", expanded):
        for place, (name, label) in zip(st.columns(3), FIELDS.items(), strict=True):
            place.text_input(
                label,
                placeholder="detected",
                help="The column's name in your file. Dots reach into nested JSON.",
                **controls.bound(name, chosen.get(name, ""), partial(store, name)),
            )


page()
