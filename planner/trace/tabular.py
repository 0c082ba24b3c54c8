"""Files of rows and columns: delimited text, workbooks, Parquet and data frames."""

import csv
import itertools
import re
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from planner.errors import InputError
from planner.trace.arrays import Text, blanks, filled, matches, strings, to_arrow
from planner.trace.nested import columns_inside, gather
from planner.trace.source import MAX_DOCUMENT, MAX_LINE, check_size
from planner.trace.table import MALFORMED, Table, check_width, exact, printable
from planner.trace.trace import Ints, check_rows

Row = tuple[int, Sequence[str]]  # a line number and its cells
Batch = tuple[Ints, Sequence[Text]]
IsHeader = Callable[[Sequence[str]], bool]

BLOCK = 2**20  # characters
TITLE_LINES = 100  # how far down a header is looked for
BATCH_ROWS = 65_536


def read_delimited(table: Table, blocks: Iterator[str], is_header: IsHeader) -> None:
    csv.field_size_limit(max(MAX_LINE, csv.field_size_limit()))
    top = "".join(itertools.islice(blocks, 2))  # the first may end just before a long header
    lines = top.split("\n", TITLE_LINES)
    readings: dict[str, list[Sequence[str]]] = {delimiter: [] for delimiter in ",\t;|"}
    for number, line in enumerate(lines[:TITLE_LINES], 1):
        for delimiter, rows in readings.items():
            rows.append(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            check_width(len(header := rows[-1]))
            if is_header(header):
                table.delimiter = delimiter
                rest = itertools.chain(["\n".join(lines[number:])], blocks)
                return _fill(table, header, _batches(table, rest, number, header))
    return _note_names(table, list(readings.values()))


def _batches(
    table: Table, blocks: Iterator[str], line: int, header: Sequence[str]
) -> Iterator[Batch]:
    """Parse each block with Arrow, or with `csv` if its rows are not simply its lines."""
    for block in blocks:
        count = block.count("\n", 0, -1) + 1
        columns = _parse(block, table.delimiter, len(header))
        if columns and len(columns[0]) == count:
            yield np.arange(line + 1, line + 1 + count), columns
            line += count
        elif block:
            rows, line = _parse_slowly(table, block, blocks, line)
            yield from _transpose(table, rows, header)


def _parse(block: str, delimiter: str, width: int) -> list[Text]:
    if '"' in block and (block.count('"') % 2 or f'{delimiter} "' in block):
        return []
    data, names = block.encode(), [str(index) for index in range(width)]
    try:
        parsed = pa.csv.read_csv(
            pa.BufferReader(data),
            pa.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            pa.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return []
    return list(parsed.columns)


def _parse_slowly(
    table: Table, block: str, blocks: Iterator[str], line: int
) -> tuple[list[Row], int]:
    """The rows of a block and the last line read. A quoted cell may run into later blocks."""
    pending = deque(block.removesuffix("\n").split("\n"))

    def lines() -> Iterator[str]:
        while pending or (more := next(blocks, "")):
            if not pending:
                pending.extend(more.removesuffix("\n").split("\n"))
            yield pending.popleft() + "\n"

    reader = csv.reader(lines(), delimiter=table.delimiter, skipinitialspace=True, strict=True)
    rows: list[Row] = []
    while pending:
        start = line + reader.line_num + 1
        try:
            rows.append((start, next(reader)))
        except csv.Error:
            if line + reader.line_num > start:
                raise InputError(
                    f"A quote opened on line {start} is not closed. Mend or delete that row."
                ) from None
            table.drop(MALFORMED, start)
    return rows, line + reader.line_num


def _transpose(table: Table, rows: Iterable[Row], header: Sequence[str]) -> Iterator[Batch]:
    """Turn into columns the rows that fit the header. Blank cells at the end do not matter."""
    rows, width = iter(rows), len(header)
    named = max(position for position, name in enumerate(header, 1) if name.strip())
    while batch := list(itertools.islice(rows, BATCH_ROWS)):
        whole: list[Row] = []
        for line, cells in batch:
            if len(cells) >= named and not "".join(cells[width:]).strip():
                whole.append((line, [*cells[:width], *[""] * (width - len(cells))]))
            elif not re.match(r"\s*(```|#|$)", "".join(cells)):
                table.drop(MALFORMED, line)
        if whole:
            lines, cells_by_row = zip(*whole, strict=True)
            yield np.array(lines), [strings(column) for column in zip(*cells_by_row, strict=True)]


def _fill(table: Table, header: Sequence[str], batches: Iterable[Batch]) -> None:
    """Keep the wanted columns of the rows that are neither blank nor totals."""
    positions = _positions(table, header)
    carriers = {position: name for position, name in enumerate(header) if table.may_nest(name)}
    table.header_found = True

    def tidy(lines: Ints, columns: Sequence[Text]) -> tuple[Ints, dict[str, Text]]:
        used = np.logical_or.reduce([filled(pc.ascii_trim_whitespace(c)) for c in columns])
        totals = matches(columns[0], r"\s*(grand )?totals?:?\s*")
        for line in lines[totals].tolist():
            table.drop("totals row", line)
        kept = used & ~totals
        pick = {name: columns[position] for name, position in positions.items()}
        for position, name in carriers.items():
            gather(pick, _json_cells(table, name.strip(), columns[position]))
        if kept.all():
            return lines, pick
        return lines[kept], {name: cells.filter(to_arrow(kept)) for name, cells in pick.items()}

    table.fill(itertools.starmap(tidy, batches))


def _json_cells(table: Table, name: str, cells: Text) -> dict[str, Text]:
    if not pc.any(pc.starts_with(cells, "{")).as_py():
        return {}
    return columns_inside(table, name, cells.to_pylist())


def _positions(table: Table, header: Sequence[str]) -> dict[str, int]:
    table.names = dict.fromkeys(header)
    positions: dict[str, int] = {}
    for position, name in enumerate(header):
        if keys := table.keys(name):
            first = [header[positions.setdefault(found, position)] for found in keys][-1]
            told_apart = exact(first) != exact(name) and exact(first) in table.wanted
            if positions[keys[-1]] != position and not told_apart:
                table.warnings.append(
                    f"Two columns are named {printable(name)}; the first was read."
                )
    return positions


def _note_names(table: Table, readings: Sequence[Sequence[Sequence[str]]]) -> None:
    """With no header recognised, offer the row above the numbers, in the widest of the readings."""

    def numeric(cells: Sequence[str]) -> bool:
        return any(re.match(r"\s*\d(?!\d*[a-z]{2})", cell) for cell in cells)

    tops = []
    for rows in readings:
        wide = [cells for cells in rows if sum(map(bool, cells)) > 1]
        for top, below in itertools.pairwise(wide):
            if not numeric(top) and numeric(below) and len(top) == len(below):
                tops.append(top)
            if numeric(top) and len(top) == len(below):
                break
    if tops:
        table.columns = dict.fromkeys(_positions(table, max(tops, key=len)), blanks(0))
    elif any("".join(cells).strip() for rows in readings for cells in rows):
        table.names = {"": None}


def read_workbook(table: Table, file: IO[bytes], is_header: IsHeader) -> None:
    """Read the first sheet that has a header."""
    import zipfile

    import openpyxl

    table.place = "row"
    try:
        size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
        check_size(size, MAX_DOCUMENT, "The unpacked workbook")
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            tops = [list(itertools.islice(_sheet_rows(sheet), TITLE_LINES)) for sheet in sheets]
            headers = [next((row for row in top if is_header(row[1])), None) for top in tops]
            found = [(sheet, *row) for sheet, row in zip(sheets, headers, strict=True) if row]
            if not found:
                return _note_names(table, [[cells for _, cells in top] for top in tops])
            sheet, number, header = found[0]
            if len(found) > 1:
                table.warnings.append(
                    f"{len(found)} sheets hold requests; only {sheet.title!r} was read. "
                    "Save the others as files of their own."
                )
            body = itertools.islice(_sheet_rows(sheet), number, None)
            rows = ((line, [*cells, *[""] * len(header)][: len(header)]) for line, cells in body)
            return _fill(table, header, _transpose(table, rows, header))
    except InputError:
        raise
    except Exception as error:  # openpyxl lets the errors of zip, XML and itself through
        raise InputError(
            "This is a zip archive or a damaged workbook. Unpack it, or save it again as xlsx."
        ) from error


def _sheet_rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some writers state them wrongly
    for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        yield number, ["" if cell is None else str(cell) for cell in row]


def read_parquet(table: Table, file: IO[bytes]) -> None:
    from pyarrow import parquet

    reader = parquet.ParquetFile(file)
    check_rows(reader.metadata.num_rows)
    table.names = dict.fromkeys(reader.schema_arrow.names)
    names = [
        column.name
        for column in reader.schema_arrow
        if table.keys(column.name) or table.may_nest(column.name) or _is_object(column.type)
    ]
    _fill_typed(table, (pa.table(batch) for batch in reader.iter_batches(columns=names)))


def read_frame(table: Table, frame: Any) -> None:
    frame = frame.reset_index() if frame.index.name not in (None, *frame.columns) else frame
    table.names = dict.fromkeys(map(str, frame.columns))
    columns = {}
    for name, cells in frame.items():
        first = next(iter(cells.dropna()), None) if cells.dtype == object else None
        if table.keys(str(name)) or table.may_nest(str(name)) or isinstance(first, dict):
            try:
                columns[str(name)] = pa.array(cells, from_pandas=True)
            except (pa.ArrowException, OverflowError):  # mixed types, or ids beyond 64 bits
                columns[str(name)] = pa.array(cells.map(str, na_action="ignore"), from_pandas=True)
    _fill_typed(table, [pa.table(columns)])


def _is_object(kind: Any) -> bool:
    return bool(pa.types.is_struct(kind) or pa.types.is_map(kind))


def _fill_typed(table: Table, parts: Iterable[Any]) -> None:
    table.place, table.decimal = "row", "."

    def batches() -> Iterator[tuple[Ints, dict[str, Text]]]:
        done = 0
        for part in parts:
            while any(map(pa.types.is_struct, part.schema.types)):
                part = part.flatten()
            wanted: dict[str, Text] = {}
            for name, cells in zip(part.column_names, part.columns, strict=True):
                table.names[name] = None
                if pa.types.is_map(cells.type):
                    maps = [dict(pairs or ()) for pairs in cells.to_pylist()]
                    gather(wanted, columns_inside(table, name, maps))
                elif table.may_nest(name):
                    gather(wanted, _json_cells(table, name, _as_text(cells)))
                if keys := table.keys(name):
                    gather(wanted, dict.fromkeys(keys, _as_text(cells)))
            yield np.arange(done + 1, done + 1 + len(part)), wanted
            done += len(part)

    table.fill(batches())


def _as_text(cells: Any) -> Text:
    kind = cells.type
    try:
        if pa.types.is_nested(kind):
            cells = pc.binary_join(cells.cast(pa.list_(pa.string())), ",")
        elif pa.types.is_duration(kind):
            cells = pc.binary_join_element_wise(cells.cast(pa.string()), kind.unit, " ")
        elif pa.types.is_timestamp(kind) and kind.tz:
            cells = cells.cast(pa.timestamp(kind.unit)).cast(pa.string())
            cells = pc.binary_join_element_wise(cells, "Z", "")
        return cells.cast(pa.string()).fill_null("")
    except pa.ArrowException:  # such as maps and raw bytes, which no format reads
        return blanks(len(cells))
