"""The one error that users are meant to see, and helpers that word it."""

import difflib
import math
from collections.abc import Iterable

MOST_LISTED = 60


class InputError(ValueError):
    """Bad input. The message names the cause and the remedy, and is shown without a traceback."""


def unknown(kind: str, name: str, choices: Iterable[str], remedy: str = "") -> InputError:
    """Describe a name that is not among `choices`, suggesting the nearest one."""
    known = list(choices)
    near = difflib.get_close_matches(name.lower(), known, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    listed = ", ".join(known[:MOST_LISTED]) + (", …" if len(known) > MOST_LISTED else "")
    return InputError(f"Unknown {kind} {name!r}.{hint} Known: {listed}. {remedy}".strip())


def check_range(name: str, value: float | None, low: float, high: float = math.inf) -> None:
    """Refuse a value outside [low, high], NaN and infinity included. None means unset."""
    if value is None or (low <= value <= high and value != math.inf):
        return
    allowed = f"at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
    raise InputError(f"{name} is {value}; it must be a finite number, {allowed}.")
