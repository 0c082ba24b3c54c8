"""One replica's steps over a few seconds, each split into prefill and decode."""

from typing import Any

import numpy as np

from planner.cost.profile import Cost
from planner.deployment import Deployment
from planner.replay import replay
from planner.replay.inputs import NS_PER_MS
from planner.trace.trace import NS, Trace

MAX_STEPS = 2000


def steps_between(
    trace: Trace,
    deployment: Deployment,
    cost: Cost,
    window_s: tuple[float, float],
    replica: int | None = None,
    request: int | None = None,
) -> dict[str, Any]:
    """The first `MAX_STEPS` that start in a window, counted from the first arrival.

    Without `replica`, it is the one that worked on `request` then, or else the first.
    """
    origin = int(trace.arrival_ns[0])
    start, end = (origin + round(seconds * NS) for seconds in window_s)
    rows = replay(trace, deployment, cost, keep_steps=(start, end)).measured.step_rows
    if replica is None:
        replica = int(rows["replica"][rows["request"] == request].max(initial=0))
    rows = rows[rows["replica"] == replica]
    _, first, step = np.unique(rows["step"], return_index=True, return_inverse=True)
    # A preempted request computes its own output again, as one more prefill.
    prefills = (rows["computed"] < trace.prompt_tokens[rows["request"]]) | (rows["scheduled"] > 1)
    columns = {
        "start_s": (rows["start"][first] - origin) / NS,
        "ms": (rows["end"] - rows["start"])[first] / NS_PER_MS,
        "prefill": np.bincount(step, rows["scheduled"] * prefills).astype(int),
        "decode": np.bincount(step, rows["scheduled"] * ~prefills).astype(int),
        "preempted": np.bincount(step, rows["scheduled"] == 0).astype(int),
    }
    shown = zip(*(column[:MAX_STEPS].tolist() for column in columns.values()), strict=True)
    steps = [dict(zip(columns, values, strict=True)) for values in shown]
    return {"replica": replica, "count": len(first), "steps": steps}
