"""What --hf-overrides changes in a model. Of that, only the longest context is modelled."""

import json
from dataclasses import replace
from typing import Any

from planner.catalog.model import Model
from planner.deployment import parse_value
from planner.deployment.json_flags import json_object
from planner.errors import check_range

_ROPE = ("rope_parameters", "rope_scaling")
_POSITIONS = "max_position_embeddings"


def overridden(model: Model, text: str) -> Model:
    overrides = json_object(text, "--hf-overrides")
    language = _language(overrides)
    positions = _number(language, _POSITIONS, model.max_positions)
    rope = _rope(language)
    kind, factor = rope.get("rope_type", rope.get("type")), _number(rope, "factor", 1)
    if kind == "yarn":
        positions = max(positions, factor * _number(rope, f"original_{_POSITIONS}", positions))
    elif kind in ("linear", "dynamic"):
        positions *= factor
    check_range("The longest context under --hf-overrides", positions, 2, 10**8)
    notes = model.approximations
    if others := (overrides.keys() | language.keys()) - {
        *_ROPE,
        _POSITIONS,
        "text_config",
        "rope_theta",
    }:
        names = ", ".join(sorted(key[:40] for key in others)[:8])
        notes += (f"--hf-overrides changes {names}, which is not modelled.",)
    return replace(model, max_positions=int(positions), approximations=notes)


def with_positions(text: str, positions: int) -> str:
    """Newer vLLM takes YaRN's context from this key alone, where older ones multiplied it out."""
    overrides = json_object(text, "--hf-overrides")
    language = _language(overrides)
    if "yarn" in _rope(language).values():
        language[_POSITIONS] = positions
    return json.dumps(overrides, separators=(",", ":"))


def _language(overrides: dict[str, Any]) -> dict[str, Any]:
    nested = overrides.get("text_config")
    return nested if isinstance(nested, dict) else overrides


def _rope(language: dict[str, Any]) -> dict[str, Any]:
    return next((language[key] for key in _ROPE if isinstance(language.get(key), dict)), {})


def _number(members: dict[str, Any], key: str, default: float) -> float:
    value: float = parse_value(f"{key} in --hf-overrides", float, members.get(key) or default)
    return value
