"""Usage exports: rows that each give a period's count of requests and its sums of tokens."""

from collections.abc import Mapping

import numpy as np

from planner.errors import InputError
from planner.trace.arrays import Text, matches
from planner.trace.clock import one_clock, read_times
from planner.trace.columns import check_named, locate
from planner.trace.dates import MISSING
from planner.trace.fields import LENGTHS
from planner.trace.formats import COMMON_SKIPS, NOTHING, TRUE, USAGE_BUCKETS
from planner.trace.intervals import Floats, Histogram, Intervals, check_steps
from planner.trace.log import BAD_COUNT, BAD_TIME, Log, apply_skip, cells_of
from planner.trace.numbers import decimal_marks, floats
from planner.trace.options import ReadOptions
from planner.trace.shares import Shares
from planner.trace.table import Table, key
from planner.trace.totals import REQUEST_COUNT
from planner.trace.trace import NS, Ints

SHORTEST_UNMARKED = 5 * NS  # rows that are closer, with nothing to say otherwise, are requests
NOT_REQUESTS = ("numturns",)


def as_buckets(table: Table, chosen: Mapping[str, str], options: ReadOptions) -> Log | None:
    """The table as usage buckets, if its rows count requests and lie on a grid of periods."""
    found = locate(USAGE_BUCKETS, chosen, table.columns)
    counts = [column.keys[0] for column in found["requests"]] or [
        name for name in table.columns if REQUEST_COUNT.fullmatch(name) and name not in NOT_REQUESTS
    ]
    if "requests" in chosen:
        check_named(table, chosen)
    if not (counts and all(found[name] for name in ("arrival", *LENGTHS))):
        return None
    fields = ("arrival", "period_end", "model", "tenant", *LENGTHS)
    cells = {name: cells_of(table, name, found[name]) for name in fields if found[name]}
    cells["requests"] = table.columns[counts[0]]
    empty = matches(cells["requests"], f"{NOTHING}|0([.,]0+)?")
    some_uncounted = (
        empty & ~matches(cells["prompt_tokens"], f"{NOTHING}|0([.,]0+)?")
    ).mean() > 0.5
    if "requests" not in chosen and (
        some_uncounted or (empty | matches(cells["requests"], "1([.,]0+)?")).all()
    ):
        return None

    if options.decimal:
        table.decimal = "." if options.decimal == "point" else ","
    labels: dict[str, Text] = {
        name: cells.pop(name) for name in ("model", "tenant") if name in cells
    }
    shares = Shares(table, USAGE_BUCKETS, found)
    remedy = "Give the decimal mark: --decimal point or --decimal comma."
    whole = {"requests", *LENGTHS, *shares.numeric}
    marks = decimal_marks(table, cells | shares.numeric, whole, remedy)
    times = {
        name: read_times(table, cells[name], found[name][0].name, None, marks[name], options)
        for name in cells.keys() & {"arrival", "period_end"}
    }
    starts = times["arrival"]
    readable = starts.ns != MISSING
    widths = (times["period_end"].ns - starts.ns)[readable] if "period_end" in times else None
    if not (step := _step(starts.ns[readable], widths, marked="requests" in chosen)):
        return None

    for skip in COMMON_SKIPS[:-1]:  # the last is of a request's error, and here that is a count
        apply_skip(table, skip)
    numbers = {name: floats(cells[name], marks[name]) for name in ("requests", *LENGTHS)}
    cached = shares.settle(numbers, marks, labels.get("model"))
    idle = empty & ~(numbers["prompt_tokens"] > 0)
    table.keep &= ~idle
    table.skip(BAD_TIME, starts.ns < 0)
    for values in numbers.values():
        table.skip(BAD_COUNT, ~((values >= 0) & (values < 1e15)))
    table.skip(BAD_COUNT, numbers["requests"] == 0)
    shares.warn_of_the_rest()
    _warn_of_pages(table, starts.ns)
    if cached is not None:
        numbers["cached_tokens"] = cached
    clock = one_clock(table, starts, options.time_zone)
    columns = {**numbers, "arrival_ns": starts.ns, "step_ns": np.full(len(idle), step)}
    return Log(table, USAGE_BUCKETS, columns, labels, clock, starts.unit)


def _step(starts: Ints, widths: Ints | None, marked: bool) -> int | None:
    """The length of a period. An end may be written as the period's last second."""
    gaps = np.diff(np.unique(starts))
    if widths is not None and len(widths) and widths.min() > 0 and np.ptp(widths) == 0:
        width = int(widths[0])
        lengths = np.array([width, (width // NS + 1) * NS])
        return next((int(length) for length in lengths if not (gaps % length).any()), None)
    if len(gaps) and not (gaps % gaps.min()).any() and (marked or gaps.min() >= SHORTEST_UNMARKED):
        return int(gaps.min())
    if marked:
        raise InputError(
            "Its rows do not start whole periods apart, so they are not usage buckets of one "
            "length. Check the column of times, or export it again."
        )
    return None


def _warn_of_pages(table: Table, starts: Ints) -> None:
    more = table.columns.get(key("has_more"))
    if table.alone and more is not None and matches(more, TRUE)[starts == starts.max()].all():
        table.warnings.append(
            "The export's last page says that it has more. Any later peak is missing: fetch every "
            "page, and give them all."
        )


def intervals_of(logs: list[Log]) -> tuple[Intervals, list[str]]:
    """The kept rows of every file, added up by period."""

    def column(name: str) -> Floats:
        blank = (np.zeros(len(log.table.keep)) for log in logs)
        parts = (log.numbers.get(name, zeros) for log, zeros in zip(logs, blank, strict=True))
        return np.concatenate([part[log.table.keep] for log, part in zip(logs, parts, strict=True)])

    steps, since = np.unique(column("step_ns")), column("arrival_ns") - column("arrival_ns").min()
    if len(steps) > 1 or len({log.clock for log in logs}) > 1 or (since % steps[0]).any():
        raise InputError("The files differ in their periods or clocks. Export them alike.")
    period = (since // steps[0]).astype(np.int64)
    check_steps(steps[0] / NS, period.max(), "Export buckets")
    amounts = np.array([column(name) for name in ("requests", *LENGTHS, "cached_tokens")])
    # Exports that overlap repeat rows. Within one file, equal rows are of different keys or users.
    file = np.arange(len(logs)).repeat([log.table.keep.sum() for log in logs])
    _, first, alike = np.unique(np.vstack([period, amounts]), True, True, axis=1)
    kept = file == file[first][alike]
    requests, prompt, output, cached = (np.bincount(period[kept], row[kept]) for row in amounts)
    notes = []
    if repeats := np.count_nonzero(~kept):
        notes.append(f"{repeats:,} rows repeat those of another file, and count once.")
    if len(requests) > 10 and all((np.diff(sums) > 0).all() for sums in (requests, prompt, output)):
        notes.append(
            "Every period has more than the one before. If the rows are running totals, the load "
            "is far overstated: export each period's own."
        )
    intervals = Intervals(
        USAGE_BUCKETS.name,
        steps[0] / NS,
        requests.astype(float),
        Histogram.unbinned(requests.astype(float), prompt.astype(float)),
        Histogram.unbinned(requests.astype(float), output.astype(float)),
        (cached / prompt.clip(1)).clip(0, 1) if cached.any() else None,
    )
    return intervals, notes
