"""Latency objectives, as teams write them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from planner.deployment.duration import NUMBER, duration_ms
from planner.errors import InputError, check_range, unknown

METRICS = ("ttft", "tpot", "itl", "e2e")
# A session's duration, and that over its duration on an idle fleet, whose limit is a factor.
SESSION_METRICS = ("session", "slowdown")
SCOPES = ("tenant", "priority")
SHORTEST_MS, LONGEST_MS = 1e-12, 1e23
MOST_SLOWDOWN = 1e6

_METRIC = rf"({'|'.join(METRICS)})l?"
_STATISTIC = re.compile(
    rf"({'|'.join(METRICS)}|session)l?\.(mean|median|max|p(?:{NUMBER}))<?[=<](.*)"
)
_FACTOR = re.compile(rf"({NUMBER})[x×]")
_ATTAINMENT = re.compile(rf"({NUMBER})%:(.+)")
_LIMIT = re.compile(rf"{_METRIC}<?[=<](.*)")


@dataclass(frozen=True)
class Objective:
    """A limit on the mean or a percentile of one metric, or an attainment.

    An attainment asks that `percentile` percent of requests each meet all of the limits.
    """

    limits_ms: tuple[tuple[str, float], ...]  # by metric
    percentile: float | None  # None for the mean
    attainment: bool = False
    scope: str | None = None  # one of SCOPES
    member: str | None = None  # which tenant or priority; None for each of them
    window_s: float | None = None  # it must hold in every window of this length

    @classmethod
    def parse(cls, text: str, window_s: float | None = None) -> Self:
        rule, at, whom = text.partition("@")
        rule, where = "".join(rule.lower().split()), f"the SLO {text!r}"
        scope, _, member = (word.strip() for word in whom.partition("="))
        if at and scope not in SCOPES:
            raise unknown(f"scope in {where}:", scope, SCOPES, "Write it as @tenant=NAME.")
        if match := _STATISTIC.fullmatch(rule):
            metric, statistic, limit = match.groups()
            named = {"mean": None, "median": 50.0, "max": 100.0}
            percentile = named[statistic] if statistic in named else float(statistic[1:])
            attainment = False
            if metric == "session" and (factor := _FACTOR.fullmatch(limit)):
                check_range(f"The slowdown in {text!r}", float(factor[1]), 1, MOST_SLOWDOWN)
                limits = {"slowdown": float(factor[1])}
            else:
                limits = {metric: _time_ms(limit, where)}
        elif match := _ATTAINMENT.fullmatch(rule):
            percentile, limits, attainment = float(match[1]), _limits(match[2], where), True
        else:
            raise InputError(
                f"Cannot read {where}. Write it as ttft.p99=500ms: one of {', '.join(METRICS)}, "
                "then a percentile or mean, then a limit. For a share of requests that meet "
                "several limits, write 99%:ttft=500ms,tpot=50ms. For a session's duration, write "
                "session.p90=20m, or session.p90=1.2x against an idle fleet."
            )
        check_range(f"The percentile in {text!r}", percentile, 0, 100)
        return cls(
            tuple(limits.items()), percentile, attainment, scope or None, member or None, window_s
        )

    @property
    def metric(self) -> str:
        return self.limits_ms[0][0]

    @property
    def limit_ms(self) -> float:
        return self.limits_ms[0][1]

    @property
    def of_sessions(self) -> bool:
        return self.metric in SESSION_METRICS

    def __str__(self) -> str:
        """As `parse` reads it."""
        if self.attainment:
            limits = ",".join(f"{metric}={limit:.12g}ms" for metric, limit in self.limits_ms)
            rule = f"{self.percentile:.12g}%:{limits}"
        else:
            statistic = "mean" if self.percentile is None else f"p{self.percentile:.12g}"
            name, unit = ("session", "x") if self.metric == "slowdown" else (self.metric, "ms")
            rule = f"{name}.{statistic}={self.limit_ms:.12g}{unit}"
        member = f"={self.member}" if self.member else ""
        return f"{rule}@{self.scope}{member}" if self.scope else rule


def parse_slo(texts: Iterable[str] | None, window: str | None = None) -> list[Objective]:
    """Read `--slo` and `--slo-window`."""
    window_s = None if window is None else _time_ms(window, "--slo-window") / 1000
    check_range("--slo-window in seconds", window_s, 0.001, 10**9)
    objectives = list(dict.fromkeys(Objective.parse(text, window_s) for text in texts or ()))
    if window_s and not objectives:
        raise InputError("--slo-window needs an objective. Add one, such as --slo ttft.p99=500ms.")
    return objectives


def _time_ms(text: str, where: str) -> float:
    if not SHORTEST_MS <= (time := duration_ms(text, where)) < LONGEST_MS:
        raise InputError(f"In {where}, write a time above zero with its unit, such as 500ms or 2s.")
    return time


def _limits(text: str, where: str) -> dict[str, float]:
    limits = {}
    for part in text.split(","):
        match = _LIMIT.fullmatch(part)
        if not match or match[1] == "itl" or match[1] in limits:
            raise InputError(
                f"Cannot read {part!r} in {where}. An attainment limits each request's ttft, tpot "
                "or e2e, once each, as in 99%:ttft=500ms,tpot=50ms."
            )
        limits[match[1]] = _time_ms(match[2], where)
    return limits
