"""Which rows of the logs are kept, and the report on the others."""

import functools
import itertools
import unicodedata
from collections import Counter

import numpy as np
import pyarrow as pa

from planner.errors import InputError
from planner.trace.arrays import chunks, coalesce, distinct, encode, matches, strings
from planner.trace.formats import CANCELLED, FAILED, NOTHING, REJECTED
from planner.trace.log import BAD_COUNT, BAD_TIME, Log
from planner.trace.table import MALFORMED
from planner.trace.trace import NS, check_rows, offsets_of

NO_OUTPUT, REPEATED = "no output tokens", "another line of the same request"
IDS = ("request_id", "response_id", "span")
LONGEST_REQUEST_NS = 600 * NS


def skip_repeats(logs: list[Log]) -> None:
    """Keep one line of each request: its fullest, at the time of its first.

    Ids get reused, so lines must also have equal prompts and lie close in time.
    """
    dated = [log for log in logs if log.clock not in (None, "offsets")]
    for group in (dated, *([log] for log in logs if log.clock in (None, "offsets"))):
        if named := [log for log in group if log.labels.keys() & IDS]:
            _skip_repeats(named)


def _skip_repeats(logs: list[Log]) -> None:
    each = (
        functools.reduce(coalesce, (log.labels[name] for name in IDS if name in log.labels))
        for log in logs
    )
    values, ids = encode(pa.chunked_array([part for cells in each for part in chunks(cells)]))
    if len(values) == len(ids):
        return
    usable = np.concatenate([log.table.keep for log in logs]) & ~matches(values, NOTHING)[ids]
    prompt, output, times = (
        np.concatenate([log.numbers.get(name, np.zeros(len(log.table.keep), int)) for log in logs])
        for name in ("prompt_tokens", "output_tokens", "arrival_ns")
    )
    if all(log.format.unique_ids for log in logs):
        prompt[:] = 0
    reach = 0 if logs[0].clock == "offsets" else LONGEST_REQUEST_NS
    rows = np.flatnonzero(usable)
    rows = rows[np.lexsort((times[rows], prompt[rows], ids[rows]))]
    opens = np.ones(len(rows), bool)
    opens[1:] = (np.diff(ids[rows]) != 0) | (np.diff(prompt[rows]) != 0)
    opens[1:] |= np.diff(times[rows]) > reach
    fullest = rows[np.lexsort((output[rows], opens.cumsum()))][np.roll(opens, -1)]
    times[fullest], usable[fullest] = times[rows[opens]], False
    bounds = offsets_of(np.array([len(log.table.keep) for log in logs]))
    for log, (start, end) in zip(logs, itertools.pairwise(bounds), strict=True):
        log.table.skip(REPEATED, usable[start:end])
        log.not_turns(usable[start:end])
        if log.clock:
            log.numbers["arrival_ns"] = times[start:end]


def skip_empty(logs: list[Log]) -> None:
    for log in logs:
        log.table.skip(NO_OUTPUT, log.numbers["output_tokens"] == 0)
        log.table.skip("empty prompt", log.numbers["prompt_tokens"] == 0)


def skip_outer_spans(logs: list[Log]) -> None:
    """A client, a gateway and the server may each report one request. Keep the innermost."""
    logs = [log for log in logs if {"span", "parent"} <= log.labels.keys()]
    if not logs:
        return
    traces, spans, parents, models = (
        [cell for log in logs for cell in log.label(name).to_pylist()]
        for name in ("trace", "span", "parent", "model")
    )
    position = {(traces[row], span): row for row, span in enumerate(spans) if span}
    outer = np.zeros(len(spans), bool)
    for row in np.flatnonzero(np.concatenate([log.table.keep for log in logs])).tolist():
        above = position.get((traces[row], parents[row]))
        while above is not None and above != row:
            models[row] = models[row] or models[above]  # vLLM's spans name no model
            if outer[above]:
                break
            outer[above], above = True, position.get((traces[row], parents[above]))
    bounds = offsets_of(np.array([len(log.table.keep) for log in logs]))
    for log, (start, end) in zip(logs, itertools.pairwise(bounds), strict=True):
        log.table.skip("outer span of another request", outer[start:end])
        log.not_turns(outer[start:end])
        log.labels["model"] = strings(models[start:end])


def choose(logs: list[Log], field: str, only: str | None) -> list[str]:
    """Keep one model or tenant. Without a choice, return a warning if there are several."""
    counts: Counter[str] = Counter()
    choice = unicodedata.normalize("NFC", only or "").casefold()
    for log in logs:
        wanted = np.zeros(len(log.table.keep), bool)
        for name in log.labels.keys() & {field, f"{field}_group"}:
            names, codes = distinct(log.labels[name])
            wanted |= np.array([value.casefold() == choice for value in names], bool)[codes]
            if name == field:
                kept = np.bincount(codes[log.table.keep], minlength=len(names)).tolist()
                for value, count in zip(names, kept, strict=True):
                    counts[value] += count
        if only:
            log.table.skip(f"another {field}", ~wanted)
    del counts[""]
    counts = +counts
    listed = ", ".join(f"{name[:80]!r} ({count:,})" for name, count in counts.most_common(8))
    if len(counts) > 8:
        listed += ", …"
    if only and not any(log.table.keep.any() for log in logs):
        found = f"It has {listed}." if counts else f"Name its column with --columns {field}=NAME."
        raise InputError(f"No request in the log is for {field} {only!r}. {found}")
    if only or len(counts) < 2:
        return []
    return [f"The log mixes {field}s, all counted as one: {listed}. Choose with --only-{field}."]


def _plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def account(logs: list[Log]) -> tuple[dict[str, int], list[str]]:
    """Count skipped rows by reason and word the warnings. Refuse a log that is mostly lost."""
    tables = [log.table for log in logs]
    skipped: Counter[str] = Counter()
    places: dict[str, str] = {}
    for table in tables:
        for reason, entry in table.skipped.items():
            skipped[reason] += entry.count
            lines = f"{_plural(entry.place, entry.count)} {', '.join(map(str, entry.first))}"
            places.setdefault(reason, f"{table.origin} {lines}" if len(tables) > 1 else lines)
            if skipped[reason] > len(entry.first) and not places[reason].endswith("…"):
                places[reason] += ", …"
    report = [
        f"Skipped {count:,} {_plural('row', count)}: {reason} ({places[reason]})."
        for reason, count in skipped.items()
    ]
    kept = sum(int(table.keep.sum()) for table in tables)
    check_rows(kept)
    if not kept or sum(skipped[reason] for reason in (BAD_COUNT, BAD_TIME, MALFORMED)) > kept + 10:
        problem = "Most rows are unreadable" if kept else "No request is usable"
        raise InputError(
            f"{tables[0].origin}: {problem}. {' '.join(report)} Check the export, or name the "
            "right columns with --columns."
        )
    if lost := sum(skipped[reason] for reason in (FAILED, NO_OUTPUT, REJECTED, CANCELLED)):
        report.append(
            f"Failed, rejected and cancelled requests ({lost:,}) were demand too: with them, "
            f"the rate would be {lost / kept:.1%} higher."
        )
    notes = dict.fromkeys(warning for table in tables for warning in table.warnings)
    return dict(skipped), [*report, *notes]
