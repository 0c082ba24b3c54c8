"""The planner words its advice in flags. Here each flag goes by the name of its control."""

import re

from app.settings import LABELS
from planner.engines.settings import canonical
from planner.trace.fields import HOW_TO_MAP

NAMES = LABELS | {"served_by": "Replicas that served it"}
# A quoted name or a whole command stays as it is.
_PARTS = re.compile(
    r"(`[^`]*`|(?<!\w)'[^']*'(?!\w)|(?:servecast [a-z]+|vllm serve) .*?(?:[.;] |$))"
    r"|(?<![\w-])(--[a-z][a-z-]*[a-z])(?: GPU=DOLLARS| N\b)?"
)


def with_controls(text: str) -> str:
    return _PARTS.sub(_control, text.replace(HOW_TO_MAP, "“Map columns”"))


def _control(found: re.Match[str]) -> str:
    name = canonical(found[2] or "")
    if name.startswith("no_") and name[3:] in NAMES:
        return f"“{NAMES[name[3:]]}” off"
    return f"“{NAMES[name]}”" if name in NAMES else found[0]
