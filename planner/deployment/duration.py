"""The one parser of lengths of time."""

import re

from planner.errors import InputError

UNIT_MS = {"us": 1e-3, "ms": 1.0, "s": 1e3, "min": 60e3, "m": 60e3, "h": 3600e3, "d": 86_400e3}
NUMBER = r"\d+(?:\.\d*)?|\.\d+"
# An exponent is how a tiny limit is written back.
_PART = rf"((?:{NUMBER})(?:e-\d\d)?)\s*({'|'.join(UNIT_MS)})\s*"


def duration_ms(text: str, where: str) -> float:
    """Milliseconds in `500ms`, `90s` or `1h30m`. Only zero may go without a unit."""
    written = text.strip().lower()
    if not re.fullmatch(rf"0|(?:{_PART})+", written):
        raise InputError(
            f"Cannot read {text!r} in {where}. Give a unit, as in 500ms, 90s, 10m or 2h."
        )
    return sum(float(number) * UNIT_MS[unit] for number, unit in re.findall(_PART, written))
