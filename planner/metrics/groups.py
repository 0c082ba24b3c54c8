"""Figures for each tenant or priority."""

import numpy as np

from planner.metrics.results import GroupSummary, RequestCounts, Statistics
from planner.metrics.samples import Samples
from planner.replay import Replay
from planner.replay.inputs import NS_PER_MS
from planner.simulator.jit import Array
from planner.simulator.request import NEVER, TIMED_OUT

PERCENTILES = (50, 90, 99)
MAX_GROUPS = 500


def statistics(pool: Samples) -> Statistics:
    return {"mean": pool.statistic(None)} | {f"p{p}": pool.statistic(p) for p in PERCENTILES}


def counts(completed: Array) -> RequestCounts:
    served = int(completed.sum())
    return {"offered": len(completed), "completed": served, "rejected": len(completed) - served}


def waits_ms(replay: Replay) -> Array:
    """From each request's arrival to its first step, or to its timeout if it never had one."""
    admitted, requests = replay.measured.admitted, replay.requests
    gave_up = np.where(
        requests["status"] == TIMED_OUT, (replay.deployment.timeout_s or 0) * 1000, 0
    )
    return np.where(admitted < NEVER, (admitted - requests["arrival"]) / NS_PER_MS, gave_up)


def by_group(replay: Replay, column: Array) -> tuple[dict[str, GroupSummary], int]:
    """The figures of the groups with most requests, in order of name, and how many are left out."""
    names, group, sizes = np.unique(column, return_inverse=True, return_counts=True)
    members = np.split(np.argsort(group, kind="stable"), np.cumsum(sizes)[:-1])
    ttft, tpot, e2e = (replay.latency_ms(metric) for metric in ("ttft", "tpot", "e2e"))
    waits = waits_ms(replay) if replay.settings.explain else None
    figures: dict[str, GroupSummary] = {}
    for number in np.sort(np.argsort(-sizes, kind="stable")[:MAX_GROUPS]):
        rows = members[number]
        figures[str(names[number])] = {
            "requests": counts(replay.completed[rows]),
            "ttft_ms": served_statistics(ttft[rows]),
            "tpot_ms": served_statistics(tpot[rows]),
            "e2e_ms": served_statistics(e2e[rows]),
            "longest_wait_ms": None if waits is None else float(waits[rows].max()),
        }
    return figures, len(names) - len(figures)


def served_statistics(values: Array) -> Statistics:
    values = np.sort(values[np.isfinite(values)])
    return statistics(Samples(values, np.ones(len(values), np.int8)))
