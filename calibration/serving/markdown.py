"""The computed tables of a Markdown page, each of which follows a comment that names it."""

import re
from collections.abc import Iterable, Mapping, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int) -> str:
    rule = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (header, rule, *rows))


def table_in(page: str, name: str) -> str:
    found = _after_marker(name).search(page)
    assert found, f"The page has no table named {name}."
    return found[0]


def with_tables(page: str, tables: Mapping[str, str]) -> str:
    for name, rows in tables.items():
        page = _after_marker(name).sub(rows, page)
    return page


def _after_marker(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?<=<!-- computed: {name} -->\n)(?:\|.*\n)+")
