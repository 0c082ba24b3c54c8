"""Request logs into one `Trace`."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from planner.errors import InputError
from planner.trace import grids, records
from planner.trace.arrays import Text, blanks, chunks, encode, strings, to_arrow
from planner.trace.formats import CANCELLED, FAILED, REJECTED, detect, parse_columns, wanted_columns
from planner.trace.hashes import blocks_in, chained, infer_span, split_ids
from planner.trace.log import BAD_COUNT, BAD_TIME, LENGTHS, Log, understand
from planner.trace.options import ReadOptions
from planner.trace.source import MAX_DOCUMENT, MAX_LINE, opened
from planner.trace.table import MALFORMED, Table, check_rows, key
from planner.trace.trace import MAX_ARRIVAL_NS, MAX_TOKENS, NS, Trace, offsets_of, ranges

if TYPE_CHECKING:
    from pandas import DataFrame

__all__ = ["ReadOptions", "read_trace"]

Source: TypeAlias = "str | Path | bytes | DataFrame"  # "-" is standard input

ABSENT = {"priority": 0, "max_tokens": MAX_TOKENS, "ttft_ms": np.nan, "e2e_ms": np.nan}


def read_trace(
    sources: "Source | Sequence[Source]",
    options: ReadOptions = ReadOptions(),  # noqa: B008
) -> Trace:
    """Read paths, the bytes of files, or pandas frames, and merge them by arrival."""
    sources = list(sources) if isinstance(sources, list | tuple) else [sources]
    headers = [Path(s) for s in sources if isinstance(s, str | Path) and Path(s).suffix == ".yaml"]
    logs = [
        _read(source, options, headers)
        for source in sources
        if not (isinstance(source, str | Path) and Path(source) in headers)
    ]
    if not logs:
        raise InputError("No request log was given. A YAML header needs its CSV file.")
    _skip_outer_spans(logs)
    warnings = _choose(logs, "model", options.only_model)
    _choose(logs, "tenant", options.only_tenant)
    skipped, report = _account(logs)
    logs = [log for log in logs if log.table.keep.any()]
    trace = _merge(logs, options)
    return replace(trace, skipped=skipped, warnings=(*report, *warnings, *trace.warnings))


def _read(source: Source, options: ReadOptions, headers: list[Path]) -> Log:
    chosen = parse_columns(options.columns)
    named = isinstance(source, str | Path)
    origin = "The log" if not named else "Standard input" if str(source) == "-" else str(source)
    table = Table(origin, wanted_columns(chosen))

    def is_header(cells: Sequence[str]) -> bool:
        present = {key(cell) for cell in cells if len(cell) < 200}
        form = detect(present, chosen)
        return all(form.find(name, present) for name in LENGTHS)

    try:
        if not isinstance(source, str | Path | bytes):
            grids.read_frame(table, source)
            return understand(table, chosen, options, warm_up=0)
        with opened(source) as stream:
            if stream.head.startswith(b"PAR1"):
                grids.read_parquet(table, stream.seekable_copy())
            elif stream.head.startswith(b"PK\x03\x04"):
                grids.read_workbook(table, stream.seekable_copy(), is_header)
            elif records.looks_like_json(stream.head):
                records.read_json(table, stream.blocks(MAX_DOCUMENT), options.run)
            else:
                grids.read_delimited(table, stream.blocks(MAX_LINE), is_header)
        beside = [] if isinstance(source, bytes) else [Path(source).with_suffix(".yaml")]
        return understand(table, chosen, options, _warm_up(beside + headers))
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error


def _warm_up(headers: list[Path]) -> int:
    """How many requests a BLIS header marks as warm-up."""
    for header in filter(Path.is_file, headers):
        with opened(header) as stream:
            if found := re.search(rb"(?m)^warm_up_requests:\s*(\d{1,9})", stream.head):
                return int(found[1])
    return 0


def _skip_outer_spans(logs: list[Log]) -> None:
    """A client, a gateway and the server may each report one request. Keep the innermost."""
    logs = [log for log in logs if {"span", "parent"} <= log.labels.keys()]
    if not logs:
        return
    spans, parents, models = (
        [cell for log in logs for cell in _label(log, name).to_pylist()]
        for name in ("span", "parent", "model")
    )
    position = {span: row for row, span in enumerate(spans) if span}
    outer = np.zeros(len(spans), bool)
    for row in np.flatnonzero(np.concatenate([log.table.keep for log in logs])).tolist():
        above = position.get(parents[row])
        while above is not None and above != row:
            models[row] = models[row] or models[above]  # vLLM's spans name no model
            if outer[above]:
                break
            outer[above], above = True, position.get(parents[above])
    bounds = offsets_of(np.array([len(log.table.keep) for log in logs]))
    for log, (start, end) in zip(logs, itertools.pairwise(bounds), strict=True):
        log.table.skip("outer span of another request", outer[start:end])
        log.labels["model"] = strings(models[start:end])


def _label(log: Log, name: str) -> Text:
    return log.labels[name] if name in log.labels else blanks(len(log.table.keep))


def _choose(logs: list[Log], field: str, only: str | None) -> list[str]:
    """Keep one model or tenant. Without a choice, return a warning if there are several."""
    counts: Counter[str] = Counter()
    for log in logs:
        if field not in log.labels and not only:
            continue
        wanted = np.zeros(len(log.table.keep), bool)
        for name in log.labels.keys() & {field, f"{field}_group"}:
            names, codes = _distinct(log.labels[name])
            wanted |= np.array([n.casefold() == _nfc(only or "").casefold() for n in names])[codes]
            if name == field:
                kept = np.bincount(codes[log.table.keep], minlength=len(names)).tolist()
                for value, count in zip(names, kept, strict=True):
                    counts[value] += count * bool(value)
        if only:
            log.table.skip(f"another {field}", ~wanted)
    counts = +counts
    listed = ", ".join(f"{name[:80]!r} ({count:,})" for name, count in counts.most_common(8))
    listed += ", …" * (len(counts) > 8)
    if only and not any(log.table.keep.any() for log in logs):
        found = f"It has {listed}." if counts else f"Name its column with --columns {field}=NAME."
        raise InputError(f"No request in the log is for {field} {only!r}. {found}")
    if only or len(counts) < 2:
        return []
    return [f"The log mixes {field}s, all counted as one: {listed}. Choose with --only-{field}."]


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _distinct(text: Text) -> tuple[list[str], NDArray[np.int32]]:
    values, codes = encode(text)
    return list(map(_nfc, values.to_pylist())), codes


def _account(logs: list[Log]) -> tuple[dict[str, int], list[str]]:
    """Count skipped rows by reason and word the warnings. Refuse a log that is mostly lost."""
    tables = [log.table for log in logs]
    skipped: Counter[str] = Counter()
    places: dict[str, str] = {}
    for table in tables:
        for reason, entry in table.skipped.items():
            skipped[reason] += entry.count
            lines = f"{entry.place}{'s' * (entry.count > 1)} {', '.join(map(str, entry.first))}"
            places.setdefault(reason, f"{table.origin} " * (len(tables) > 1) + lines)
            if skipped[reason] > len(entry.first) and not places[reason].endswith("…"):
                places[reason] += ", …"
    report = [
        f"Skipped {count:,} row{'s' * (count > 1)}: {reason} ({places[reason]})."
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
    if lost := sum(
        n for why, n in skipped.items() if why.startswith((FAILED, REJECTED, CANCELLED))
    ):
        report.append(
            f"Failed, rejected and cancelled requests were demand too: with those {lost:,}, "
            f"the rate would be {lost / kept:.1%} higher."
        )
    notes = dict.fromkeys(warning for table in tables for warning in table.warnings)
    return dict(skipped), [*report, *notes]


def _merge(logs: list[Log], options: ReadOptions) -> Trace:
    """Join the kept rows of every log, and sort them."""
    if len(clocks := {log.clock: log.table.origin for log in logs}) > 1:
        found = ", ".join(f"{origin} has {clock}" for clock, origin in clocks.items())
        raise InputError(
            f"The logs mix clocks: {found}. Give --time-zone for dates without one, or put each "
            "log on its own clock with `servecast trace convert`."
        )
    spans = [log.numbers["arrival_ns"][log.table.keep] for log in logs if log.clock == "offsets"]
    bounds = sorted((times.min(), times.max()) for times in spans)
    side_by_side = any(later[0] < earlier[1] for earlier, later in itertools.pairwise(bounds))
    del spans
    names = dict.fromkeys(name for log in logs for name in log.numbers)
    columns = {name: _column(logs, name) for name in names}
    if options.rate:
        columns = {name: values for name, values in columns.items() if not name.endswith("_ms")}
        columns["arrival_ns"] = _poisson(len(columns["prompt_tokens"]), options)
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
    )
    if side_by_side:
        trace = trace.warn(
            "The logs count time from zero and overlap, so they were laid over one another as "
            "separate workloads, sharing no prefixes."
        )
    trace = _with_prefixes(_with_labels(trace, logs), logs, options.tokens_per_hash, side_by_side)
    arrival = trace.arrival_ns
    in_order = (arrival[:-1] <= arrival[1:]).all()
    return trace if in_order else trace.take(np.argsort(arrival, kind="stable"))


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


def _kept(logs: list[Log], name: str) -> Text:
    parts = (_label(log, name).filter(to_arrow(log.table.keep)) for log in logs)
    return pa.chunked_array([c.cast(pa.string()) for part in parts for c in chunks(part)])


def _with_labels(trace: Trace, logs: list[Log]) -> Trace:
    labels: dict[str, Any] = {}
    for name in ("request_id", "tenant"):
        if any(name in log.labels for log in logs):
            values, codes = _distinct(_kept(logs, name))
            labels[name] = np.array(values, object)[codes] if any(values) else None
    if (ids := labels.get("request_id")) is not None:
        blank = np.flatnonzero(ids == "")
        ids[blank] = [f"#{row}" for row in blank]
        if repeats := len(ids) - len(set(ids)):
            trace = trace.warn(
                f"{repeats:,} requests repeat another's request_id. All were kept; if the log "
                "holds the same requests twice, the load is overstated."
            )
    return replace(trace, **labels)


def _with_prefixes(trace: Trace, logs: list[Log], span: int | None, side_by_side: bool) -> Trace:
    if not any("hash_ids" in log.labels for log in logs):
        return trace
    counts, codes = split_ids(_kept(logs, "hash_ids"))
    if not len(codes):
        return trace
    source = np.repeat(np.arange(len(logs)), [log.table.keep.sum() for log in logs])
    if side_by_side:
        codes += np.repeat(source, counts) * (codes.max() + 1)
    if not span:
        spans = {
            log.tokens_per_hash
            or infer_span(counts[rows], trace.prompt_tokens[rows], log.format.tokens_per_hash)
            for index, log in enumerate(logs)
            if counts[rows := source == index].any()
        }
        if len(spans) > 1:
            raise InputError("The logs hash blocks of different sizes. Read them one at a time.")
        span = spans.pop()
        usual = logs[0].format.tokens_per_hash
        if usual and (
            span != usual or (counts != blocks_in(trace.prompt_tokens, span))[counts > 0].any()
        ):
            trace = trace.warn(
                f"hash_ids do not cover each prompt in blocks of {usual} tokens, as {trace.format} "
                f"logs do; {span} was used. Check --tokens-per-hash and --time-unit."
            )
    fitting = np.minimum(counts, blocks_in(trace.prompt_tokens, span))
    if excess := np.count_nonzero(fitting < counts):
        codes = codes[ranges(offsets_of(counts)[:-1], fitting)]
        trace = trace.warn(
            f"{excess:,} requests have more hash_ids than fit their prompt at {span} tokens each; "
            "the rest were ignored. Check --tokens-per-hash."
        )
    return replace(trace, prefixes=chained(fitting, codes, span))
