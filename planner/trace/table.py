"""What every kind of file is read into: columns of text, and an account of skipped rows."""

import functools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from planner.errors import InputError
from planner.trace.arrays import Text, blanks, chunks
from planner.trace.trace import Mask, check_rows

MAX_DROPPED = 100_000
SHOWN = 5  # line numbers given for each reason
MALFORMED = "cut-off or malformed line"
MAX_COLUMNS = 10_000
# Columns whose cells may hold a usage object, or a response with one, as JSON text or as a list.
CARRIERS = re.compile(
    "(usage|usageobject|details|metadata|response|message|body|bodyjson|payload|attributes"
    "|parameters|properties|request|choices|candidates|^log|^data)$"
)
SECRET = re.compile(r"\b(sk-|hf_)|[^\W_]{40}|(\d+[^\W\d_]+){3}")


@functools.lru_cache(4096)
def key(name: str) -> str:
    """A column's name without letter case, spaces, punctuation or OpenTelemetry's prefix."""
    name = unicodedata.normalize("NFKC", name).casefold().replace("μ", "u")
    return re.sub(r"^(span_?)?attributes\.|[\W_]", "", name)


def exact(name: str) -> str:
    """The key of a column that the user names, which tells `Tokens ↑` from `Tokens ↓`."""
    return "=" + " ".join(unicodedata.normalize("NFC", name).split())


def printable(name: str) -> str:
    """A column's name for a message, quoted if it has a comma or a terminal's codes."""
    name = name.strip()[:80]
    return name if name.isprintable() and "," not in name else repr(name)


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(
            f"It has {columns:,} columns, over the limit of {MAX_COLUMNS:,}. Export fewer."
        )


@dataclass
class Skipped:
    count: int
    place: str
    first: list[int]


class Table:
    """Holds only the `wanted` columns, so that prompts and keys go no further than the parser."""

    def __init__(
        self,
        origin: str,
        wanted: Collection[str],
        alone: bool,
        also: Callable[[str], bool] = lambda name: False,
    ) -> None:
        self.origin, self.wanted = origin, wanted
        self._also = functools.lru_cache(4096)(also)  # whether a name outside `wanted` is wanted
        self._mapped = [name for name in wanted if name.startswith("=")]
        self._spellings: dict[str, str] = {}
        self.alone = alone  # whether it is the only file of its trace
        self.names: dict[str, None] = {}  # every column seen, as spelled
        self.columns: dict[str, Text] = {}
        self.lines = np.empty(0, np.uint32)
        self.keep = np.empty(0, bool)
        self.place = "line"  # what `lines` counts
        self.decimal: str | None = None  # the decimal mark, where the kind of file fixes it
        self.delimiter = ""
        self.header_found = False
        self.skipped: dict[str, Skipped] = {}
        self.warnings: list[str] = []

    def keys(self, name: str) -> list[str]:
        """Where a column goes in `columns`: nowhere, unless it is wanted."""
        keys = [key(name)] if key(name) in self.wanted or self._also(name) else []
        if self._mapped and exact(name) in self.wanted:
            keys.append(exact(name))
        self._spellings.update(dict.fromkeys(keys, name))
        return keys

    def may_nest(self, name: str) -> bool:
        """Whether to look for wanted fields in a column of text or lists."""
        mapped = any(column.startswith(f"{exact(name)}.") for column in self._mapped)
        return mapped or bool(CARRIERS.search(key(name)))

    def spelled(self, column: str) -> str:
        """The file's own name for a key of `columns`."""
        return printable(self._spellings[column])

    def fill(self, batches: Iterable[tuple[ArrayLike, Mapping[str, Text]]]) -> None:
        """Gather batches of line numbers and columns. A column may be missing from some."""
        lines, size = bytearray(), 0  # in one piece, which the system gets back when it is freed
        parts: dict[str, list[Text]] = {}
        for numbers, columns in batches:
            numbers = np.asarray(numbers, np.uint32)
            lines += numbers.tobytes()
            for name in columns.keys() - parts.keys():
                parts[name] = [blanks(size)]
            for name, part in parts.items():
                cells = columns[name] if name in columns else blanks(len(numbers))
                part += chunks(pc.utf8_trim(cells, " \t\n\0\xa0\ufeff"))
            size += len(numbers)
            check_rows(size)
        self.lines, self.keep = np.frombuffer(lines, np.uint32), np.ones(size, bool)
        self.columns = {name: pa.chunked_array(part) for name, part in parts.items()}

    def drop(self, reason: str, line: int) -> None:
        """Count a line that never became a row."""
        self._count(reason, 1, [line])
        if (entry := self.skipped[reason]).count > MAX_DROPPED:
            raise InputError(
                f"Over {MAX_DROPPED:,} lines are not rows of the log, from line {entry.first[0]} "
                "on. Remove them, or export it again."
            )

    def skip(self, reason: str, rows: Mask) -> None:
        """Leave out those of `rows` that are still kept."""
        if len(found := np.flatnonzero(rows & self.keep)):
            self._count(reason, len(found), self.lines[found[:SHOWN]].tolist())
            self.keep[found] = False

    def where(self, rows: Mask) -> str:
        """The place of the first of `rows`."""
        return f"{self.place} {self.lines[rows.argmax()]}"

    def _count(self, reason: str, count: int, lines: list[int]) -> None:
        entry = self.skipped.setdefault(reason, Skipped(0, self.place, []))
        entry.count += count
        entry.first = (entry.first + lines)[:SHOWN]

    def safe_columns(self) -> list[str]:
        """The column names, less any that could be a prompt or a key taken for one."""
        names = [name for name in self.names if 0 < len(name.strip()) <= 80]
        names = [name for name in names if not SECRET.search(name)]
        names = [name for name in names if not re.search(r"\.\S*/", name)]  # a map of paths
        return sorted(names, key=lambda name: name.count("."))

    def safe_names(self) -> str:
        return ", ".join(map(printable, self.safe_columns()[:30]))
