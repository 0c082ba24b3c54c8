"""The traffic and the fleet that show how long each request takes with no other in its way."""

from dataclasses import replace

import numpy as np

from planner.deployment import Deployment
from planner.trace.trace import MAX_ARRIVAL_NS, NS, Ints, Trace

APART_NS = 86_400 * NS


def apart(trace: Trace) -> Trace:
    """The same requests, each long after the one before."""
    gap = min(APART_NS, MAX_ARRIVAL_NS // 2 // len(trace))
    return replace(trace, arrival_ns=np.arange(len(trace)) * gap)


def by_session(trace: Trace) -> Ints:
    """The requests of one session after another, so that each finds its own history cached."""
    assert trace.sessions
    order = np.argsort(trace.sessions.id, kind="stable")
    return order[trace.sessions.id[order] >= 0]


def one_replica(deployment: Deployment) -> Deployment:
    """Of each pool. Its router keeps a session on one rank."""
    return replace(
        deployment.in_open_loop(),
        replicas=1,
        prefill_replicas=min(1, deployment.prefill_replicas),
        router="session-affinity",
        fail_replica_at_s=None,
        autoscale=None,
    )
