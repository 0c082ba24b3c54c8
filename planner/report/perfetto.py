"""Steps as a Chrome trace, which ui.perfetto.dev opens: a track of steps for each rank.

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
TRACKS_PER_RANK = 100  # more than a pipeline has stages

Event = dict[str, Any]
Track = tuple[int, int, int]  # a replica, a rank, and the number of one of that rank's tracks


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
    rows = rows[np.lexsort((rows["step"], rows["rank"], rows["replica"]))]
    changes = np.diff(rows["step"]) | np.diff(rows["rank"]) | np.diff(rows["replica"])
    batches = np.split(rows, np.flatnonzero(changes) + 1)
    tracks = list(_tracks(batches))
    events = [*_names(replay, tracks), *_steps(replay, batches, tracks)]
    with replacing(path) as draft:
        draft.write_text(json.dumps({"displayTimeUnit": "ms", "traceEvents": events}), "utf-8")


def _tracks(batches: list[Array]) -> Iterator[Track]:
    """For each step, the first of its rank's tracks that is free."""
    busy_until: dict[Track, int] = {}
    for batch in batches:
        replica, rank, start, end = batch[0][["replica", "rank", "start", "end"]].item()
        number = next(n for n in count() if busy_until.get((replica, rank, n), start) <= start)
        busy_until[replica, rank, number] = end
        yield replica, rank, number


def _names(replay: Replay, tracks: list[Track]) -> Iterator[Event]:
    decoders = len(replay.measured.lives) or replay.deployment.replicas
    for replica in sorted({track[0] for track in tracks}):
        role = "" if not replay.prefill else " (decode)" if replica < decoders else " (prefill)"
        name = f"replica {replica}{role}"
        yield {"ph": "M", "pid": replica + 1, "name": "process_name", "args": {"name": name}}
    for replica, rank, number in sorted(set(tracks)):
        name = _of_rank(replay, rank, "steps" if number == 0 else f"overlapping steps {number}")
        place = {"ph": "M", "pid": replica + 1, "tid": rank * TRACKS_PER_RANK + number}
        yield place | {"name": "thread_name", "args": {"name": name}}


def _of_rank(replay: Replay, rank: int, name: str) -> str:
    return f"rank {rank}: {name}" if replay.has_ranks else name


def _steps(replay: Replay, batches: list[Array], tracks: list[Track]) -> Iterator[Event]:
    origin, names = int(replay.trace.arrival_ns[0]), replay.trace.ids()
    for batch, (replica, rank, number) in zip(batches, tracks, strict=True):
        first, tokens, ids = batch[0], batch["scheduled"], names[batch["request"]]
        prefills = is_prefill(replay, batch)
        prefill, decode = int(tokens[prefills].sum()), int(tokens[~prefills].sum())
        load = {"prefill_tokens": prefill, "decode_tokens": decode}
        kinds = [name for name, total in (("prefill", prefill), ("decode", decode)) if total]
        place = {"pid": replica + 1, "ts": (int(first["start"]) - origin) / NS_PER_US}
        yield place | {
            "ph": "X",
            "tid": rank * TRACKS_PER_RANK + number,
            "name": " + ".join(kinds) or "preempt",
            "dur": int(first["end"] - first["start"]) / NS_PER_US,
            "args": {
                **load,
                "step": int(first["step"]),
                "prefilling": list(map(str, ids[prefills])),
                "preempted": list(map(str, ids[tokens == 0])),
            },
        }
        yield place | {"ph": "C", "name": _of_rank(replay, rank, "batch"), "args": load}
