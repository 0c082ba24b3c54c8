"""Sessions from the columns of logs: which turn waits for which, and for how long."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from planner.errors import InputError
from planner.trace.arrays import chunks, coalesce, encode, matches
from planner.trace.formats import NOTHING
from planner.trace.log import Log
from planner.trace.trace import MAX_ARRIVAL_NS, NS, Ints, Mask, Sessions, Trace
from planner.trace.turns import earlier_alike, numbered, roots

Floats = NDArray[np.float64]


class Turns(NamedTuple):
    """The kept rows of the logs, in file order."""

    sessions: Sessions
    agent: Ints  # within its session; -1 is the main one
    derived: int  # how many pauses came from latencies


def read_turns(logs: list[Log], apart: bool) -> Turns | None:
    """With `apart`, equal ids in different logs have nothing to do with one another."""
    if not any(log.labels.keys() & {"session_id", "previous_turn_id"} for log in logs):
        return None
    sizes = [len(log.table.keep) for log in logs]
    keep = np.concatenate([log.table.keep for log in logs])
    source = np.repeat(np.arange(len(logs)), sizes) if apart else np.zeros(len(keep), np.int64)

    def codes(*columns: list[Any]) -> Ints:
        cells = [c.cast(pa.string()) for column in columns for part in column for c in chunks(part)]
        names, found = encode(pa.chunked_array(cells, pa.string()))
        own = found.astype(np.int64).reshape(len(columns), -1) * len(logs) + source
        return np.where(matches(names, NOTHING)[found].reshape(own.shape), -1, own)

    def labels(name: str) -> list[Any]:
        return [log.label(name) for log in logs]

    def numbers(name: str, absent: float) -> NDArray[Any]:
        parts = zip(logs, sizes, strict=True)
        return np.concatenate([log.numbers.get(name, np.full(n, absent)) for log, n in parts])

    arrival, pause = numbers("arrival_ns", 0), numbers("think_ms", np.nan) * 1e6
    pause[~(pause >= 0)] = np.nan
    (session,), (agent,) = codes(labels("session_id")), codes(labels("agent_id"))
    named = np.full(len(keep), -1)
    if any("previous_turn_id" in log.labels for log in logs):
        own = [coalesce(log.label("turn_id"), log.label("response_id")) for log in logs]
        named = _named(session, arrival, *codes(own, labels("previous_turn_id")))
        session = _joined(session, named)
    if (session[keep] < 0).all():
        return None

    turns = (session >= 0) & (keep | (~np.isnan(pause) & (arrival >= 0)))
    rows = np.flatnonzero(turns)
    rows = rows[np.argsort(arrival[rows], kind="stable")]
    previous = np.full(len(keep), -1)
    previous[rows] = np.append(rows, -1)[earlier_alike(session[rows])]
    previous = np.where(np.isnan(pause), -1, np.where(named >= 0, named, previous))
    _pass_over_skipped(previous, pause, arrival, keep)

    unstated = np.repeat(["think_ms" not in log.numbers for log in logs], sizes)
    rows, latency = rows[keep[rows]], numbers("e2e_ms", np.nan) * 1e6
    derived = 0
    if unstated.any() and all(log.clock for log in logs) and (latency > 0).any():
        before, idle = _after_latencies(session[rows], agent[rows], arrival[rows], latency[rows])
        found = unstated[rows] & (before >= 0)
        previous[rows[found]], pause[rows[found]] = rows[before[found]], idle[found]
        derived = int(found.sum())

    pause, ids = np.where(previous >= 0, pause, 0)[keep], numbered(session[keep])
    if np.bincount(ids + 1, pause).max() > MAX_ARRIVAL_NS / 2:
        raise InputError("One session's pauses add up to over 70 years. Give think_s in seconds.")
    previous = np.append(np.cumsum(keep) - 1, -1)[previous[keep]]
    sessions = Sessions(ids.astype(np.int32), previous, np.rint(pause).astype(np.int64))
    return Turns(sessions, agent[keep], derived)


def _named(session: Ints, arrival: Ints, own: Ints, wanted: Ints) -> Ints:
    """The row of the turn that each row says it follows, if that came earlier in its session."""
    size = len(own)
    order = np.argsort(arrival, kind="stable")
    scale = max(own.max(), wanted.max()) + 2
    keys = [(session + 1)[order] * scale + ids[order] for ids in (own, wanted)]
    by_key = np.argsort(keys[0], kind="stable")
    found = by_key[np.searchsorted(keys[0][by_key], keys[1]).clip(max=size - 1)]
    valid = (wanted[order] >= 0) & (keys[0][found] == keys[1]) & (found < np.arange(size))
    named = np.full(size, -1)
    named[order[valid]] = order[found[valid]]
    return named


def _joined(session: Ints, named: Ints) -> Ints:
    """Rows without a session id that follow one another are a session too."""
    first = roots(named)
    followed = np.bincount(first)[first] > 1
    return np.where((session < 0) & followed, session.max() + 1 + first, session)


def _pass_over_skipped(previous: Ints, pause: Floats, arrival: Ints, keep: Mask) -> None:
    """A turn that was left out still took its time, which joins the next turn's pause."""
    while len(rows := np.flatnonzero((previous >= 0) & ~keep[previous])):
        gone = previous[rows]
        since = arrival[rows].astype(float) - arrival[gone]
        pause[rows] = pause[gone] + np.maximum(since, pause[rows])
        previous[rows] = previous[gone]


def _after_latencies(
    session: Ints, agent: Ints, arrival: Ints, latency: Floats
) -> tuple[Ints, Floats]:
    """For turns in order of time: the one that each waited for, or -1, and the pause since.

    A sub-agent waits for its own last turn, and any other turn for whichever of its session ended
    last before it. So calls sent together stay together, and a main agent waits for its sub-agents.
    """
    size, start = len(arrival), (arrival - arrival[0]).astype(float)
    end = start + np.where(latency > 0, latency, np.inf)
    over = end - np.minimum(np.nan_to_num(latency) / 10, NS)  # clocks round to whole seconds
    events = np.lexsort((np.concatenate([over, start]), np.tile(session, 2)))  # ends go first
    latest = events[np.maximum.accumulate(np.where(events < size, np.arange(2 * size), 0))] % size
    before = np.empty(size, np.int64)
    before[events[events >= size] - size] = latest[events >= size]
    own = earlier_alike(session * (agent.max() + 2) + agent)
    before = np.where((agent >= 0) & (own >= 0) & (over[own] <= start), own, before)
    valid = (session[before] == session) & (over[before] <= start) & (before < np.arange(size))
    return np.where(valid, before, -1), np.maximum(start - end[before], 0)


def explained(trace: Trace, derived: int) -> Trace:
    """Say what a closed loop will do with turns whose pauses the log did not state."""
    assert trace.sessions
    sessions = replace(trace.sessions, id=numbered(trace.sessions.id).astype(np.int32))
    trace = replace(trace, sessions=sessions)
    if derived:
        trace = trace.warn(
            f"The log has no think_s, so {derived:,} pauses were derived from its latencies: each "
            "runs from the end of the session's last finished request to the next one's arrival."
        )
    if fixed := sessions.turns_without_pause:
        trace = trace.warn(
            f"{fixed:,} of {sessions.later_turns:,} later turns have no usable think_s, nor a "
            "latency to derive one from. They keep their arrival times, even with --closed-loop."
        )
    return trace
