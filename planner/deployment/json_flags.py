"""Flags whose value is a JSON object."""

import json
import re
from typing import Any

from planner.errors import InputError

_LITERAL = re.compile(r"true|false|-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?")


def json_object(text: str, what: str) -> dict[str, Any]:
    try:
        members = json.loads(text)
    except (ValueError, RecursionError):
        members = None
    if not isinstance(members, dict):
        raise InputError(f"{what} is not a JSON object. Write it out, in single quotes.")
    return members


def as_json(members: dict[Any, Any]) -> str:
    """With the numbers and switches that were kept as text."""

    def typed(value: Any) -> Any:
        if isinstance(value, dict):
            return {str(key): typed(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(typed, value))
        return json.loads(value) if isinstance(value, str) and _LITERAL.fullmatch(value) else value

    return json.dumps(typed(members), default=str)
