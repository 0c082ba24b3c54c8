"""How a setting is declared. Flags, scenario keys, keywords and controls are built from it."""

from collections.abc import Mapping
from dataclasses import field
from typing import Any

NO_BUDGET = 10**12
MAX_COUNT = NO_BUDGET
MAX_REPLICAS = 100_000
MAX_SECONDS = 10**9
NAMED = ("model", "gpu", "prefill_gpu")  # settings that are given by name, and looked up


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def setting(
    default: Any,
    help: str,
    *aliases: str,
    within: tuple[float, float] | None = None,
    choices: tuple[str, ...] = (),
    needs: Mapping[str, Any] | None = None,
) -> Any:
    """`needs` gives the values of other settings without which this one has no effect."""
    notes = dict(help=help, aliases=aliases, within=within, choices=choices, needs=needs or {})  # noqa: C408
    return field(default=default, metadata=notes)
