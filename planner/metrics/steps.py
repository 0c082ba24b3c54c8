"""One replica's steps over a few seconds, each split into prefill and decode."""

import numpy as np

from planner.cost.profile import Cost
from planner.deployment import Deployment
from planner.metrics.results import StepRow, StepTimeline
from planner.replay import Replay, replay
from planner.replay.inputs import NS_PER_MS
from planner.simulator.jit import Array
from planner.trace.trace import NS, Trace

MAX_STEPS = 2000


def steps_between(
    trace: Trace,
    deployment: Deployment,
    cost: Cost,
    window_s: tuple[float, float],
    replica: int | None = None,
    request: int | None = None,
) -> StepTimeline:
    """The first `MAX_STEPS` that start in a window, counted from the first arrival.

    Without `replica`, it is the one that worked on `request` then, or else the first.
    """
    origin = int(trace.arrival_ns[0])
    start, end = (origin + round(seconds * NS) for seconds in window_s)
    result = replay(trace, deployment, cost, keep_steps=(start, end))
    rows = result.measured.step_rows
    if replica is None:
        replica = int(rows["replica"][rows["request"] == request].max(initial=0))
    rows = rows[rows["replica"] == replica]
    _, first, step = np.unique(rows["step"], return_index=True, return_inverse=True)
    prefills, tokens = is_prefill(result, rows), rows["scheduled"]
    prefill = np.bincount(step, np.where(prefills, tokens, 0))
    decode = np.bincount(step, np.where(prefills, 0, tokens))
    preempted = np.bincount(step[tokens == 0], minlength=len(first))
    steps = [
        StepRow(
            start_s=(int(row["start"]) - origin) / NS,
            ms=int(row["end"] - row["start"]) / NS_PER_MS,
            prefill=int(prefill[number]),
            decode=int(decode[number]),
            preempted=int(preempted[number]),
        )
        for number, row in enumerate(rows[first[:MAX_STEPS]])
    ]
    return {"replica": replica, "count": len(first), "steps": steps}


def is_prefill(result: Replay, rows: Array) -> Array:
    """Which of the replay's step rows compute a prompt, or recompute a preempted request."""
    tokens, drafts = rows["scheduled"], rows["drafts"]
    in_prompt = rows["computed"] < result.trace.prompt_tokens[rows["request"]]
    return np.logical_and(tokens > 0, in_prompt | (tokens - drafts > 1))
