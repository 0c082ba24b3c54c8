"""Reading typed JSON, and writing files so that a failure leaves the earlier one whole."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from planner.errors import InputError

T = TypeVar("T")


def read_json(kind: type[T], text: str | bytes, origin: str, newest_format: int = 1) -> T:
    """Parse JSON into a dataclass, naming the first field that is wrong."""
    from pydantic import TypeAdapter, ValidationError

    try:
        data = json.loads(text)
        json.dumps(data, ensure_ascii=False).encode()  # half a surrogate pair cannot be stored
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid JSON: {error}.") from error
    version = data.get("format") if isinstance(data, dict) else None
    if isinstance(version, int) and version > newest_format:
        raise InputError(f"{origin} has format {version}, from a newer servecast. Upgrade it.")
    try:
        return TypeAdapter(kind).validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "top level"
        problem = first["msg"].removeprefix("Value error, ").rstrip(".")
        raise InputError(f"{origin}: {place}: {problem}.") from error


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
