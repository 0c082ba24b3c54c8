"""One file's table, understood: its format, its requests, and the rows that are none."""

import functools
import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from planner.errors import InputError
from planner.trace import blis, totals
from planner.trace.arrays import (
    FORMULA,
    Text,
    blanks,
    chunks,
    coalesce,
    distinct,
    encode,
    matches,
    scalar,
    strings,
    to_arrow,
)
from planner.trace.clock import Kind, Times, one_clock, read_times, unit_in
from planner.trace.columns import Column, Found, check_columns, locate
from planner.trace.dates import MISSING
from planner.trace.fields import LENGTHS
from planner.trace.formats import COMMON_SKIPS, NOTHING, WARM_UP, Format, Skip, detect
from planner.trace.numbers import decimal_marks, floats
from planner.trace.options import ReadOptions
from planner.trace.shares import Shares
from planner.trace.table import Table, key
from planner.trace.trace import MAX_ARRIVAL_NS, MAX_TOKENS, Ints, Mask
from planner.trace.turns import added_up, earlier_alike, roots

WHOLE = {*LENGTHS, "max_tokens", "priority", "tokens_per_hash", "group_tokens", "served_tokens"}
INSTANTS = {"sent", "first_token", "finish"}
LABELS = {"request_id", "tenant", "model", "model_group", "hash_ids", "group"}
LABELS |= {"trace", "span", "parent", "synthetic", "prefix_source", "response_id", "session_id"}
LABELS |= {"agent_id", "turn_id", "previous_turn_id", "hash_ranges", "synthesized"}
NO_COUNTS, BAD_COUNT, BAD_TIME = "no token counts", "unreadable token count", "unreadable time"


@dataclass
class Log:
    """Every column has a value for every row of `table`; only its kept rows are valid."""

    table: Table
    format: Format
    numbers: dict[str, NDArray[Any]]  # under the names of Trace's fields, and cached_tokens
    labels: dict[str, Text]
    clock: Kind | None = None  # None without arrival times
    time_unit: str = "none"
    tokens_per_hash: int | None = None

    def label(self, name: str) -> Text:
        return self.labels[name] if name in self.labels else blanks(len(self.table.keep))

    def not_turns(self, rows: Mask) -> None:
        """Mark skipped rows that took no time of their own in their sessions."""
        if "think_ms" in self.numbers:
            self.numbers["think_ms"][rows] = np.nan


def kept_labels(logs: list[Log], name: str) -> Text:
    parts = (
        log.label(name)
        if log.table.keep.all()
        else log.label(name).filter(to_arrow(log.table.keep))
        for log in logs
    )
    return pa.chunked_array([c.cast(pa.string()) for part in parts for c in chunks(part)])


def any_says(logs: list[Log], name: str, pattern: str) -> bool:
    """Whether any row has such a label."""
    values = (encode(log.labels[name])[0] for log in logs if name in log.labels)
    return any(matches(cells, pattern).any() for cells in values)


def understand(
    table: Table, chosen: Mapping[str, str], options: ReadOptions, headers: Sequence[Path] = ()
) -> Log:
    form = detect(table.columns, chosen)
    found = locate(form, chosen, table.columns)
    check_columns(table, form, found, chosen)
    cells = {name: cells_of(table, name, columns) for name, columns in found.items() if columns}
    period_end = cells.pop("period_end", None)
    cells.pop("requests", None)
    totals.skip_totals(table, cells["prompt_tokens"])
    if form.yaml_header:
        table.skip(WARM_UP, np.arange(len(table.keep)) < blis.warm_up(headers))
    for skip in form.skips + COMMON_SKIPS:
        apply_skip(table, skip)
    shares = Shares(table, form, found)
    table.columns = {}  # so that each column's text is freed once it is parsed

    if options.decimal:
        table.decimal = "." if options.decimal == "point" else ","
    numeric = {name: cells[name] for name in cells if name not in LABELS}
    remedy = "Give the decimal mark: --decimal point or --decimal comma."
    marks = decimal_marks(table, numeric | shares.numeric, {*WHOLE, *shares.numeric}, remedy)
    for name, text in (form.derive(cells, marks) if form.derive else {}).items():
        cells[name], marks[name] = text, "."
    labels = _labels(form, found, {name: cells.pop(name) for name in LABELS & cells.keys()})

    def instants(name: str) -> Times:
        column = found[name][0].name
        return read_times(table, cells.pop(name), column, form.unit, marks[name], options)

    def period_ends() -> Ints | None:
        if period_end is None or not times:
            return None
        unit = times.unit if times.unit != "date" else None
        return read_times(table, period_end, "", unit, marks["arrival"], options).ns

    undated = None  # where a turn may have only its pause
    if {"arrival", "think"} <= cells.keys() and "session_id" in labels:
        undated = matches(cells["arrival"], NOTHING) & ~matches(labels["session_id"], NOTHING)
    times = instants("arrival") if "arrival" in cells and not options.rate else None
    log = Log(table, form, _lengths(table, cells, marks, shares, labels.get("model")), labels)
    shares.warn_of_the_rest()
    table.warnings += [form.doubt] if form.doubt else []
    for name in ("ttft", "e2e", "think"):
        if name in cells:
            usual = form.think_unit if name == "think" else form.latency_unit
            unit = unit_in(found[name][0].name) or usual
            scale = {"s": 1e3, "ms": 1, "us": 1e-3, "ns": 1e-6}[unit]
            log.numbers[f"{name}_ms"] = floats(cells[name], marks[name], unit) * scale
    if times:
        if undated is not None and undated.any():
            _date_by_pauses(log, times, undated)
        table.skip(BAD_TIME, times.ns == MISSING)
        table.skip("negative time", times.ns < 0)
        ends = {name: instants(name).ns for name in INSTANTS & cells.keys()}
        _add_latencies(log, ends.pop("sent", times.ns), ends)
        log.clock, log.time_unit = one_clock(table, times, options.time_zone), times.unit
        log.numbers["arrival_ns"] = times.ns
        if options.time_zone:
            log.not_turns(times.local & ~table.keep)  # their times were not converted
        if form.name != "native" and not form.own_clocks:
            lengths = [log.numbers[name] for name in LENGTHS]
            series = [labels[name] for name in labels.keys() & {"model", "tenant"}]
            totals.check_periods(table, times.ns, period_ends, lengths, series)
        table.warnings += [form.caveat] if form.caveat else []
    elif "arrival" in cells:
        table.warnings.append("--rate replaced the log's own arrival times.")
    elif not options.rate:
        raise InputError(
            "It has lengths but no arrival times. Give requests per second with --rate, or name "
            f"the time column with --columns arrival=NAME. Its columns: {table.safe_names()}."
        )
    _add_settings(log, {name: floats(cells[name], marks[name]) for name in WHOLE & cells.keys()})
    return log


def _date_by_pauses(log: Log, times: Times, undated: Mask) -> None:
    """Give a turn without a time that of its session's row before it, plus its pause."""
    before = earlier_alike(encode(log.labels["session_id"])[1])
    gap_ms = log.numbers["think_ms"].copy()
    if "e2e_ms" in log.numbers:
        gap_ms += np.nan_to_num(log.numbers["e2e_ms"][before]).clip(0)
    before[~undated | ~(gap_ms >= 0)] = -1
    first = roots(before)
    since = added_up(before, np.where(before >= 0, gap_ms * 1e6, 0))
    dated = (before >= 0) & (times.ns[first] >= 0) & (since < MAX_ARRIVAL_NS / 2)
    times.ns[dated] = times.ns[first[dated]] + np.rint(since[dated]).astype(np.int64)
    times.local[dated] = times.local[first[dated]]
    if dated.any():
        log.table.warnings.append(
            f"{dated.sum():,} turns have a pause but no arrival time. Without --closed-loop, each "
            "is sent that long after the turn before it, and its latency if the log has one."
        )


def apply_skip(table: Table, skip: Skip) -> None:
    def present(names: str) -> list[Text]:
        return [table.columns[name] for name in map(key, names.split()) if name in table.columns]

    for cells in present(skip.columns):
        rows = ~matches(cells, skip.pattern) if skip.unless else matches(cells, skip.pattern)
        for excuse in present(skip.spared_by):
            rows &= matches(excuse, NOTHING)
        table.skip(skip.reason, rows)


def cells_of(table: Table, field: str, columns: list[Column]) -> Text:
    """Each row's first non-blank cell. `date+time` joins two columns; `Shares` adds up counts."""

    def cells(column: Column) -> Text:
        *date, last = parts = [table.columns[name] for name in column.keys]
        if not date or field in LENGTHS:
            return parts[0]
        joined = pc.binary_join_element_wise(*date, last, scalar(" "))
        return pc.if_else(to_arrow(matches(last, r"\d\d?:.*")), joined, last)

    return functools.reduce(coalesce, map(cells, columns))


def _labels(form: Format, found: Found, labels: dict[str, Text]) -> dict[str, Text]:
    if form.name == "native":  # which writes a would-be formula after an apostrophe
        for name in labels.keys() & {"request_id", "tenant"}:
            if pc.any(pc.starts_with(labels[name], "'")).as_py():
                labels[name] = pc.replace_substring_regex(labels[name], f"(?s)^'({FORMULA})", r"\1")
    if "tenant" in labels and re.search("key|token|auth|secret", key(found["tenant"][0].name)):
        labels["tenant"] = _pseudonyms(labels["tenant"])
    return labels


def _pseudonyms(keys: Text) -> Text:
    values, codes = distinct(keys)
    digests = (k and hashlib.sha256(k.encode()).hexdigest()[:8] for k in values)
    return strings(digests).take(to_arrow(codes))


def _lengths(
    table: Table,
    cells: dict[str, Text],
    marks: Mapping[str, str],
    shares: Shares,
    models: Text | None,
) -> dict[str, Any]:
    lengths, absent = {}, {}
    for name in LENGTHS:
        text = cells.pop(name)
        lengths[name] = values = floats(text, marks[name])
        values[(values < 0) | (values != np.floor(values))] = np.nan
        if np.isnan(values).any():
            absent[name] = matches(text, NOTHING)
        del text
        pa.default_memory_pool().release_unused()
    cached = shares.settle(lengths, marks, models)
    for name, values in lengths.items():
        if name in absent:
            table.skip(NO_COUNTS, np.isnan(values) & absent[name])
            table.skip(BAD_COUNT, np.isnan(values))
        if (huge := (values > MAX_TOKENS) & table.keep).any():
            raise InputError(
                f"{name} on {table.where(huge)} is over the limit of {MAX_TOKENS:,}. "
                "Mend that row, or name the right column with --columns."
            )
    if cached is not None:
        lengths["cached_tokens"] = np.minimum(cached, lengths["prompt_tokens"])
    for values in lengths.values():
        values[~table.keep] = 0
    return {name: lengths.pop(name).astype(np.int32) for name in list(lengths)}


def _add_latencies(log: Log, start: Ints, ends: Mapping[str, Ints]) -> None:
    """Fill in latencies from instants, where the log does not state them."""
    for end, name in (("first_token", "ttft_ms"), ("finish", "e2e_ms")):
        if end in ends:
            known = (start >= 0) & (ends[end] > start)
            if end == "first_token" and "finish" in ends:  # unstreamed replies repeat the finish
                known &= (ends[end] != ends["finish"]) | (log.numbers["output_tokens"] == 1)
            measured = np.where(known, (ends[end] - start) / 1e6, np.nan)
            stated = log.numbers.get(name, measured)
            log.numbers[name] = np.where(np.isnan(stated), measured, stated)


def _add_settings(log: Log, columns: Mapping[str, NDArray[np.float64]]) -> None:
    """Add the optional whole-number columns. A bad cell there costs no request."""
    table = log.table
    if (priority := columns.get("priority")) is not None:
        usable = (np.abs(priority) < 2**53) & (priority == np.floor(priority))
        log.numbers["priority"] = np.where(usable, priority, 0).astype(np.int64)
        if (bad := ~usable & table.keep).any():
            table.warnings.append(
                f"{bad.sum():,} requests have no whole-number priority, the first on "
                f"{table.where(bad)}; they were given 0."
            )
    if (cap := columns.get("max_tokens")) is not None:
        output = log.numbers["output_tokens"]
        cap = np.where(cap > 0, np.minimum(cap, MAX_TOKENS), MAX_TOKENS)
        log.numbers["max_tokens"] = np.maximum(cap, output).astype(np.int32)
        if (over := (output > cap) & table.keep).any():
            table.warnings.append(
                f"{over.sum():,} outputs are longer than their max_tokens, the first on "
                f"{table.where(over)}; max_tokens was raised to match."
            )
    if (spans := columns.get("tokens_per_hash")) is not None:
        stated = np.unique(spans[table.keep & (spans >= 1) & (spans <= MAX_TOKENS)])
        log.tokens_per_hash = int(stated[0]) if len(stated) == 1 else None
