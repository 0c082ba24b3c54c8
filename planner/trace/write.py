"""A trace as a native CSV file, which reads back exactly."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from planner.errors import InputError
from planner.files import replacing
from planner.trace.arrays import FORMULA, Text
from planner.trace.runs import runs_text
from planner.trace.trace import MAX_TOKENS, NS, Ints, Mask, Prefixes, Sessions, Trace
from planner.trace.turns import earlier_alike

BATCH_ROWS = 65_536
CODECS = {".gz": "gzip", ".zst": "zstd"}


def write_trace(trace: Trace, path: Path) -> None:
    if path.suffix.lower() in {".json", ".jsonl", ".parquet", ".tsv", ".xlsx"}:
        raise InputError(f"The native format is CSV. End {path} in .csv, .csv.gz or .csv.zst.")
    with (
        replacing(path) as draft,
        pa.output_stream(draft.open("wb"), CODECS.get(path.suffix.lower())) as file,
    ):
        for text in native_csv(trace):
            file.write(text.encode())


def native_csv(trace: Trace) -> Iterator[str]:
    """The file's text, in pieces."""
    branches = trace.sessions is not None and _branches(trace.sessions)
    for start in range(0, len(trace), BATCH_ROWS):
        columns = _columns(trace, slice(start, start + BATCH_ROWS), branches)
        if not start:
            yield ",".join(columns) + "\n"
        cells = (column.cast(pa.string()) for column in columns.values())
        lines = pc.binary_join_element_wise(*cells, ",", null_handling="replace")
        yield "\n".join(lines.to_pylist()) + "\n"


def _branches(sessions: Sessions) -> bool:
    """Whether some turn waits for another than its session's last."""
    return bool(
        ((sessions.previous >= 0) & (sessions.previous != earlier_alike(sessions.id))).any()
    )


def _seconds(ns: Ints, blank: Mask | None = None) -> Text:
    whole, fraction = (pa.array(part, mask=blank).cast(pa.string()) for part in np.divmod(ns, NS))
    # Six decimals or nine: three could be taken for a group of thousands.
    digits = pc.replace_substring_regex(pc.utf8_lpad(fraction, 9, "0"), "000$", "")
    return pc.binary_join_element_wise(whole, digits, ".")


def _columns(trace: Trace, rows: slice, branches: bool) -> dict[str, Text]:
    columns = {"arrival_s": _seconds(trace.arrival_ns[rows])}
    for name in ("prompt_tokens", "output_tokens", "request_id", "priority", "tenant"):
        if (values := getattr(trace, name)) is not None:
            cells = pa.array(values[rows])
            columns[name] = _quoted(cells) if values.dtype.kind in "OU" else cells
    if (cap := trace.max_tokens) is not None:
        columns["max_tokens"] = pa.array(cap[rows], mask=cap[rows] == MAX_TOKENS)
    for name in ("ttft_ms", "e2e_ms"):
        if (values := getattr(trace, name)) is not None:
            columns[name] = pa.array(values[rows], from_pandas=True)
    size = len(columns["arrival_s"])
    if sessions := trace.sessions:
        ids, previous = sessions.id[rows], sessions.previous[rows]
        columns["session_id"] = pa.array(ids, mask=ids < 0)
        columns["think_s"] = _seconds(sessions.think_ns[rows], previous < 0)
        if branches:
            columns["turn_id"] = pa.array(np.arange(size) + rows.start)
            columns["previous_turn_id"] = pa.array(previous, mask=previous < 0)
    for name in ("synthetic", "synthesized"):
        if getattr(trace, name):
            columns[name] = pa.repeat(1, size)
    if trace.prefix_source != "known" and (trace.prefixes or trace.sessions):
        columns["prefix_source"] = pa.repeat(trace.prefix_source, size)
    if prefixes := trace.prefixes:
        columns["tokens_per_hash"] = pa.repeat(prefixes.tokens_per_hash, size)
        if trace.sessions:
            columns["hash_ranges"] = runs_text(prefixes, rows)
        else:
            columns["hash_ids"] = _lists(prefixes, rows)
    return columns


def _lists(prefixes: Prefixes, rows: slice) -> Text:
    offsets = prefixes.offsets[rows.start : rows.stop + 1]
    ids = pa.array(prefixes.ids[offsets[0] : offsets[-1]]).cast(pa.string())
    lists = pc.binary_join(pa.ListArray.from_arrays(offsets - offsets[0], ids), ",")
    return pc.binary_join_element_wise('"[', lists, ']"', "")


def _quoted(text: Text) -> Text:
    """Cells that stay text in a spreadsheet: an apostrophe goes before a would-be formula."""
    inert = pc.replace_substring_regex(text, f"(?s)^{FORMULA}$", r"'\0")
    doubled = pc.replace_substring(inert, '"', '""')
    return pc.replace_substring_regex(doubled, r'(?s)^.*[",\n\r].*$', r'"\0"')
