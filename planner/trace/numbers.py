"""Numbers as people write them: 1,234.5 or 1.234,5 or 1 234, 512.0, 1e3, 20 ms."""

import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from planner.errors import InputError
from planner.trace.arrays import Text, chunks, encode, matches, scalar, strings, to_arrow, to_numpy
from planner.trace.table import Table
from planner.trace.trace import UNITS

OTHER = {".": ",", ",": "."}
FIRST_VOTERS = 100_000  # cells; the rest of a column votes only if these are undecided
RESAVE = "Save the file with commas between cells, decimal points, and no thousands separators."
UNIT = r"\s*[a-zµμ]*"
EITHER = rf"[1-9]\d{{0,2}}[%s]\d{{3}}{UNIT}"  # a thousands separator, or three decimals?
SPELLINGS = {
    mark: re.compile(
        rf"([+-]?(?:\d{{1,3}}(?:[{other} '\u2019]\d{{3}})+|\d*)(?:[{mark}]\d*)?(?:e[+-]?\d\d?)?)"
        rf"\s*(tokens?|{'|'.join(UNITS)}|)"
    )
    for mark, other in OTHER.items()
}


def decimal_marks(
    table: Table, columns: Mapping[str, Text], whole: set[str], remedy: str = RESAVE
) -> dict[str, str]:
    """Each column's decimal mark, from its own cells or else the other columns'.

    `whole` names the columns of whole numbers, where 1.234 can only be a thousand and more.
    """
    if table.decimal:
        return dict.fromkeys(columns, table.decimal)
    marked = {name: text for name, text in columns.items() if not _digits_only(text)}
    leads = {
        name: _lead(text[:FIRST_VOTERS], name in whole) or _lead(text[FIRST_VOTERS:], name in whole)
        for name, text in marked.items()
    }
    marks = dict.fromkeys(columns, ".")
    for name, text in marked.items():
        if lead := leads[name] or sum(leads.values()):
            marks[name] = "." if lead > 0 else ","
            continue
        doubted = ".," if name in whole or table.delimiter == ";" else ","
        if (unclear := matches(text, EITHER % doubted)).any():
            raise InputError(
                f"{text[int(unclear.argmax())]} on {table.where(unclear)} may have decimals or a "
                f"thousands separator. {remedy}"
            )
    return marks


def _digits_only(text: Text) -> bool:
    return bool(pc.all(pc.ascii_is_decimal(text), min_count=0).as_py())


def _lead(text: Text, whole: bool) -> int:
    return _votes(text, ".", whole) - _votes(text, ",", whole)


def _votes(text: Text, mark: str, whole: bool) -> int:
    """How many cells make sense only with this decimal mark."""
    m, o = f"[{mark}]", f"[{OTHER[mark]}]"
    forms = [
        rf"(\d{{4,}}|0?){m}\d+",
        rf"\d+{m}(\d\d?|\d{{4,}}|\d+e[+-]?\d+)",
        rf"\d+(({o}|\pZ|')\d{{3}})+{m}\d*",
        rf"\d+({o}\d{{3}}){{2,}}",
    ]
    if whole:  # beside a bare 512, even 7.000 is in thousands
        bare = pc.any(pc.ascii_is_decimal(text)).as_py()
        forms.append(
            rf"[1-9]\d{{0,2}}{o}" + (r"\d{3}" if bare else r"([1-9]\d\d|\d[1-9]\d|\d\d[1-9])")
        )
    return int(matches(text, rf"-?({'|'.join(forms)}){UNIT}").sum())


def plain(text: Text, mark: str, unit: str | None = None) -> Text:
    """Respell each cell as digits with an optional sign and point, or as `nan`.

    With a `unit`, a cell that names its own unit of time is converted.
    """
    if _digits_only(text):
        return text
    odd = ~matches(text, rf"-?\d+([{mark}]\d+)?")
    pointed = text if mark == "." else pc.replace_substring(text, mark, ".")
    if not odd.any():
        return pointed
    distinct, codes = encode(text.filter(to_arrow(odd)))
    spelled = strings(_respell(cell, mark, unit) for cell in distinct.to_pylist())
    return pc.replace_with_mask(pointed, to_arrow(odd), spelled.take(to_arrow(codes)))


def _respell(cell: str, mark: str, unit: str | None) -> str:
    cell = unicodedata.normalize("NFKC", cell[:80]).lower().replace("μ", "u").replace("−", "-")
    found = SPELLINGS[mark].fullmatch(cell.removeprefix("'"))  # Excel's mark for text
    if not found or (found[2] in UNITS and not unit):
        return "nan"
    try:
        value = Decimal(re.sub(f"[{OTHER[mark]} '\u2019]", "", found[1]).replace(",", "."))
    except ArithmeticError:
        return "nan"
    if unit and found[2] in UNITS:
        value = value * UNITS[found[2]] / UNITS[unit]
    return f"{value:f}"


def bare_floats(text: Text) -> NDArray[np.float64] | None:
    """None unless each cell is only digits and a point. That usual column needs no patterns."""
    spellings = (bytes(chunk.buffers()[2] or b"") for chunk in chunks(text))
    if any(spelling.translate(None, b"0123456789.") for spelling in spellings):
        return None
    try:
        return to_numpy(text, np.float64)
    except pa.ArrowInvalid:
        return None


def floats(text: Text, mark: str = ".", unit: str | None = None) -> NDArray[np.float64]:
    """NaN where a cell is not a number."""
    return to_numpy(plain(text, mark, unit), np.float64)


def nanoseconds(text: Text, unit: str) -> NDArray[np.int64]:
    """Convert plain numbers that are in range and not negative, without a float's rounding."""
    if _digits_only(text):
        return np.asarray(to_numpy(text, np.int64) * UNITS[unit])
    padded = pc.binary_join_element_wise(text, scalar("0"), scalar("."))  # 7 → 7.0, 7.5 → 7.5.0
    halves = pc.split_pattern(padded, ".")
    whole, digits = (pc.list_element(halves, index) for index in to_arrow(np.arange(2)))
    fraction = to_numpy(pc.binary_join_element_wise(scalar("0"), digits, scalar(".")), np.float64)
    rest = np.rint(fraction * UNITS[unit]).astype(np.int64)
    return np.asarray(to_numpy(whole, np.int64) * UNITS[unit] + rest)
