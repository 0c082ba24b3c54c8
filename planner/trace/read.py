"""Request logs, usage buckets or metrics into one `Trace`."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import pyarrow as pa

from planner.deployment import flag
from planner.errors import InputError
from planner.trace import buckets, columns, records, tabular, totals
from planner.trace.fields import parse_columns
from planner.trace.filters import account, choose, skip_empty, skip_outer_spans, skip_repeats
from planner.trace.formats import USAGE_BUCKETS
from planner.trace.log import Log, understand
from planner.trace.merge import merge
from planner.trace.options import ReadOptions
from planner.trace.prometheus import fleet, replies
from planner.trace.source import MAX_DOCUMENT, MAX_LINE, LogFile, opened
from planner.trace.synthesis import synthesize
from planner.trace.table import Table
from planner.trace.trace import Trace

if TYPE_CHECKING:
    from pandas import DataFrame

__all__ = ["ReadOptions", "read_trace"]

Source: TypeAlias = "str | Path | bytes | DataFrame"  # "-" is standard input


def read_trace(
    sources: "Source | Sequence[Source]",
    options: ReadOptions = ReadOptions(),  # noqa: B008
    name: str = "The log",
) -> Trace:
    """Read paths, the bytes of files, or pandas frames, and merge them by arrival.

    Messages call a source by its path, or else by `name`.
    """
    sources = list(sources) if isinstance(sources, list | tuple) else [sources]
    headers = [Path(s) for s in sources if isinstance(s, str | Path) and Path(s).suffix == ".yaml"]
    files = [
        _read(source, name, options, headers, alone=len(sources) == 1)
        for source in sources
        if not (isinstance(source, str | Path) and Path(source) in headers)
    ]
    if not files:
        raise InputError("No request log was given. A YAML header needs its CSV file.")
    logs = [file for file in files if isinstance(file, Log)]
    summed = [log.format is USAGE_BUCKETS for log in logs]
    if 0 < len(logs) < len(files) or 0 < sum(summed) < len(logs):
        raise InputError(
            "Give request logs, usage buckets or Prometheus metrics, but only one kind: they may "
            "count the same requests. To add them up, `servecast trace convert` each first."
        )
    if not logs or any(summed):
        _check_options(options, of_metrics=not logs)
    if not logs:
        return _from_metrics([file for file in files if not isinstance(file, Log)], options)
    del files
    skip_repeats(logs)
    skip_empty(logs)
    skip_outer_spans(logs)
    warnings = choose(logs, "model", options.only_model)
    choose(logs, "tenant", options.only_tenant)
    skipped, report = account(logs)
    logs = [log for log in logs if log.table.keep.any()]
    if any(summed):
        intervals, notes = buckets.intervals_of(logs)
        trace = replace(synthesize(intervals, options.seed), time_unit=logs[0].time_unit)
        warnings += notes
    else:
        trace = merge(logs, options)
    del logs
    pa.default_memory_pool().release_unused()  # or a replay would sit on top of the freed text
    return replace(trace, skipped=skipped, warnings=(*report, *warnings, *trace.warnings))


def _check_options(options: ReadOptions, of_metrics: bool) -> None:
    refused = ["rate", "run", "tokens_per_hash", *(["only_tenant", "columns"] * of_metrics)]
    for option in refused:
        if getattr(options, option) is not None:
            kind = "Prometheus metrics" if of_metrics else "usage buckets"
            raise InputError(f"{flag(option)} does not apply to {kind}. Leave it out.")


def _from_metrics(files: list[replies.Replies], options: ReadOptions) -> Trace:
    if not (series := [each for file in files for each in file.series]):
        raise InputError(f"The replies hold no counter of vLLM or SGLang. {replies.RAW}")
    intervals, notes = fleet.intervals_of(series, options.only_model)
    if empty := sum(file.empty for file in files):
        notes.append(f"{empty:,} replies are empty. If they are of other times, those are missing.")
    return synthesize(intervals, options.seed).warn(*notes)


def _read(
    source: Source, name: str, options: ReadOptions, headers: list[Path], alone: bool
) -> Log | replies.Replies:
    chosen = parse_columns(options.columns)
    origin = name
    if isinstance(source, str | Path):
        origin = "Standard input" if str(source) == "-" else str(source)
    table = columns.new_table(origin, chosen, alone)
    is_header = functools.partial(columns.is_header, table, chosen)
    try:
        if not isinstance(source, str | Path | bytes):
            tabular.read_frame(table, source)
            return buckets.as_buckets(table, chosen, options) or understand(table, chosen, options)
        with opened(source) as stream:
            if holds_metrics(stream):
                return replies.read_replies(table, stream.blocks(records.BLOCK, MAX_DOCUMENT))
            fill(table, stream, is_header, options.run)
        if not isinstance(source, bytes):
            headers = [*headers, Path(source).with_name(Path(source).name.split(".")[0] + ".yaml")]
        summed = buckets.as_buckets(table, chosen, options)
        return summed or understand(table, chosen, options, headers)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error


def holds_metrics(stream: LogFile) -> bool:
    return records.looks_like_json(stream.head) and replies.is_reply(stream.head)


def fill(table: Table, stream: LogFile, is_header: tabular.IsHeader, run: int | None) -> None:
    if stream.head.startswith(b"PAR1"):
        tabular.read_parquet(table, stream.seekable_copy())
    elif stream.head.startswith(b"PK\x03\x04"):
        tabular.read_workbook(table, stream.seekable_copy(), is_header)
    elif records.looks_like_json(stream.head):
        records.read_json(table, stream.blocks(records.BLOCK, MAX_DOCUMENT), run)
    else:
        totals.check_head(stream.head)
        tabular.read_delimited(table, stream.blocks(tabular.BLOCK, MAX_LINE), is_header)
