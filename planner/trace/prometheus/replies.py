"""The series in saved replies, however those were put together."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np

from planner.errors import InputError
from planner.trace.intervals import Floats
from planner.trace.nested import Record, object_in, objects_in
from planner.trace.prometheus import names
from planner.trace.records import outermost
from planner.trace.table import Table, printable

MAX_SAMPLES = 50_000_000
MARKS = re.compile(
    rb'"resultType"\s*:\s*"(matrix|vector|scalar)"|"__name__"\s*:'
    rb'|"metric"\s*:\s*\{[^{}]*\}\s*,\s*"values?"\s*:\s*\['
    rb'|"values"\s*:\s*\[\s*\[\s*[\d.]+\s*,\s*"|^\W*status"\s*:\s*"error"\s*,\s*"errorType"'
)
# A metric, or a plain sum of it. Any other function changes what its values mean.
GROUPING = r"(?:\s*(?:by|without)\s*\([^()]*\))?"
PLAIN = re.compile(
    rf"\s*(?:sum{GROUPING}\s*\(\s*)?([\w:]+)\s*(?:\{{[^{{}}]*\}})?\s*\)?{GROUPING}\s*"
)
RAW = (
    "Query the counters as they are, with no function around them: "
    '{__name__=~"vllm:.*|sglang:.*"}. `servecast trace fetch URL` does so.'
)


@dataclass(frozen=True)
class Series:
    name: str  # as `names.known` gives it
    labels: dict[str, str]
    times: Floats  # in seconds
    values: Floats
    summed: bool  # whether a query added it up from others


@dataclass(frozen=True)
class Replies:
    series: list[Series]
    empty: int  # how many had none


def is_reply(head: bytes) -> bool:
    return bool(MARKS.search(head.replace(b"\0", b"")))


def read_replies(table: Table, blocks: Iterator[str]) -> Replies:
    """The series that are of use. A damaged page fails the file, or traffic would be lost."""
    found: list[Series] = []
    others: dict[str, None] = {}
    samples = empty = 0
    for _, record in outermost(table, blocks):
        replies = (record, *objects_in(list(record.values())))
        empty += sum(object_in(reply.get("data")).get("result") == [] for reply in replies)
        for series in series_in(record, PurePath(table.origin).stem, others):
            found.append(series)
            check_samples(samples := samples + len(series.times))
    for entry in table.skipped.values():
        raise InputError(f"The JSON is cut off or damaged at line {entry.first[0]}. Save it again.")
    derived = [name for name in others if "(" in name or not name]
    if derived and not found:
        unnamed = "Its series have no metric name, as after rate(), increase() or sum()"
        what = f"It holds the result of {printable(derived[0])}" if derived[0] else unnamed
        raise InputError(
            f"{what}. A rate is averaged over a window, which hides bursts and gives no counts, "
            f"and a sum without its name does not say what it counts. {RAW}"
        )
    if not found and table.alone:
        listed = ", ".join(map(printable, list(others)[:5]))
        raise InputError(
            f"It has none of the counters of vLLM or SGLang that are read, only {listed}. {RAW}"
            if others
            else "The reply is empty: no series matched in that range. Check the query and times."
        )
    return Replies(found, empty)


def series_in(
    saved: Any, title: str = "", others: dict[str, None] | None = None
) -> Iterator[Series]:
    """`title` may name series that have lost their name. `others` gains those that are not read."""
    for labels, times, values, query in _each_series(saved, title):
        plain, own = PLAIN.fullmatch(query), labels.pop("__name__", "")
        if name := names.known(own or (plain[1] if plain else "")):
            yield Series(name, labels, *_numbers(times, values, name), summed=not own)
        elif others is not None:
            others[own or (query if re.search(names.PREFIX, query) else "")] = None


def check_samples(count: int) -> None:
    if count > MAX_SAMPLES:
        raise InputError(
            f"That is over the limit of {MAX_SAMPLES:,} samples. Use a shorter range or a longer "
            "step."
        )


def _each_series(
    value: Any, query: str = "", depth: int = 0
) -> Iterator[tuple[dict[str, str], Any, Any, str]]:
    """Labels, times and values, and the query or name that they were saved under."""
    if depth > 12:
        return
    if isinstance(value, list):
        for item in value:
            yield from _each_series(item, query, depth + 1)
    if not isinstance(value, dict):
        return
    check_reply(value)
    said = (value.get(key) for key in ("query", "expr", "name", "metric"))
    query = next((text for text in said if isinstance(text, str)), query)
    if isinstance(value.get("metric"), dict):
        yield _labels(value["metric"]), *_samples(value), query
    elif fields := objects_in(object_in(value.get("schema")).get("fields")):  # a Grafana frame
        if isinstance(columns := object_in(value.get("data")).get("values"), list):
            for field, values in zip(fields[1:], columns[1:], strict=False):
                yield _labels(object_in(field.get("labels"))), columns[0], values, query
    else:
        for key, item in value.items():
            yield from _each_series(item, key if re.search(names.PREFIX, key) else query, depth + 1)


def check_reply(reply: Record) -> None:
    if reply.get("status") == "error":
        raise InputError(f"Prometheus answered with an error: {_quoted(reply.get('error'))}.")
    if "status" in reply and (reply.get("warnings") or reply.get("isPartial")):
        said = f", with the warning {_quoted(reply['warnings'])}" if reply.get("warnings") else ""
        raise InputError(
            f"Prometheus gave a partial reply{said}, so traffic may be missing. Query again once "
            "all of its stores answer."
        )


def _quoted(text: Any) -> str:
    return repr(str(text[0] if isinstance(text, list) and text else text)[:300])


def _labels(labels: Record) -> dict[str, str]:
    return {name: str(value) for name, value in labels.items()}


def _samples(series: Record) -> tuple[Any, Any]:
    if "timestamps" in series:  # VictoriaMetrics' export
        return series["timestamps"], series.get("values")
    if "value" in series:
        raise InputError(
            "It is the reply to an instant query, which has one value for each counter and says "
            "nothing of when requests came. Use query_range, or `servecast trace fetch URL`."
        )
    pairs = series.get("values")
    if not isinstance(pairs, list) or not all(type(p) is list and len(p) == 2 for p in pairs):
        return None, None
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def _numbers(times: Any, values: Any, name: str) -> tuple[Floats, Floats]:
    """Without NaN, which marks a sample that is not there."""
    try:
        seconds = np.fromiter(map(float, times), float)
        counts = np.fromiter(
            (float("nan" if v is None else v) for v in values), float, len(seconds)
        )
    except (TypeError, ValueError, OverflowError):
        raise InputError(
            f"The samples of {name} are not pairs of a time and a number. Save the reply again."
        ) from None
    if not ((seconds >= 0) & (seconds < 1e14)).all() or ((counts < 0) | (counts > 1e18)).any():
        raise InputError(f"{name} has a time or a value that no counter could have. {RAW}")
    seconds = np.where(seconds > 1e11, seconds / 1000, seconds).round(3)  # from milliseconds
    return seconds[~np.isnan(counts)], counts[~np.isnan(counts)]
