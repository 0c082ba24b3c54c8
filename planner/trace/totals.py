"""Refusing rows that add up many requests, and are not usage buckets that can be read."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from planner.errors import InputError
from planner.trace.arrays import Text, encode, filled, matches
from planner.trace.fields import HOW_TO_MAP
from planner.trace.numbers import floats
from planner.trace.table import Table, key, printable
from planner.trace.trace import NS, Ints, Mask

TOTALS = "totals of several requests"
MINUTE, HOUR, DAY = 60 * NS, 3600 * NS, 86_400 * NS
STEP = 15 * NS  # metrics are sampled at multiples of this
MARKS = {  # columns, and what they hold in such a row
    "object": r"batch|bucket|organization\.usage.*",
    "type": "message_batch",
    "call_type": ".*batch.*",
    "gen_ai.operation.name": "invoke_(agent|workflow)",
}
REQUEST_COUNT = re.compile(
    "(.*usage|metrics|sum|total)?(n|num|numberof|count)?"
    "(api|llm|model|successful|chat|completion|inference|(azure)?openai)?"
    "((req|request|invocation|call|observation)(s|s?count)(total|sum)?)|(sample)?count|numturns"
)
PERIODS = re.compile(
    "(bucket|window|period|interval|usage)(start|date|width).*|timebucket|startingat|granularity"
    "|aggregationtimestamp|minute|hour|day|week|month"
)
METRICS = re.compile(
    "(data)?resulttype|metricdataresults|datapoints|resourcemetrics|timeseries|metric(name)?"
    "|results|(sum|avg|average|mean|total|rate|increase|uncached)(of)?(input|prompt)tokens?(count)?"
    "|.*(input|prompt)token(s|count)(total|sum|average).*|(vllm|sglang).*tokens.*"
)
# Median prompt and output of rows on whole minutes, beyond which they are taken for totals.
UNLIKELY, IMPOSSIBLE = (100_000, 2000), (1_000_000, 32_000)


class TotalsError(InputError):
    def __init__(self, evidence: str, otherwise: str = "") -> None:
        super().__init__(
            f"Its rows are totals, not requests: {evidence}. Totals are read only as periods of "
            "one length, each with a count of requests (--columns requests=NAME) and sums of "
            "tokens, or as the JSON of Prometheus range queries (`servecast trace fetch URL`). "
            "Export one of those, or a log with a row for each request."
            + (f" If each row is one request, {otherwise}." if otherwise else "")
        )


def check_head(head: bytes) -> None:
    if re.search(rb"(?m)^# TYPE \S+ (counter|gauge|histogram)|^(vllm|sglang):\w+[{ ]", head):
        raise TotalsError("it is one scrape of /metrics, which says nothing of when they came")


def check_names(table: Table, times: Sequence[str], counts: Sequence[str]) -> None:
    """Judge the columns found for times and token counts; where none was, all the file's."""
    suspects = [name for name in times or table.names if PERIODS.fullmatch(key(name))]
    suspects += [name for name in counts or table.names if METRICS.fullmatch(key(name))]
    if not counts or not len(table.keep):
        suspects += [name for name in table.names if REQUEST_COUNT.fullmatch(key(name))]
    if suspects:
        remedy = f"name its columns with {HOW_TO_MAP}, or rename that one"
        raise TotalsError(f"it has the column {printable(suspects[0])}", remedy)


def skip_totals(table: Table, prompts: Text) -> None:
    """Skip the rows that say they are totals, and refuse a file that has no others."""
    found: dict[str, Mask] = {}
    for column, cells in table.columns.items():
        if REQUEST_COUNT.fullmatch(column) and (floats(cells) > 1).any():
            found[f"{table.spelled(column)} counts the requests in each"] = filled(cells)
    for name, pattern in MARKS.items():
        if (
            key(name) in table.columns
            and (rows := matches(table.columns[key(name)], pattern)).any()
        ):
            found[f"their {name} says so"] = rows
    for rows in found.values():
        table.skip(TOTALS, rows)
    if found and not (table.keep & ~matches(prompts, "0?")).any():
        raise TotalsError(next(iter(found)), "remove that column")


def check_periods(
    table: Table,
    starts: Ints,
    ends: Callable[[], Ints | None],
    lengths: Sequence[Ints],
    labels: Sequence[Text],
) -> None:
    """Unmarked totals show in their times: rows are whole multiples of STEP apart."""
    keep = table.keep
    if (np.diff(starts[:1000][keep[:1000]]) % STEP).any() or (np.diff(starts[keep]) % STEP).any():
        return
    starts = starts[keep]
    if len(starts) and (finish := ends()) is not None:
        widths = np.unique(finish[keep] - starts)
        if widths.all() and not (widths % MINUTE).any():
            raise TotalsError("each covers a period of whole minutes")
    if len(gaps := np.diff(np.unique(starts))) < 2:
        return
    series = np.column_stack([starts, *(encode(cells)[1][keep] for cells in labels)])
    # Rows of one hour or day may be told apart by a column that is not read, such as a key's.
    one_each = gaps.min() >= HOUR or len(np.unique(series, axis=0)) == len(starts)
    regular = np.median(gaps) == gaps.min() and one_each
    if regular and not (starts % DAY).any():
        raise TotalsError("there is one for each day")
    medians = np.array([np.median(tokens[keep]) for tokens in lengths])
    if (medians > (UNLIKELY if regular else IMPOSSIBLE)).any():
        raise TotalsError(
            "they are whole periods apart, and hold more tokens than a request would",
            "write it in the native format: arrival_s,prompt_tokens,output_tokens",
        )
    if regular and len(starts) >= 5:
        table.warnings.append(
            f"There is one row every {gaps.min() / NS:,.0f} s. If each is a total for that period, "
            "the load is misread: give a log with a row for each request."
        )
