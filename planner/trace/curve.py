"""A load curve: a table of request rates over time, for generated traffic to follow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from planner.errors import InputError, unknown
from planner.trace import tabular
from planner.trace.clock import one_clock, read_times
from planner.trace.numbers import decimal_marks, floats
from planner.trace.options import ReadOptions
from planner.trace.source import MAX_LINE, opened
from planner.trace.table import Table, key
from planner.trace.trace import NS, Mask

TIMES = ("starts", "times", "start", "time", "timestamp", "datetime", "date")
RATES = ("raterps", "requestspers", "arrivalspers", "rps", "qps", "rate")
SERVICES = ("service", "model")

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class LoadCurve:
    edges_s: Floats  # from 0
    rates: Floats  # requests a second, from each edge to the next
    warnings: tuple[str, ...] = ()

    @property
    def duration_s(self) -> float:
        return float(self.edges_s[-1])

    @property
    def mean_rate(self) -> float:
        return float(self.rates @ np.diff(self.edges_s)) / self.duration_s

    def part(self, start_s: float, duration_s: float | None) -> Self:
        """By default to its end."""
        end_s = self.duration_s if duration_s is None else start_s + duration_s
        if not start_s < end_s <= self.duration_s + 1e-6:
            raise InputError(
                f"The load curve lasts {self.duration_s:,.15g} s. Choose a --curve-start and a "
                "--duration within it."
            )
        kept = (self.edges_s[1:] > start_s) & (self.edges_s[:-1] < end_s)
        edges = np.append(self.edges_s[:-1][kept].clip(start_s), end_s) - start_s
        rates, notes = self.rates[kept], self.warnings
        if not rates.any():
            raise InputError("The load curve is zero all that time. Choose another part of it.")
        if idle_s := np.diff(edges)[rates == 0].sum():
            text = f"The load curve is zero for {idle_s:,.15g} s, which gets no requests."
            notes += (f"{text} If that is a gap in the record, remove those rows.",)
        return replace(self, edges_s=edges, rates=rates, warnings=notes)

    def times_at(self, shares: Floats) -> Floats:
        """When each of these shares of all requests has arrived."""
        arrived = np.append(0, np.cumsum(self.rates * np.diff(self.edges_s)))
        return np.asarray(np.interp(shares * arrived[-1], arrived, self.edges_s))


def read_curve(path: Path, service: str | None = None) -> LoadCurve:
    """Each row's rate holds until the next row, and the last for as long as is usual."""
    table = Table(str(path), (*TIMES, *RATES, *SERVICES), alone=True)
    try:
        with opened(path) as stream:
            if stream.head.startswith(b"PK\x03\x04"):
                tabular.read_workbook(table, stream.seekable_copy(), _is_header)
            else:
                tabular.read_delimited(table, stream.blocks(tabular.BLOCK, MAX_LINE), _is_header)
        return _curve(table, service)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _is_header(cells: Sequence[str]) -> bool:
    names = set(map(key, cells))
    return not (names.isdisjoint(TIMES) or names.isdisjoint(RATES))


def _curve(table: Table, service: str | None) -> LoadCurve:
    if not (table.header_found and len(table.lines)):
        raise InputError("A load curve needs the columns start_s and rate_rps, and rows of them.")
    time, rate, group = (
        next((name for name in names if name in table.columns), "")
        for names in (TIMES, RATES, SERVICES)
    )
    _choose(table, group, service)
    cells = {name: table.columns[name] for name in (time, rate)}
    marks, options = decimal_marks(table, cells, set()), ReadOptions()
    times = read_times(table, cells[time], table.spelled(time), "s", marks[time], options)
    rates = floats(cells[rate], marks[rate])
    _refuse(table, times.ns < 0, "has no time that can be read")
    _refuse(table, ~((rates >= 0) & (rates <= 10**9)), "has no rate from 0 to a billion a second")
    one_clock(table, times, None)
    rows = np.flatnonzero(table.keep)
    rows = rows[np.argsort(times.ns[rows], kind="stable")]
    starts = (times.ns[rows] - times.ns[rows[0]]) / NS
    if len(rows) < 2:
        raise InputError("A load curve needs two rows or more.")
    steps = np.diff(starts)
    _refuse(table, np.isin(np.arange(len(rates)), rows[1:][steps == 0]), "repeats a time")
    notes = [*table.warnings]
    for reason, skipped in table.skipped.items():
        notes.append(f"Left out of the load curve, from line {skipped.first[0]}: {reason}.")
    return LoadCurve(np.append(starts, starts[-1] + np.median(steps)), rates[rows], tuple(notes))


def _choose(table: Table, column: str, service: str | None) -> None:
    names = np.array(table.columns[column].to_pylist() if column else [], object)
    known = list(dict.fromkeys(filter(None, names)))
    if service in known:
        table.keep &= names == service
    elif service is not None:
        raise unknown("--service", service, known)
    elif len(known) > 1:
        listed = ", ".join(map(repr, known[:10]))
        raise InputError(f"It has {len(known):,} curves. Choose one with --service: {listed}.")


def _refuse(table: Table, rows: Mask, fault: str) -> None:
    if (rows := rows & table.keep).any():
        raise InputError(f"The row on {table.where(rows)} {fault}. Correct or remove it.")
