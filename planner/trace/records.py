"""JSON in any layout (lines, an array, one report), flattened to a row for each request."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence

from planner.errors import InputError
from planner.trace import weka
from planner.trace.arrays import Text
from planner.trace.nested import DECODER, Record, columns_of, object_in, objects_in
from planner.trace.source import MAX_DOCUMENT, check_size
from planner.trace.table import MALFORMED, Table

BLOCK = 2**17  # characters; a JSON error takes time in proportion to its offset
BATCH_ROWS = 1024
BETWEEN_RECORDS = re.compile(r"(?:[\s,\[\]\ufeff]+|^(?:```|//|#).*)*+", re.MULTILINE)
TRAILING_COMMA = re.compile(r",(?=\s*+[\]}])")
ID_LIST = re.compile(r'"hash_ids": ?\[(\d[^\]]*+)(\])?')
ARRAYS = ("start_times", "input_lens", "output_lens", "ttfts", "itls", "latencies", "errors")
WRAPPERS = ("spans", "data", "requests", "logs", "records", "logEvents", "observations")
NO_ROWS = (
    "This benchmark result has a summary but no per-request rows. Run it again with "
    "--save-result --save-detailed (vLLM), with --output-details (SGLang), or without "
    "sampling the requests (GuideLLM)."
)


def looks_like_json(head: bytes) -> bool:
    """Whether any line opens an object. In a table's cell, its quotes would be doubled."""
    text = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
    opens = rb'(?:^|[\r\n])[ \t]*+(?:\[\s*+)?\{\s*+"[^"]|^\s*+(?:\{|\[\s*+[{\]])'
    return bool(re.search(opens, text))


def read_json(table: Table, blocks: Iterator[str], run: int | None) -> None:
    table.decimal = "."
    rows = _rows(table, (ID_LIST.sub(_as_text, block) for block in blocks), run)

    def batches() -> Iterator[tuple[Sequence[int], dict[str, Text]]]:
        while batch := list(itertools.islice(rows, BATCH_ROWS)):
            lines, records = zip(*batch, strict=True)
            yield lines, columns_of(table, records)

    try:
        table.fill(batches())
    except RecursionError:
        raise InputError("The JSON is nested too deeply to be a log. Check the file.") from None
    if (table.lines[1:] == table.lines[:-1]).any():  # many requests to a line
        table.place, table.lines = "record", table.keep.cumsum(dtype=table.lines.dtype)


def _as_text(found: re.Match[str]) -> str:
    """A list of numbers as one string, which spares making an object of each."""
    ids = found[1]
    if not found[2] or any(mark in ids for mark in '"[{\\\n\r\t'):
        return found[0]
    return f'"hash_ids":"{ids}"'


def outermost(table: Table, blocks: Iterator[str]) -> Iterator[tuple[int, Record]]:
    """The outermost objects and their lines. Brackets and commas between them are passed over."""
    text, at, counted, line = "", 0, 0, 1
    while True:
        if gap := BETWEEN_RECORDS.match(text, at):
            at = gap.end()
        line, counted = line + text.count("\n", counted, at), at
        try:
            record, end = DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            if error.pos == len(text) and (more := _at_least(blocks, len(text) - at)):
                text, at, counted = text[at:] + more, 0, 0
                check_size(len(text), MAX_DOCUMENT, "A JSON value")
                continue
            if at == len(text):
                return
            if text[error.pos : error.pos + 1] in ",]}":  # perhaps a comma after the last item
                text, mended = TRAILING_COMMA.subn(" ", text)
                if mended:
                    continue
            record, end = None, _end_of_damage(text, at, error, line)
        if isinstance(record, dict):
            yield line, record
            at = end
        else:
            table.drop(MALFORMED, line)
            at = max(end, _end_of_line(text, at))


def _at_least(blocks: Iterator[str], size: int) -> str:
    """Over `size` more characters, so that a long value is parsed only a few times."""
    parts = []
    while size >= 0 and (block := next(blocks, "")):
        parts.append(block)
        size -= len(block)
    return "".join(parts)


def _end_of_line(text: str, at: int) -> int:
    return text.find("\n", at) + 1 or len(text)


def _end_of_damage(text: str, at: int, error: json.JSONDecodeError, line: int) -> int:
    """Where to carry on, provided that only one record is lost."""
    end = _end_of_line(text, at)
    starts_line = at == 0 or text[at - 1] == "\n"
    if text[at] != "{" or (starts_line and text[at:end].strip() != "{"):
        return end
    if error.msg.startswith("Unterminated") or len(text) - error.pos < len("-Infinity"):
        return len(text)
    line += text.count("\n", at, error.pos)
    raise InputError(f"Line {line} is not valid JSON: {error.msg}. Mend it or export it again.")


def _rows(table: Table, blocks: Iterator[str], run: int | None) -> Iterator[tuple[int, Record]]:
    """Every request. Benchmark runs differ in load, so only one of them is read."""
    runs, found = 0, False
    for line, record in outermost(table, blocks):
        summary = "total_input_tokens" in record and "completed" in record
        if summary or "benchmarks" in record or "input_lens" in record:
            for result in objects_in(record.get("benchmarks")) or [record]:
                rows = _benchmark_rows(result)
                found = found or bool(rows)
                if runs == (run or 0):
                    _check_totals(table, result, len(rows))
                    yield from ((line, row) for row in rows)
                runs += 1
        else:
            is_session = weka.is_session(record)
            for row in weka.session_rows(table, record) if is_session else _log_rows(record):
                yield line, row
    if runs and not found:
        raise InputError(NO_ROWS)
    if (runs > 1 and run is None) or (runs and (run or 0) >= runs):
        raise InputError(f"It holds benchmark runs 0 to {runs - 1}. Choose one with --run.")


def _log_rows(record: Record) -> list[Record]:
    if "resourceSpans" in record:
        return [
            span | {"attributes": _attributes(span)}
            for resource in objects_in(record["resourceSpans"])
            for scope in objects_in(resource.get("scopeSpans"))
            for span in objects_in(scope.get("spans"))
        ]
    for wrapper in WRAPPERS:
        if wrapper in record and "usage" not in record and (rows := objects_in(record[wrapper])):
            page = {"has_more": record["has_more"]} if "has_more" in record else {}
            return [each for row in rows for each in _in_bucket(row, page)]
    if record.get("object") == "bucket":
        return _in_bucket(record, {})
    if "results" in record and not any(re.search("usage|tokens$", name) for name in record):
        return objects_in(record["results"]) or [record]
    events = objects_in(record.get("events"))
    return events if events and "ingestionTime" in events[0] else [record]  # CloudWatch Logs


def _in_bucket(row: Record, page: Record) -> list[Record]:
    """OpenAI's usage API nests a period's rows, one for each model or project, under its times."""
    if row.get("object") != "bucket":
        return [row]
    period = page | {name: value for name, value in row.items() if name != "results"}
    return [period | result for result in objects_in(row.get("results"))] or [period]


def _attributes(span: Record) -> Record:
    """OTLP spells {"a": 1} as [{"key": "a", "value": {"intValue": "1"}}]."""
    return {
        str(pair.get("key")): value
        for pair in objects_in(span.get("attributes"))
        for value in object_in(pair.get("value")).values()
    }


def _benchmark_rows(result: Record) -> list[Record]:
    if requests := object_in(result.get("requests")):  # GuideLLM
        outcomes = ("successful", "errored", "incomplete")
        return [
            row | {"status": name} for name in outcomes for row in objects_in(requests.get(name))
        ]
    arrays = {name: result[name] for name in ARRAYS if isinstance(result.get(name), list)}
    if len({len(values) for values in arrays.values()}) > 1:
        raise InputError("The benchmark's per-request lists differ in length. Run it again.")
    shared = {"model_id": result["model_id"]} if "model_id" in result else {}
    rows = [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]
    return [shared | {"latencies": _latency(row)} | row for row in rows]


def _latency(row: Record) -> float | None:
    try:
        return float(row["ttfts"]) + sum(map(float, row["itls"]))
    except (LookupError, TypeError, ValueError):
        return None


def _check_totals(table: Table, result: Record, rows: int) -> None:
    total = str(object_in(object_in(result.get("metrics")).get("request_totals")).get("total"))
    if total.isdecimal() and float(total) > rows:
        table.warnings.append(
            f"The report lists {rows:,} of its {total} requests, so the load is understated."
        )
