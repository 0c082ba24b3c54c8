"""A replay as CSV files: a row per request, per request in each step, or per stretch of time."""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from planner.files import replacing
from planner.metrics.series import series
from planner.replay import Replay
from planner.simulator.jit import Array
from planner.simulator.request import STATUS_NAMES
from planner.trace.trace import NS

CHUNK = 65_536  # rows turned into Python objects at once


def write_requests(replay: Replay, path: Path) -> None:
    header = "request_id,status,arrival_s,first_token_s,finish_s,preemptions,cached_tokens"
    requests = replay.requests
    columns = (requests[name] for name in ("status", "arrival", "first_token", "last_token"))
    counts = (requests["preemptions"], requests["cached"], replay.generated)
    rows = (
        (
            cell(name),
            STATUS_NAMES[status],
            seconds(arrival),
            seconds(first) if generated else "",
            seconds(last) if done else "",
            preemptions,
            cached,
            generated,
        )
        for name, done, status, arrival, first, last, preemptions, cached, generated in _rows(
            replay.trace.ids(), replay.completed, *columns, *counts
        )
    )
    _write(path, f"{header},generated_tokens", rows)


def write_steps(replay: Replay, path: Path) -> None:
    """Each step's requests in batch order, then its victims in order of id."""
    header = "step,start_s,request_id,scheduled_tokens,computed_before,preempted"
    where = ("replica", "rank") if replay.has_ranks else ("replica",)
    steps, names = replay.measured.step_rows, replay.trace.ids()
    by_name = np.argsort(np.argsort(names))
    place = np.where(steps["scheduled"] > 0, -1, by_name[steps["request"]])
    steps = steps[np.lexsort((place, steps["rank"], steps["step"], steps["replica"]))]
    columns = (steps[name] for name in ("step", "start", "scheduled", "computed", *where))
    rows = (
        (step, seconds(start), cell(name), scheduled, computed, int(not scheduled), *host)
        for name, step, start, scheduled, computed, *host in _rows(
            names[steps["request"]], *columns
        )
    )
    _write(path, ",".join((header, *where)), rows)


def write_series(replay: Replay, path: Path) -> None:
    columns = series(replay)
    _write(path, ",".join(columns), zip(*columns.values(), strict=True))


def seconds(ns: int) -> str:
    return f"{ns // NS}.{ns % NS:09d}"


def cell(value: object) -> str:
    """Text from a user's file, quoted where a spreadsheet would take it for a formula."""
    text = str(value)
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def _rows(*columns: Array) -> Iterator[tuple[Any, ...]]:
    for start in range(0, len(columns[0]), CHUNK):
        yield from zip(*(c[start : start + CHUNK].tolist() for c in columns), strict=True)


def _write(path: Path, header: str, rows: Iterable[tuple[Any, ...]]) -> None:
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        file.write(header + "\n")
        csv.writer(file, lineterminator="\n").writerows(rows)
