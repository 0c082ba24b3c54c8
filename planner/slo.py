"""Latency objectives, as teams write them."""

import re
from dataclasses import dataclass
from typing import Self

from planner.errors import InputError, check_range

METRICS = ("ttft", "tpot", "itl", "e2e")
UNIT_MS = {"us": 1e-3, "ms": 1.0, "s": 1e3, "m": 60e3, "min": 60e3, "h": 3600e3}

_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_OBJECTIVE = re.compile(rf"({'|'.join(METRICS)})l?\.(mean|median|max|p(?:{_NUMBER}))<?[=<](.*)")
_DURATION = re.compile(rf"({_NUMBER})({'|'.join(UNIT_MS)})")


@dataclass(frozen=True)
class Objective:
    """A limit on the mean or a percentile of one metric."""

    metric: str
    percentile: float | None  # None for the mean
    limit_ms: float

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _OBJECTIVE.fullmatch("".join(text.lower().split()))
        if not match:
            raise InputError(
                f"Cannot read the SLO {text!r}. Write it as ttft.p99=500ms: one of "
                f"{', '.join(METRICS)}, then a percentile or mean, then a limit."
            )
        metric, statistic, limit = match.groups()
        named = {"mean": None, "median": 50.0, "max": 100.0}
        percentile = named[statistic] if statistic in named else float(statistic[1:])
        check_range(f"The percentile in {text!r}", percentile, 0, 100)
        return cls(metric, percentile, duration_ms(limit, f"the SLO {text!r}"))

    @property
    def name(self) -> str:
        return f"{self.metric}.{'mean' if self.percentile is None else f'p{self.percentile:g}'}"

    def __str__(self) -> str:
        return f"{self.name}={self.limit_ms:.12g}ms"


def duration_ms(text: str, where: str) -> float:
    match = _DURATION.fullmatch(text.strip().lower())
    if not match or not 0 < float(match[1]) < 1e15:
        raise InputError(f"In {where}, write a time above zero with its unit, such as 500ms or 2s.")
    return float(match[1]) * UNIT_MS[match[2]]
