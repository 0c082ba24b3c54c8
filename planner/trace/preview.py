"""A file's own columns and their first values, for someone who must say which holds what."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path

from numpy.typing import ArrayLike

from planner.trace import columns
from planner.trace.arrays import Text
from planner.trace.read import fill, holds_metrics
from planner.trace.source import opened
from planner.trace.table import Table, exact

ROWS, MOST_COLUMNS = 3, 200
HIDDEN = "(text)"
# Numbers and times. Anything else may be a prompt or a key.
_FIGURE = re.compile(r"(?:[\d\s.,:/+-]|[TZ]|[AP]M|UTC|GMT|[mun]?s\b){0,40}")


class _Head(Table):
    def fill(self, batches: Iterable[tuple[ArrayLike, Mapping[str, Text]]]) -> None:
        super().fill(islice(batches, 1))


def preview(source: Path | bytes) -> dict[str, list[str]]:
    """By column, as `--columns` would name it. Metrics have none."""
    seen = _Head("", columns.new_table("", {}, alone=True).wanted, alone=True)
    with opened(source) as stream:
        if holds_metrics(stream):
            return {}
        fill(seen, stream, lambda cells: columns.is_header(seen, {}, cells), None)
    names = seen.safe_columns()[:MOST_COLUMNS]
    table = _Head("", set(map(exact, names)), alone=True)

    def is_header(cells: Sequence[str]) -> bool:
        return set(names) <= set(cells)

    if names:
        with opened(source) as stream:
            fill(table, stream, is_header, None)
    return {
        name.strip(): [_shown(cell) for cell in table.columns[exact(name)][:ROWS].to_pylist()]
        for name in names
        if exact(name) in table.columns and not any(n.startswith(f"{name}.") for n in names)
    }


def _shown(cell: str | None) -> str:
    return (cell or "") if _FIGURE.fullmatch(cell or "") else HIDDEN
