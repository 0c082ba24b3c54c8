"""Steps as a Chrome trace, which ui.perfetto.dev opens: a track of steps for each replica.

Slices of one track must not overlap, so a pipeline gets a track for each step in flight.
"""

import json
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from planner.errors import InputError
from planner.files import replacing
from planner.metrics.steps import is_prefill
from planner.replay import Replay
from planner.simulator.jit import Array
from planner.trace.options import parse_duration
from planner.trace.trace import NS, Trace

MAX_ROWS = 2_000_000  # requests in steps; a viewer struggles with more
NS_PER_US = 1000

Event = dict[str, Any]
Track = tuple[int, int]  # a replica, and the number of one of its tracks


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
    changes = np.flatnonzero(np.diff(rows["step"]) | np.diff(rows["replica"])) + 1
    batches = np.split(rows, changes)
    tracks = list(_tracks(batches))
    events = [*_names(replay, tracks), *_steps(replay, batches, tracks)]
    with replacing(path) as draft:
        draft.write_text(json.dumps({"displayTimeUnit": "ms", "traceEvents": events}), "utf-8")


def _tracks(batches: list[Array]) -> Iterator[Track]:
    """For each step, the first of its replica's tracks that is free."""
    busy_until: dict[Track, int] = {}
    for batch in batches:
        replica, start, end = (int(batch[0][name]) for name in ("replica", "start", "end"))
        number = next(n for n in count() if busy_until.get((replica, n), start) <= start)
        busy_until[replica, number] = end
        yield replica, number


def _names(replay: Replay, tracks: list[Track]) -> Iterator[Event]:
    decoders = replay.deployment.replicas
    for replica, number in sorted(set(tracks)):
        place = {"ph": "M", "pid": replica + 1}
        if number == 0:
            role = "" if not replay.prefill else " (decode)" if replica < decoders else " (prefill)"
            yield place | {"name": "process_name", "args": {"name": f"replica {replica}{role}"}}
        name = "steps" if number == 0 else f"overlapping steps {number}"
        yield place | {"name": "thread_name", "tid": number, "args": {"name": name}}


def _steps(replay: Replay, batches: list[Array], tracks: list[Track]) -> Iterator[Event]:
    origin, names = int(replay.trace.arrival_ns[0]), replay.trace.ids()
    for batch, (replica, number) in zip(batches, tracks, strict=True):
        first, tokens, ids = batch[0], batch["scheduled"], names[batch["request"]]
        prefills = is_prefill(replay, batch)
        prefill, decode = int(tokens[prefills].sum()), int(tokens[~prefills].sum())
        load = {"prefill_tokens": prefill, "decode_tokens": decode}
        kinds = [name for name, total in (("prefill", prefill), ("decode", decode)) if total]
        place = {"pid": replica + 1, "ts": (int(first["start"]) - origin) / NS_PER_US}
        yield place | {
            "ph": "X",
            "tid": number,
            "name": " + ".join(kinds) or "preempt",
            "dur": int(first["end"] - first["start"]) / NS_PER_US,
            "args": {
                **load,
                "step": int(first["step"]),
                "prefilling": list(map(str, ids[prefills])),
                "preempted": list(map(str, ids[tokens == 0])),
            },
        }
        yield place | {"ph": "C", "name": "batch", "args": load}
