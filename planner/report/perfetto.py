"""Steps as a Chrome trace, which ui.perfetto.dev opens: a track of steps for each replica."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from planner.errors import InputError
from planner.files import replacing
from planner.replay import Replay
from planner.simulator.jit import Array
from planner.trace.options import parse_duration
from planner.trace.trace import NS, Trace

MAX_ROWS = 2_000_000  # requests in steps; a viewer struggles with more
NS_PER_US = 1000


def parse_window(text: str, trace: Trace) -> tuple[int, int]:
    """START:END after the first arrival, as times of the replay."""
    start, _, end = text.partition(":")
    times = [parse_duration(part or "0", "--perfetto-window") for part in (start, end)]
    if times[1] <= times[0]:
        raise InputError("Write --perfetto-window as START:END, such as 30s:40s.")
    return int(trace.arrival_ns[0] + times[0] * NS), int(trace.arrival_ns[0] + times[1] * NS)


def write_perfetto(replay: Replay, window: tuple[int, int], path: Path) -> None:
    """The replay must have kept the steps that start in the window."""
    rows = replay.measured.step_rows
    rows = rows[(rows["start"] >= window[0]) & (rows["start"] < window[1])]
    if not len(rows):
        raise InputError("No step starts in --perfetto-window. Choose another stretch.")
    if len(rows) > MAX_ROWS:
        raise InputError("--perfetto-window holds too many steps to view. Choose a shorter one.")
    rows = rows[np.lexsort((rows["step"], rows["replica"]))]
    events = [*_names(replay, rows), *_steps(replay, rows)]
    with replacing(path) as draft:
        draft.write_text(json.dumps({"displayTimeUnit": "ms", "traceEvents": events}), "utf-8")


def _names(replay: Replay, rows: Array) -> Iterator[dict[str, Any]]:
    decoders = replay.deployment.replicas
    for number in np.unique(rows["replica"]).tolist():
        role = "" if not replay.prefill else " (decode)" if number < decoders else " (prefill)"
        name = {"name": f"replica {number}{role}"}
        yield {"ph": "M", "name": "process_name", "pid": number + 1, "args": name}
        yield {
            "ph": "M",
            "name": "thread_name",
            "pid": number + 1,
            "tid": 0,
            "args": {"name": "steps"},
        }


def _steps(replay: Replay, rows: Array) -> Iterator[dict[str, Any]]:
    origin, names = int(replay.trace.arrival_ns[0]), replay.trace.ids()
    changes = np.flatnonzero(np.diff(rows["step"]) | np.diff(rows["replica"])) + 1
    for batch in np.split(rows, changes):
        first, tokens, ids = batch[0], batch["scheduled"], names[batch["request"]]
        in_prompt = batch["computed"] < replay.requests["prompt"][batch["request"]]
        prefills = (tokens > 1) | ((tokens == 1) & in_prompt)
        decodes = int(((tokens == 1) & ~prefills).sum())
        load = {"prefill_tokens": int(tokens[prefills].sum()), "decode_tokens": decodes}
        kinds = [name for name, any_ in (("prefill", prefills.any()), ("decode", decodes)) if any_]
        place = {"pid": int(first["replica"]) + 1, "ts": (int(first["start"]) - origin) / NS_PER_US}
        yield place | {
            "ph": "X",
            "tid": 0,
            "name": " + ".join(kinds) or "preempt",
            "dur": int(first["end"] - first["start"]) / NS_PER_US,
            "args": load
            | {
                "step": int(first["step"]),
                "prefilling": list(map(str, ids[prefills])),
                "preempted": list(map(str, ids[tokens == 0])),
            },
        }
        yield place | {"ph": "C", "name": "batch", "args": load}
