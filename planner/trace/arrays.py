"""Between Arrow, NumPy and Python.

PyArrow's own converters (`pa.array`, `pa.scalar`, `to_numpy`) import pandas, which takes longer
than reading an hour of traffic. These go through buffers instead.
"""

import unicodedata
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike, NDArray

from planner.trace.trace import Mask, offsets_of

Text: TypeAlias = Any  # an Arrow array of strings, chunked or not, without nulls
FORMULA = r"'*[-=+@\t\r].*"  # what a spreadsheet would run, after any apostrophes that escape it


def strings(values: Iterable[str]) -> Text:
    cells = list(values)
    joined = "".join(cells)
    sized = cells if joined.isascii() else [cell.encode(errors="replace") for cell in cells]
    offsets = offsets_of(np.fromiter(map(len, sized), np.int64)).astype(np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(joined.encode(errors="replace"))]
    return pa.Array.from_buffers(pa.string(), len(cells), buffers)


def scalar(value: str) -> Any:
    return strings([value])[0]


def blanks(count: int) -> Text:
    return pa.repeat(scalar(""), count)


def chunks(array: Any) -> list[Any]:
    return array.chunks if isinstance(array, pa.ChunkedArray) else [array]


def to_arrow(values: NDArray[Any]) -> Any:
    if values.dtype == bool:
        return to_arrow(values.view(np.uint8)).cast(pa.bool_())
    buffers = [None, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def to_numpy(array: Any, dtype: DTypeLike) -> NDArray[Any]:
    """Cast and copy, a chunk at a time. Raises `ArrowInvalid` if a value does not convert."""
    result = np.empty(len(array), dtype)
    kind, start = pa.from_numpy_dtype(result.dtype), 0
    for chunk in filter(len, chunks(array)):
        cast = chunk.cast(kind)
        values = np.frombuffer(cast.buffers()[1], dtype, cast.offset + len(cast))[cast.offset :]
        result[start : start + len(cast)] = values
        start += len(cast)
    return result


def to_mask(array: Any) -> Mask:
    return to_numpy(array, np.uint8).view(bool)


def matches(text: Text, pattern: str) -> Mask:
    """Which cells match as a whole, in any letter case."""
    return to_mask(pc.match_substring_regex(text, f"(?is)^(?:{pattern})$"))


def filled(text: Text) -> Mask:
    return to_mask(pc.binary_length(text).cast(pa.bool_()))


def coalesce(first: Text, second: Text) -> Text:
    return pc.if_else(to_arrow(filled(first)), first, second)


def encode(text: Text) -> tuple[Text, NDArray[np.int32]]:
    """The distinct values, and the position of each cell among them."""
    parts = chunks(pc.dictionary_encode(text))
    codes = pa.chunked_array([part.indices for part in parts], pa.int32())
    return parts[-1].dictionary if parts else strings([]), to_numpy(codes, np.int32)


def distinct(text: Text) -> tuple[list[str], NDArray[np.int32]]:
    """As `encode`, for names: an accent is spelled one way, whichever system wrote it."""
    values, codes = encode(text)
    return [unicodedata.normalize("NFC", value) for value in values.to_pylist()], codes
