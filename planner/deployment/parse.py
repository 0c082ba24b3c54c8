"""The one parser of values, whether from a flag, a scenario, a URL, a table, a log or Python."""

import re
import reprlib
from contextlib import suppress
from functools import cache
from typing import Any, get_args

from planner.errors import InputError

_WANTED = {bool: "true or false", int: "a whole number", float: "a number"}
_SWITCHED = {"enabled": True, "disabled": False}  # as vLLM logs them
_YES_OR_NO = ("true", "false", "yes", "no", "on", "off")
_SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}  # vLLM's
_SUFFIXED = re.compile(r"(\d{1,18}\.?\d{0,18}|\.\d{1,18})([kmgKMG])")
_UNSAYABLE = re.compile(r"[\0\ud800-\udfff]")


def plain_kind(annotation: Any) -> type:
    """One of bool, int and float if the annotation allows it, and otherwise str."""
    return next((kind for kind in _WANTED if kind in (annotation, *get_args(annotation))), str)


def parse_value(label: str, annotation: Any, value: Any) -> Any:
    """`value`, as text or already typed, as the annotated type. Errors name it by `label`."""
    from pydantic import ValidationError

    kind = plain_kind(annotation)
    worded = kind is not str and isinstance(value, str) and value.lower() in _YES_OR_NO
    if (isinstance(value, bool) or worded) and kind is not bool:  # True would pass for a number
        raise InputError(f"{label} is not a switch. Give it a value.")
    spelled = _spelled(kind, value.strip()) if isinstance(value, str) and kind is not str else value
    try:
        parsed = _adapter(annotation).validate_python(spelled)
    except ValidationError as error:
        if kind is str:
            raise InputError(f"{label}: {error.errors()[0]['msg']}.") from None
        raise InputError(f"{label} is {reprlib.repr(value)}. Give {_WANTED[kind]}.") from None
    if kind is str and _UNSAYABLE.search("".join(parsed or "")):
        raise InputError(f"{label} holds a character that no flag or path can. Remove it.")
    return parsed


def _spelled(kind: type, text: str) -> Any:
    """Undo the spellings that pydantic does not know."""
    if kind is bool:
        return _SWITCHED.get(text.lower(), text)
    # Only a count takes a suffix: `5m` given for seconds must not become five million.
    if kind is int and (match := _SUFFIXED.fullmatch(text)):
        return round(float(match[1]) * _SUFFIXES[match[2]])
    for read in (kind, float):
        with suppress(ValueError):
            return read(text)
    return text


@cache
def _adapter(annotation: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(annotation)
