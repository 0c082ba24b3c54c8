"""Reading text and typed JSON, and writing files so that a failure leaves the earlier one whole."""

import codecs
import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any, TypeVar, cast

from planner.errors import InputError

T = TypeVar("T")

# Of those that fit, the lowest rank wins: the library's own favourite can be cp1252 for a short
# text in valid UTF-8. The first two fit only with a byte-order mark.
ENCODINGS = {"utf_32": 0, "utf_16": 0, "utf_8": 1, "cp1252": 2, "latin_1": 3}
ENCODINGS |= {"utf_16_le": 4, "utf_16_be": 4}
MOST_CHAOS = 3.0  # passes terminal codes and progress bars, but not a NUL in every other place


def decode(data: bytes) -> str:
    """A user's file as text, with line feeds for line ends and no byte-order mark."""
    return "".join(decode_stream(io.BytesIO(data), len(data)))


def decode_stream(file: IO[bytes], size: int) -> Iterator[str]:
    """As `decode`, about `size` bytes at a time. The first piece past ASCII is the sample."""
    lines = io.IncrementalNewlineDecoder(None, translate=True)
    while (piece := file.read(size)).isascii() and b"\0" not in piece:
        yield lines.decode(piece.decode(), final=not piece)
        if not piece:
            return
    sample = bytearray(piece)
    while sample[-1] > 127 and (more := file.read(4)):  # so that it ends with a whole character
        sample += more
    text = codecs.getincrementaldecoder(_encoding(bytes(sample)))("replace")
    yield lines.decode(text.decode(sample).removeprefix("\ufeff"))
    while piece := file.read(size):
        yield lines.decode(text.decode(piece))
    yield lines.decode(text.decode(b"", final=True), final=True)


def _encoding(sample: bytes) -> str:
    from charset_normalizer import from_bytes

    fitting = from_bytes(
        sample, threshold=MOST_CHAOS, cp_isolation=list(ENCODINGS), preemptive_behaviour=False
    )
    if not fitting:
        raise InputError("It is not a text file. Save it as UTF-8.")
    return min((match.encoding for match in fitting), key=ENCODINGS.__getitem__)


def read_json(kind: type[T], text: str | bytes, origin: str, newest_format: int = 1) -> T:
    """Parse JSON into a dataclass, naming the first field that is wrong."""
    from pydantic import ValidationError

    try:
        data = json.loads(text)
        json.dumps(data, ensure_ascii=False).encode()  # half a surrogate pair cannot be stored
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid JSON: {error}.") from error
    version = data.get("format") if isinstance(data, dict) else None
    if isinstance(version, int) and version > newest_format:
        raise InputError(f"{origin} has format {version}, from a newer servecast. Upgrade it.")
    try:
        return cast(T, _adapter(cast(Any, kind)).validate_python(data))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "top level"
        problem = first["msg"].removeprefix("Value error, ").rstrip(".")
        raise InputError(f"{origin}: {place}: {problem}.") from error


@cache
def _adapter(kind: type) -> Any:
    """Building one takes far longer than a small record takes to read."""
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` once the block succeeds."""
    if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
        draft = target = path
    else:
        target = path.resolve()
        draft = target.with_name(f".{os.getpid()}.{target.name}")
    try:
        yield draft
        if draft != target:
            draft.replace(target)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise InputError(f"Cannot write {path}: {reason}. Choose another path.") from error
    finally:
        if draft != target and draft.exists():
            draft.unlink()
