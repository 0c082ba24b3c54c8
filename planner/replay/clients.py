"""Who sends the requests: the trace's clock, or clients that wait for their answers."""

from dataclasses import dataclass

import numpy as np

from planner.deployment import Deployment
from planner.engines import engine_of
from planner.errors import InputError
from planner.simulator.clients import Releases
from planner.simulator.run import PoolJob
from planner.simulator.settings import PRIORITY, SHORTEST_PROMPT
from planner.trace.trace import Trace, offsets_of

_NONE = np.zeros(0, np.int64)


@dataclass(frozen=True)
class ClosedLoop:
    """`--concurrency`, but for clients that start when a benchmark's log says that they did."""

    clients: int


def has_pauses(trace: Trace) -> bool:
    return trace.sessions is not None and bool((trace.sessions.previous >= 0).any())


def follows_sessions(trace: Trace, deployment: Deployment) -> bool:
    return deployment.closed_loop and has_pauses(trace)


def releases(trace: Trace, deployment: Deployment, loop: ClosedLoop | None) -> Releases:
    clients, sessions = loop.clients if loop else deployment.concurrency, trace.sessions
    if sessions and follows_sessions(trace, deployment):
        order = np.argsort(sessions.previous, kind="stable")
        offsets = offsets_of(np.bincount(sessions.previous + 1, minlength=len(trace) + 1))[1:]
        found = Releases(order[: offsets[0]], offsets, order, sessions.think_ns[order])
    elif clients:
        found = Releases(np.arange(min(clients, len(trace))), _NONE, _NONE, _NONE)
    else:
        return Releases(_NONE, _NONE, _NONE, _NONE)
    if engine_of(deployment).whole_batches or deployment.parallel_samples > 1:
        raise InputError(
            "A closed loop does not go with static or dynamic batching, or --parallel-samples. "
            "Replay the trace at its own times instead, without --closed-loop or --concurrency."
        )
    return found


def await_sending(pool: PoolJob, deployment: Deployment) -> None:
    """Take the trace's times out of a closed loop's rows. A queue's rank gains the turn later."""
    rows = pool.requests
    if deployment.concurrency:
        rows["arrival"] = rows["arrival"][0]
    if pool.settings.order in (PRIORITY, SHORTEST_PROMPT):
        pool.queue_ranks[:] = pool.tiers if pool.settings.order == PRIORITY else rows["prompt"]
        pool.queue_ranks[:] *= len(rows)
