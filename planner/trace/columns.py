"""Which of a file's columns hold each field."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from planner.errors import InputError
from planner.trace import totals
from planner.trace.fields import (
    ALIASES,
    COMMON,
    HOW_TO_MAP,
    IN_RESPONSE,
    LENGTHS,
    check_field,
    may_be_in_response,
)
from planner.trace.formats import COMMON_SKIPS, FORMATS, USAGE_BUCKETS, Format, detect
from planner.trace.table import Table, exact, key
from planner.trace.usage import bears_on_load, usage_objects


class Column(NamedTuple):
    name: str
    keys: tuple[str, ...]  # in `Table.columns`; several for `date+time` or a sum of counts
    by_hand: bool = False  # whether --columns names it


Found = dict[str, list[Column]]  # for each field; a row's first non-blank one is read


def new_table(origin: str, chosen: Mapping[str, str], alone: bool) -> Table:
    """A table that keeps every column that the user or a format names, or that bears on load."""
    names = [
        *COMMON.values(),
        *totals.MARKS,
    ]
    names += [f"{skip.columns} {skip.spared_by}" for skip in COMMON_SKIPS]
    for known in (*FORMATS, USAGE_BUCKETS):
        names += [known.marks, *known.columns.values(), *(skip.columns for skip in known.skips)]
    mapped = [name for column in chosen.values() for name in (column, *column.split("+"))]
    wanted = {*map(key, [*re.split(r"[ |+]", " ".join(names)), *mapped]), *map(exact, mapped)}

    def also(name: str) -> bool:
        counts = bears_on_load(key(name)) or totals.REQUEST_COUNT.fullmatch(key(name))
        return bool(counts) or may_be_in_response(name)

    return Table(origin, wanted - {""}, alone, also)


def is_header(table: Table, chosen: Mapping[str, str], cells: Collection[str]) -> bool:
    """Whether these cells name both lengths, or a time and a column that may hold them as JSON."""
    names = [cell for cell in cells if len(cell) < 200]
    present = {name for cell in names for name in table.keys(cell)}
    found = locate(detect(present, chosen), chosen, present)
    summed = locate(USAGE_BUCKETS, chosen, present)
    if any(all(each[name] for name in LENGTHS) for each in (found, summed)):
        return True
    return bool(found["arrival"]) and any(map(table.may_nest, names))


def locate(form: Format, chosen: Mapping[str, str], present: Collection[str]) -> Found:
    """The user's columns; or the format's, or else the best common name, and then nested ones."""

    present = set(present) - set(map(key, form.ignored.split()))

    def among(names: str) -> list[Column]:
        columns = (Column(name, tuple(map(key, name.split("+")))) for name in names.split())
        return [column for column in columns if all(part in present for part in column.keys)]

    found = {
        field: among(form.columns.get(field, "")) or among(COMMON.get(field, ""))[:1]
        for field in {**COMMON, **form.columns}
    }
    pairs = usage_objects(present)
    nested = {field: [pair[side] for pair in pairs] for side, field in enumerate(LENGTHS)}
    parents = dict.fromkeys(prompt[:end] for prompt, _ in pairs for end in range(len(prompt)))
    for field, names in IN_RESPONSE.items():
        if field != "arrival" or not found[field]:
            nested[field] = [parent + key(name) for parent in parents for name in names.split()]
    for field, more in nested.items():
        taken = {column.keys for column in found[field]}
        found[field] += [c for c in among(" ".join(dict.fromkeys(more))) if c.keys not in taken]
    for field, name in chosen.items():
        keys = _mapped(name, present)
        found[ALIASES.get(field, field)] = [Column(name, keys, by_hand=True)] if keys else []
    return found


def _mapped(name: str, present: Collection[str]) -> tuple[str, ...]:
    """The column of that very name, or of one like it, or else the columns that `+` joins."""
    parts = name.split("+")
    for names in ([name], parts):
        keys = [exact(part) if exact(part) in present else key(part) for part in names]
        if all(part in present for part in keys):
            return tuple(keys)
    return ()


def check_columns(table: Table, form: Format, found: Found, chosen: Mapping[str, str]) -> None:
    missing = [name for name in LENGTHS if not found[name]]
    totals.check_names(
        table,
        times=[column.name for column in found["arrival"]],
        counts=[] if missing else [column.name for column in found["prompt_tokens"]],
    )
    if not len(table.keep) and (not table.names or table.header_found):
        damage = "".join(f" Line {s.first[0]}: {reason}." for reason, s in table.skipped.items())
        raise InputError(f"It holds no requests.{damage} Check the export.")
    check_named(table, chosen)
    if missing and (own := form.columns.get(missing[0], "").split()):
        raise InputError(
            f"This {form.name} log has no token counts: no row has {own[0]}. Have its writer "
            f"record usage, or name the columns with {HOW_TO_MAP}."
        )
    if missing:
        raise InputError(
            f"Found no token counts ({' or '.join(missing)}) under a known column name."
            f"{_seen(table)} Name the columns with {HOW_TO_MAP}."
        )


def check_named(table: Table, chosen: Mapping[str, str]) -> None:
    for column in chosen.values():
        if not _mapped(column, table.columns):
            for misspelt in re.findall(r",\s*(\w+)\s*=", column):
                check_field(misspelt)
            raise InputError(f"It has no column {column!r}, which --columns names.{_seen(table)}")


def _seen(table: Table) -> str:
    return f" Its columns: {table.safe_names()}." if table.safe_names() else " It needs a header."
