"""Columns from nested values: JSON objects, and cells that hold JSON as text."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from planner.trace.arrays import Text, blanks, coalesce, strings, to_arrow
from planner.trace.table import Table

Record = dict[str, Any]

# Numbers stay text, so that 64-bit ids and nanoseconds keep every digit.
DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
MAX_DEPTH = 12
MAX_FIELDS = 500  # more than this in one place are keys of a map, not fields of a request
MAX_NAMES = 1000


def columns_of(table: Table, records: Sequence[Record], path: str = "") -> dict[str, Text]:
    """The wanted fields, nested ones under their dotted names."""
    columns: dict[str, Text] = {}
    fields = dict.fromkeys(itertools.chain.from_iterable(records))
    for field in fields:
        name = f"{path}{field}"
        if len(table.names) < (MAX_NAMES if path else 2 * MAX_NAMES):
            table.names[name] = None
        keys, may_nest = table.keys(name), table.may_nest(name)
        if len(fields) > MAX_FIELDS and not keys and not may_nest:
            continue
        values = [record.get(field) for record in records]
        kinds = set(map(type, values))
        if dict in kinds or may_nest:
            gather(columns, columns_inside(table, name, values))
        if kinds & {dict, list}:  # an object or a list is no count
            keys = [found for found in keys if found in table.wanted]
        if keys:
            cells = strings(values if kinds == {str} else map(_cell, values))  # type: ignore[arg-type]
            gather(columns, dict.fromkeys(keys, cells))
    return columns


def columns_inside(table: Table, name: str, values: Sequence[Any]) -> dict[str, Text]:
    """The wanted fields inside the values of one column."""
    if name.count(".") >= MAX_DEPTH:
        return {}
    inner = [value if type(value) is dict else _as_object(name, value) for value in values]
    found = columns_of(table, list(filter(None, inner)), f"{name}.")
    if all(inner) or not found:
        return found
    present = np.fromiter(map(bool, inner), bool)
    rows = to_arrow(np.where(present, present.cumsum(), 0))
    return {key: pa.concat_arrays([blanks(1), cells]).take(rows) for key, cells in found.items()}


def gather(columns: dict[str, Text], more: dict[str, Text]) -> None:
    """Add columns. One that is there already has its blank cells filled."""
    for name, cells in more.items():
        columns[name] = coalesce(columns[name], cells) if name in columns else cells


def _as_object(name: str, value: Any) -> Record:
    if isinstance(value, str) and value.startswith("{"):
        try:
            return object_in(DECODER.decode(value))
        except (ValueError, RecursionError):  # text that merely starts like JSON
            return {}
    if not isinstance(value, list):
        return {}
    if name.endswith(("choices", "candidates")):
        return {"count": str(len(value))}
    if name.lower().endswith("details"):  # Gemini's tokens by modality
        pairs = ((item.get("modality"), item) for item in objects_in(value))
        return {str(kind): item.get("tokenCount", item.get("token_count")) for kind, item in pairs}
    if name.endswith("outputBodyJson"):  # Bedrock logs every chunk of a streamed response
        return {field: part for chunk in objects_in(value) for field, part in chunk.items()}
    return {}


def object_in(value: Any) -> Record:
    return value if isinstance(value, dict) else {}


def objects_in(value: Any) -> list[Record]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _cell(value: Any) -> str:
    if isinstance(value, list):
        try:
            return ",".join(value)
        except TypeError:
            return "?"
    if isinstance(value, dict):
        return "?" if value else ""  # that it is there, but not what it says
    return "" if value is None else str(value)
