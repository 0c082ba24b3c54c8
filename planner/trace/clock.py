"""Arrival times: dates, epoch times or offsets, in whichever unit, on one clock."""

import re
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.errors import InputError
from planner.trace.arrays import Text, chunks, to_arrow, to_numpy
from planner.trace.dates import MISSING, crosses_clock_change, in_utc, no_dates, read_dates
from planner.trace.numbers import bare_floats, nanoseconds, plain
from planner.trace.options import ReadOptions
from planner.trace.table import Table
from planner.trace.trace import MAX_ARRIVAL_NS, NS, UNITS, Ints, Mask

EPOCH = 10**9 * NS  # no log counts this far from its own start: 32 years
FLOAT_EXACT_NS = 2**50  # 13 days; below it, parsing as a float loses no nanosecond
RECENT = (1.4e18, 2.2e18)  # 2014 to 2039
UNIT_WORDS = {"s": "s|secs?|seconds", "ms": "ms|millis|milliseconds", "us": "[uµμ]s|micros"}
UNIT_WORDS["ns"] = "ns|nanos?"

Kind = Literal["offsets", "absolute times", "dates without a zone"]


class Times(NamedTuple):
    ns: Ints  # MISSING where unreadable; beyond MAX_ARRIVAL_NS where too large; -1 if negative
    local: Mask
    unit: str


def unit_in(name: str) -> str | None:
    """The unit that ends a column's name or a cell, such as `arrival_s` or `20 ms`."""
    for unit, words in UNIT_WORDS.items():
        if re.search(rf"[\W\d_](?:{words})\W*$", name, re.IGNORECASE):
            return unit
    return None


def read_times(
    table: Table, text: Text, name: str, usual: str | None, mark: str, options: ReadOptions
) -> Times:
    """Read a column of instants. `usual` is the unit that its format normally has."""
    stated = options.time_unit or unit_in(name)
    if mark == "." and (values := bare_floats(text)) is not None:
        ns, local = no_dates(len(text))
        rest = ~local
    else:
        ns, local = read_dates(text, options.date_order, table.alone)
        if not (rest := ns == MISSING).any():
            return Times(ns, local, "date")
        text = text if rest.all() else text.filter(to_arrow(rest))
        stated = options.time_unit or unit_in(text[len(text) // 2].as_py()[:40]) or stated
        text = plain(text, mark, stated or usual)
        values = to_numpy(text, np.float64)
    if np.isnan(values).all():
        return Times(ns, local, "date")
    unit = options.time_unit or _unit(table, values, name, stated, usual if rest.all() else "s")
    values *= UNITS[unit]
    found = np.select([values < 0, values >= 0], [-1, MAX_ARRIVAL_NS + 1], MISSING)
    small = (values >= 0) & (values < FLOAT_EXACT_NS)
    large = (values >= FLOAT_EXACT_NS) & (values < MAX_ARRIVAL_NS)
    np.rint(values, out=found, where=small, casting="unsafe")
    exact = (nanoseconds(chunk, unit) for chunk in chunks(text.filter(to_arrow(large))))
    found[large] = np.concatenate([found[:0], *exact])
    ns[rest] = found
    return Times(ns, local, unit)


def _unit(
    table: Table, values: NDArray[np.float64], name: str, stated: str | None, usual: str | None
) -> str:
    middle = np.nanmedian(values[:: len(values) // 1000 + 1 if np.isfinite(values[0]) else 1])
    epoch = next((u for u in UNITS if RECENT[0] < middle * UNITS[u] < RECENT[1]), None)
    expected = stated or usual
    # A named unit stands unless it is impossible, and a usual one if the log starts near zero.
    possible = expected and middle * UNITS[expected] < RECENT[1]
    if expected and (not epoch or (possible and (stated or np.nanmin(values) < middle / 2))):
        if expected == "ms" and not stated and (values > np.floor(values)).any():
            table.warnings.append(
                f"{name} was read in ms, as usual for its format, but has fractions. "
                "If it is in seconds, give --time-unit s."
            )
        return expected
    if not epoch:
        raise InputError(
            f"The times in {name} could be seconds or milliseconds. "
            f"Give their unit with --time-unit {', '.join(reversed(UNITS))}."
        )
    if expected and expected != epoch:
        table.warnings.append(
            f"{name} is normally in {expected}, but was read as epoch {epoch}, going by its size. "
            "If that is wrong, give --time-unit."
        )
    return epoch


def one_clock(table: Table, times: Times, zone: str | None) -> Kind:
    """Require the kept rows to share a clock, and bring local times to UTC in place."""
    ns, local = times.ns, times.local & table.keep
    absolute = (ns >= EPOCH) & table.keep
    if (beyond := (ns > MAX_ARRIVAL_NS) & table.keep).any():
        raise InputError(
            f"The time on {table.where(beyond)} is over a century when read in {times.unit}. "
            "Mend it if the log mixes clocks, or give the right --time-unit."
        )
    if absolute.any() and (offsets := table.keep & ~absolute).any():
        raise InputError(
            f"The log mixes clocks: {table.where(absolute)} has a date or epoch time, but "
            f"{table.where(offsets)} counts from zero or in another unit. Put them on one clock."
        )
    if not local.any():
        return "absolute times" if absolute.any() else "offsets"
    if zone:
        ns[local], repeated = in_utc(ns[local], zone)
        if repeated:
            table.warnings.append(
                f"{repeated:,} times fall in the hour that {zone} repeats; the order of the rows "
                "decided which of the two each belongs to."
            )
        return "absolute times"
    if (zoned := table.keep & ~local).any():
        raise InputError(
            f"The log mixes clocks: {table.where(zoned)} has a time zone, but "
            f"{table.where(local)} has none. Name its zone, as in --time-zone UTC."
        )
    if crosses_clock_change(ns if local.all() else ns[local]):
        table.warnings.append(
            "Times jump on a night when daylight saving may have changed. If they are local, "
            "name the zone, as in --time-zone Europe/Berlin; if not, give --time-zone UTC."
        )
    return "dates without a zone"
