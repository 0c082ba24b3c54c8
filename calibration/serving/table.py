"""Reads a table with one row for each stage of a benchmark."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from calibration.serving import server_columns
from calibration.serving.assumptions import with_assumptions
from calibration.serving.runs import METRICS, BenchmarkRun, Load
from planner.deployment import parse_value, plain_kind
from planner.engines.settings import SETTINGS
from planner.errors import InputError
from planner.trace import numbers, tabular
from planner.trace.source import MAX_LINE, opened
from planner.trace.table import Table, key, printable

LOAD = {item.name: plain_kind(item.type) for item in fields(Load)}
# A column `n` is more often a count of requests than of samples.
ALIASES = {
    a: name
    for name, setting in SETTINGS.items()
    for a in setting.aliases
    if a != "n" and a not in server_columns.COLUMNS
}
COLUMNS: dict[str, type] = {
    **LOAD,
    **{
        name: plain_kind(SETTINGS[ALIASES.get(name, name)].annotation)
        for name in SETTINGS | ALIASES
    },
    **dict.fromkeys(METRICS, float),
    **dict.fromkeys(("run_id", "source"), str),
    **dict.fromkeys(("saturated", "scored"), bool),
    **server_columns.COLUMNS,
}


def read_runs(path: Path, flags: Mapping[str, Any]) -> list[BenchmarkRun] | None:
    """The table's runs, with `flags` over their settings. None if it is another kind of file."""
    table = Table(str(path), set(map(key, COLUMNS)), alone=True)
    place = str(path)
    try:
        with opened(path) as stream:
            if b"{" in stream.head[:8] or stream.head.startswith((b"[", b"PAR1", b"PK")):
                return None
            tabular.read_delimited(table, stream.blocks(tabular.BLOCK, MAX_LINE), _is_header)
        if not table.header_found:
            return None
        for reason, skipped in table.skipped.items():
            raise InputError(f"line {skipped.first[0]} is a {reason}. Mend it or remove it.")
        if not len(table.lines):
            raise InputError("it has no runs. Add a row for each stage of the benchmark.")
        runs = []
        for line, cells in zip(table.lines, _rows(table), strict=True):
            place = f"{path}, line {line}"
            row = {name: _value(name, *cell) for name, cell in cells.items() if cell[0]}
            runs.append(_run(row, f"line {line}", flags, path))
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
    if unread := [name for name in table.safe_columns() if key(name) not in table.wanted]:
        note = (
            f"These columns were not read: {', '.join(map(printable, unread[:30]))}. If one is a "
            "setting, name it as `servecast replay --help` does."
        )
        runs = [replace(run, assumed=(note, *run.assumed)) for run in runs]
    return runs


def _is_header(cells: Sequence[str]) -> bool:
    return not set(map(key, METRICS)).isdisjoint(key(cell) for cell in cells if len(cell) < 200)


def _rows(table: Table) -> list[dict[str, tuple[str, float]]]:
    """Each cell as text, and as a number where its column holds numbers."""
    text = {name: table.columns[key(name)] for name in COLUMNS if key(name) in table.columns}
    numeric = {name: cells for name, cells in text.items() if COLUMNS[name] in (int, float)}
    marks = numbers.decimal_marks(table, numeric, {n for n in numeric if COLUMNS[n] is int})
    columns = [
        zip(cells.to_pylist(), numbers.floats(cells, marks.get(name, ".")).tolist(), strict=True)
        for name, cells in text.items()
    ]
    return [dict(zip(text, row, strict=True)) for row in zip(*columns, strict=True)]


def _value(name: str, text: str, number: float) -> Any:
    kind = COLUMNS[name]
    if kind not in (int, float):
        return parse_value(name, kind, text)
    # The table's reader knows its decimal and thousands marks.
    value = parse_value(name, kind, text if math.isnan(number) else number)
    if not 0 <= value < math.inf:
        raise InputError(f"{name} is {text[:40]!r}. Give a number from 0 up, or leave it blank.")
    return value


def _run(row: dict[str, Any], name: str, flags: Mapping[str, Any], table: Path) -> BenchmarkRun:
    if missing := [k for k in ("arrival", "prompt_tokens", "output_tokens") if k not in row]:
        raise InputError(f"fill in {' and '.join(missing)}.")
    for alias in ALIASES.keys() & row.keys():
        if row.setdefault(ALIASES[alias], row[alias]) != row[alias]:
            raise InputError(f"{alias} and {ALIASES[alias]} are one setting. Keep one column.")
    load = Load(**{k: row[k] for k in LOAD if k in row} | {"arrival": row["arrival"].lower()})
    labels = ("source", "model", "engine", "engine_version")
    measured = {metric: row[metric] for metric in METRICS if row.get(metric)}
    if not measured:
        raise InputError(f"it needs a figure above zero in one of {', '.join(METRICS)}.")
    run = BenchmarkRun(
        name=row.get("run_id", name),
        settings={},
        load=load,
        measured=measured,
        server=" ".join(filter(None, map(row.get, labels))),
        mix=f"{load.prompt_tokens}/{load.output_tokens}",
        saturated=row.get("saturated", False),
        scored=row.get("scored", True),
    )
    server = {column: value for column, value in row.items() if column != "concurrency"}
    try:
        run = replace(run, settings=server_columns.settings_of(server, flags, table))
        return with_assumptions(run, COLUMNS.keys() - row.keys()) if "engine" in row else run
    except InputError as error:
        return replace(run, unmodelled=str(error))
