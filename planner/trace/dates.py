"""Dates as people write them, to nanoseconds since 1970."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from planner.errors import InputError
from planner.trace.arrays import Text, chunks, distinct, matches, scalar, to_arrow, to_numpy
from planner.trace.numbers import nanoseconds
from planner.trace.trace import NS, Ints, Mask

MISSING = np.iinfo(np.int64).min
HOUR = 3600 * NS
MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
DATE_LIKE = rf".{{0,30}}(\d[-/]\d\d?[-/]\d|\d\.\d\d?\.\d|\d{{8}}T|{MONTH}).{{0,70}}"
# Minutes and seconds are cut out and added back. That keeps nine decimals, and leaves few
# distinct hours for the slow parser.
WITHIN_HOUR = (
    r"(?s)^(?P<head>.*?[^\d+-]\d\d?:)(?P<minutes>[0-5]\d)"
    r"(?::(?P<seconds>[0-6]\d(?:[.,]\d+)?))?(?P<tail>(?:[^\d:.].*)?)$"
)
DAY_AND_MONTH = re.compile(r"(?<![\d:./-])(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)(?!\d)")
ZONE_HOURS = {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8}
ZONE_HOURS |= {"PDT": -7, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9}


class Dates(NamedTuple):
    ns: Ints  # MISSING where a cell is no date
    local: Mask  # written without a zone, and read as if in UTC


def no_dates(count: int) -> Dates:
    return Dates(np.full(count, MISSING), np.zeros(count, bool))


def read_dates(text: Text, order: str | None, alone: bool) -> Dates:
    """`alone` says that these dates are compared with no others."""
    ns, local = no_dates(len(text))
    odd, start = np.zeros(len(text), bool), 0
    for chunk in filter(len, chunks(text)):
        rows = slice(start, start := start + len(chunk))
        if iso := _iso(chunk):
            ns[rows], local[rows] = iso
        else:
            odd[rows] = matches(chunk, DATE_LIKE)
    if odd.any():
        ns[odd], local[odd] = _spelled(text.filter(to_arrow(odd)), order, alone)
    return Dates(ns, local)


def _iso(chunk: Text) -> tuple[Ints, bool] | None:
    bounds = pc.min_max(chunk).as_py()
    if bounds["min"] >= "1970" and bounds["max"] < "2100":  # Arrow wraps far years around
        for zone in ("UTC", None) if re.search(r":.*[Z+-]", bounds["min"]) else (None,):
            try:
                return to_numpy(chunk.cast(pa.timestamp("ns", zone)), np.int64), zone is None
            except pa.ArrowInvalid:
                continue
    return None


def _spelled(text: Text, order: str | None, alone: bool) -> Dates:
    parts = pc.extract_regex(text, WITHIN_HOUR)
    head, minutes, seconds, tail = (pc.struct_field(parts, index) for index in range(4))
    cells, codes = distinct(
        pc.coalesce(pc.binary_join_element_wise(head, tail, scalar("00")), text)
    )

    def counted(part: Text) -> Ints:
        digits = pc.utf8_lpad(pc.coalesce(part, scalar("")), 1, "0")
        return nanoseconds(pc.replace_substring(digits, ",", "."), "s")

    order = order or _order(cells, alone)
    found, local = np.array([_parse(cell, order) for cell in cells], np.int64).T
    ns = found[codes]
    return Dates(
        np.where(ns == MISSING, ns, ns + 60 * counted(minutes) + counted(seconds)),
        local[codes] == 1,
    )


def _order(cells: list[str], alone: bool) -> str:
    days = {found.groups(): found[0] for cell in cells if (found := DAY_AND_MONTH.search(cell))}
    day_first = any(int(first) > 12 or mark == "." for first, mark, _, _ in days)
    month_first = any(int(second) > 12 for _, _, second, _ in days)
    # Within one day the order changes nothing, unless other cells or files spell other dates.
    matters = len(days) > 1 or (days and not (alone and all(map(DAY_AND_MONTH.search, cells))))
    short_years = {year for *_, year in days if len(year) == 2}  # or are they days?
    if (day_first == month_first and matters) or len(short_years) > 1:
        raise InputError(
            f"Dates such as {next(iter(days.values()))} do not show which part is the day. "
            "Give the order with --date-order dmy, mdy or ymd."
        )
    return "dmy" if day_first and not month_first else "mdy"


def _parse(cell: str, order: str) -> tuple[int, bool]:
    from dateutil import parser  # type: ignore[import-untyped, unused-ignore]

    def year_first(found: re.Match[str]) -> str:
        year, month, day = (int(found[(1, 3, 4)[order.index(part)]]) for part in "ymd")
        if year < 100:
            year += 2000
        return f"{year}-{month}-{day}" if month <= 12 else "?"

    cell = DAY_AND_MONTH.sub(year_first, cell, count=1)
    cell = re.sub(r"(?<=/\d{4}):|@|^\[|\[.*\]$|\]$", " ", cell)  # Apache, Kibana and Java
    # dateutil reverses the sign of GMT+1, and a name after an offset adds nothing.
    cell = re.sub(r"(GMT|UTC)(?=[+-])|(?<=[+-]\d{4}) .*", "", cell)
    try:
        # Two defaults give two answers if the cell lacks a year, a month or a day.
        date, other = (
            parser.parse(cell, default=datetime(year, year % 12, year % 12), tzinfos=_zone)
            for year in (2000, 2001)
        )
        if date != other or not 1970 <= date.year < 2100:
            return MISSING, False
        since = date.replace(tzinfo=date.tzinfo or UTC) - datetime.fromtimestamp(0, UTC)
    except InputError:
        raise
    except (ValueError, ArithmeticError):
        return MISSING, False
    return since // timedelta(microseconds=1) * 1000, date.tzinfo is None


def _zone(name: str | None, offset: int | None) -> tzinfo | None:
    if offset is not None:
        return timezone(timedelta(seconds=offset))
    return timezone(timedelta(hours=ZONE_HOURS[name])) if name in ZONE_HOURS else None


def in_utc(wall: Ints, zone: str) -> tuple[Ints, int]:
    """Convert local times in file order. Also count those in an hour that came twice."""
    from zoneinfo import ZoneInfo

    try:
        rules = ZoneInfo(zone)
    except (KeyError, ValueError, OSError):
        raise InputError(f"Unknown time zone {zone!r}. Write one like Europe/Berlin.") from None
    quarters, codes = np.unique(wall // (HOUR // 4), return_inverse=True)
    starts = [datetime.fromtimestamp(q * 900, UTC).replace(tzinfo=rules) for q in quarters.tolist()]
    offsets = [[start.replace(fold=fold).utcoffset() for start in starts] for fold in (0, 1)]
    before, after = np.array(offsets, "timedelta64[ns]").astype(np.int64)[:, codes]
    twice = np.flatnonzero(before > after)
    if np.sign(np.diff(wall)).sum() < 0:  # newest first
        twice = twice[::-1]
    for day in np.unique(wall[twice] // (24 * HOUR)):
        rows = twice[wall[twice] // (24 * HOUR) == day]
        steps = np.diff(wall[rows], prepend=wall[rows[0]])
        if steps.min() < -HOUR // 12:  # where the clock went back
            before[rows[steps.argmin() :]] = after[rows[0]]
    return wall - before, len(twice)


def crosses_clock_change(wall: Ints) -> bool:
    """Whether local times in file order jump on the kind of night when clocks change."""
    steps = np.diff(wall)
    jumps = np.flatnonzero((steps >= HOUR) | (steps < -HOUR // 12))
    ends = wall[np.concatenate([jumps, jumps + 1])]
    month = ends.astype("datetime64[ns]").astype("datetime64[M]").astype(np.int64) % 12 + 1
    hour_of_week = (ends // HOUR - 72) % 168  # from Sunday
    return bool((np.isin(month, (3, 4, 9, 10, 11)) & np.isin(hour_of_week, (1, 2, 3))).any())
