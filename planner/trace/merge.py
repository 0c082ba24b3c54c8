"""The kept rows of one or more logs, joined into a trace."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from planner.errors import InputError
from planner.trace.arrays import distinct
from planner.trace.formats import TRUE
from planner.trace.growth import with_growth
from planner.trace.hits import with_logged_hits
from planner.trace.log import Log, any_says, kept_labels
from planner.trace.logged_hashes import sorted_with_hashes
from planner.trace.options import ReadOptions
from planner.trace.sessions import explained, read_turns
from planner.trace.trace import (
    MAX_ARRIVAL_NS,
    MAX_TOKENS,
    NS,
    Ints,
    Sessions,
    Trace,
)
from planner.trace.turns import added_up

ABSENT = {
    "priority": 0,
    "cached_tokens": 0,
    "max_tokens": MAX_TOKENS,
    "ttft_ms": np.nan,
    "e2e_ms": np.nan,
}


def merge(logs: list[Log], options: ReadOptions) -> Trace:
    """Join the kept rows of every log, and sort them."""
    if len(clocks := {log.clock: log.table.origin for log in logs}) > 1:
        found = ", ".join(f"{origin} has {clock}" for clock, origin in clocks.items())
        raise InputError(
            f"The logs mix clocks: {found}. Give --time-zone for dates without one, or put each "
            "log on its own clock with `servecast trace convert`."
        )
    own_clocks = all(log.format.own_clocks for log in logs)
    side_by_side = logs[0].clock == "offsets" and not own_clocks and _overlap(logs)
    turns = read_turns(logs, side_by_side)
    fields = dict.fromkeys(name for log in logs for name in log.numbers if name != "think_ms")
    columns = {name: _column(logs, name) for name in fields}
    cached = columns.pop("cached_tokens", None)
    if options.rate:
        arrival = _poisson(len(columns["prompt_tokens"]), options)
        if turns:
            arrival = _paced(arrival, turns.sessions, columns.get("e2e_ms"))
        columns = {name: values for name, values in columns.items() if not name.endswith("_ms")}
        columns["arrival_ns"] = arrival
    elif any(log.format.name != "native" or log.clock != "offsets" for log in logs):
        columns["arrival_ns"] -= columns["arrival_ns"].min()
    for name in columns.keys() & {"ttft_ms", "e2e_ms"}:
        columns[name][~np.isfinite(columns[name]) | (columns[name] < 0)] = np.nan
    given: dict[str, Any] = {
        name: values
        for name, values in columns.items()
        if values.dtype.kind != "f" or not np.isnan(values).all()
    }
    trace = Trace(
        **given,
        format="+".join(dict.fromkeys(log.format.name for log in logs)),
        time_unit="+".join(dict.fromkeys(log.time_unit for log in logs)),
        synthetic=any_says(logs, "synthetic", TRUE),
        synthesized=any_says(logs, "synthesized", TRUE),
        sessions=turns.sessions if turns else None,
    )
    if trace.synthesized:
        trace = trace.warn(
            "The requests were synthesized from a record of real traffic: their times are made up."
        )
    if options.rate and turns and (turns.sessions.previous >= 0).any():
        trace = trace.warn(
            "--rate set when sessions start, and their turns follow at their own pace, so the load "
            "rises from nothing and trails off. `servecast trace generate --from` keeps it steady."
        )
    if side_by_side:
        trace = trace.warn(
            "The logs count time from zero and overlap, so they were laid over one another as "
            "separate workloads, sharing no prefixes or sessions."
        )
    arrival = trace.arrival_ns
    order = np.argsort(arrival, kind="stable") if (arrival[:-1] > arrival[1:]).any() else None
    trace = sorted_with_hashes(
        _with_labels(trace, logs), order, logs, options.tokens_per_hash, side_by_side
    )
    rows = slice(None) if order is None else order
    if turns:
        trace = explained(trace, turns.derived)
    if trace.prefixes:
        return trace
    if cached is not None and cached.any():
        return with_logged_hits(trace, cached[rows].astype(np.int64))
    if turns and any_says(logs, "prefix_source", "assumed"):  # to have none
        return replace(trace, prefix_source="assumed")
    return with_growth(trace, turns.agent[rows]) if turns else trace


def _overlap(logs: list[Log]) -> bool:
    arrivals = (log.numbers["arrival_ns"][log.table.keep] for log in logs)
    bounds = sorted((times.min(), times.max()) for times in arrivals)
    return any(later[0] < earlier[1] for earlier, later in itertools.pairwise(bounds))


def _column(logs: list[Log], name: str) -> NDArray[Any]:
    dtype = next(log.numbers[name].dtype for log in logs if name in log.numbers)
    parts = [
        log.numbers.pop(name)[log.table.keep]
        if name in log.numbers
        else np.full(log.table.keep.sum(), ABSENT[name], dtype)
        for log in logs
    ]
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def _poisson(count: int, options: ReadOptions) -> NDArray[np.int64]:
    """Random arrivals whose mean rate is exactly the one asked for."""
    assert options.rate
    if count / options.rate * NS > MAX_ARRIVAL_NS:
        raise InputError(f"At --rate {options.rate:g} the trace lasts over a century. Raise it.")
    gaps = np.random.RandomState(options.seed).exponential(size=count)
    times = np.cumsum(gaps) - gaps[0]
    return np.asarray(np.rint(times / (times[-1] or 1) * count / options.rate * NS), np.int64)


def _paced(arrival: Ints, sessions: Sessions, e2e_ms: NDArray[np.float64] | None) -> Ints:
    """Move each turn that has a pause to that long after the turn before it has ended."""
    previous = sessions.previous
    took_ms = 0 if e2e_ms is None else np.nan_to_num(e2e_ms[previous]).clip(0, 10**9)
    gaps = sessions.think_ns + np.rint(took_ms * 1e6).astype(np.int64)
    return added_up(previous, np.where(previous >= 0, gaps, arrival))


def _with_labels(trace: Trace, logs: list[Log]) -> Trace:
    labels: dict[str, Any] = {}
    for name in ("request_id", "tenant"):
        if any(name in log.labels for log in logs):
            values, codes = distinct(kept_labels(logs, name))
            labels[name] = np.array(values, object)[codes] if any(values) else None
    if (ids := labels.get("request_id")) is not None:
        blank = np.flatnonzero(ids == "")
        ids[blank] = [f"#{row}" for row in blank]
        if repeats := len(ids) - len(set(ids)):
            trace = trace.warn(
                f"{repeats:,} requests repeat another's request_id, at another time or with "
                "another prompt. All were kept; if the log holds the same requests twice, the "
                "load is overstated."
            )
    return replace(trace, **labels)
