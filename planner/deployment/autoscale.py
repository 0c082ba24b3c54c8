"""A scaling rule: what a Kubernetes HorizontalPodAutoscaler is told, and how long a start takes."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from planner.deployment.duration import duration_ms
from planner.deployment.parse import parse_value
from planner.errors import InputError, check_range, unknown

METRICS = ("requests", "waiting", "kv")
MOST_SCALED = 10_000  # replicas
EXAMPLE = "min=1,max=8,metric=requests,target=32,startup=180s"
_LIMITS = {
    "min": (1, MOST_SCALED),
    "max": (1, MOST_SCALED),
    "target": (0.001, 10**9),  # Kubernetes counts in thousandths
    "startup_s": (0, 86_400),
    "interval_s": (0.001, 86_400),
    "cooldown_s": (0, 86_400),
}
_FIELDS = {name.removesuffix("_s"): name for name in ("min", "max", "metric", *_LIMITS)}


@dataclass(frozen=True, kw_only=True)
class Autoscale:
    """Every `interval_s`, ask for enough replicas to bring `metric` to `target` on each."""

    min: int = 1
    max: int
    # `requests` is running plus waiting; `kv` is the share of the KV cache in use, from 0 to 1.
    metric: str = "requests"
    target: float
    startup_s: float = 180.0  # from asking for a replica until it serves
    interval_s: float = 15.0
    cooldown_s: float = 300.0  # the stabilization window for scaling down

    def __post_init__(self) -> None:
        _check(asdict(self))

    @classmethod
    def parse(cls, text: str) -> Self:
        stated = stated_in(text)
        if missing := [name for name in ("max", "target") if name not in stated]:
            raise InputError(
                f"--autoscale needs {' and '.join(missing)}, as in {EXAMPLE}. "
                "`servecast plan --search autoscale` finds them."
            )
        return cls(**stated)

    def within(self, replicas: int) -> int:
        return min(max(replicas, self.min), self.max)

    def __str__(self) -> str:
        """As `parse` reads it."""
        return _written(asdict(self))


def rule_text(value: object) -> str:
    """A whole or partial rule, given as text, a mapping or an `Autoscale`, once it is checked."""
    if isinstance(value, Mapping):
        value = ",".join(f"{key}={each}" for key, each in value.items())
    if not isinstance(value, str | Autoscale):
        raise InputError(f"--autoscale takes a rule, such as {EXAMPLE}.")
    return _written(stated_in(str(value)))


def stated_in(text: str) -> dict[str, Any]:
    """The fields of `Autoscale` that the text gives."""
    stated: dict[str, Any] = {}
    for part in re.split("[,;]", text.strip().rstrip(",")):
        key, equals, value = (word.strip().lower() for word in part.partition("="))
        if not equals:
            raise InputError(f"Cannot read {part[:40]!r} in --autoscale. Write it as {EXAMPLE}.")
        if key not in _FIELDS:
            raise unknown("key in --autoscale:", key[:40], _FIELDS)
        if (name := _FIELDS[key]) in stated:
            raise InputError(f"--autoscale gives {key} twice. Keep one.")
        stated[name] = _value(name, value)
        if value.endswith("%") and not re.search(r"metric\s*=\s*kv", text, re.IGNORECASE):
            raise InputError("A target in percent is for metric=kv. Add that, or give a count.")
    _check(stated)
    return stated


def _value(name: str, text: str) -> Any:
    where = f"{name.removesuffix('_s')} in --autoscale"
    if name.endswith("_s"):
        return duration_ms(text, where) / 1000
    if name == "target":
        return parse_value(where, float, text.removesuffix("%")) / (100 if "%" in text else 1)
    return text if name == "metric" else parse_value(where, int, text)


def _check(stated: Mapping[str, Any]) -> None:
    if stated.get("min") == 0:
        raise InputError("--autoscale cannot scale to zero, as an HPA does not. Give min=1.")
    for name, limits in _LIMITS.items():
        check_range(f"{name.replace('_s', ' (seconds)')} in --autoscale", stated.get(name), *limits)
    if (metric := stated.get("metric", "requests")) not in METRICS:
        raise unknown("metric in --autoscale:", metric[:40], METRICS)
    if stated.get("min", 1) > stated.get("max", MOST_SCALED):
        raise InputError(f"In --autoscale, min is {stated['min']} and max only {stated['max']}.")
    if metric == "kv" and stated.get("target", 0) > 1:
        raise InputError("With metric=kv, the target is a share of the cache. Write 0.8 or 80%.")


def _written(stated: Mapping[str, Any]) -> str:
    def word(name: str) -> str:
        value = stated[name]
        if name.endswith("_s"):
            return f"{value:.9f}".rstrip("0").rstrip(".") + "s"
        return f"{value:.12g}" if name == "target" else str(value)

    return ",".join(f"{key}={word(name)}" for key, name in _FIELDS.items() if name in stated)
