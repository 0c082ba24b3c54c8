"""An autoscaling rule on its way into the simulator, and the replicas' lives on their way out."""

from dataclasses import dataclass

import numpy as np

from planner.deployment import Autoscale, Deployment
from planner.deployment.autoscale import METRICS
from planner.engines import capacity, engine_of
from planner.errors import InputError
from planner.simulator.autoscaler import MOST_TICKS
from planner.simulator.hpa import MILLI
from planner.simulator.jit import Array
from planner.simulator.request import NEVER, TIMED_OUT
from planner.simulator.run import Measured
from planner.simulator.settings import Scaling
from planner.trace.trace import NS, Trace


@dataclass(frozen=True)
class Lives:
    """Times by replica, in order. One that was removed while it started is `ready` only then."""

    asked: Array
    ready: Array
    removed: Array  # NEVER for one that served to the end
    gone: Array


def most_replicas(pool: Deployment) -> int:
    return max(pool.replicas, pool.autoscale.max if pool.autoscale else 0)


def check_rule(trace: Trace, deployment: Deployment, rule: Autoscale) -> None:
    if engine_of(deployment).whole_batches:
        raise InputError("--autoscale is not modelled for static or dynamic batching.")
    if rule.metric == "kv" and not capacity(deployment).blocks:
        raise InputError(
            "metric=kv in --autoscale needs the size of the KV cache. Give --model and --gpu, or "
            "--kv-cache-tokens."
        )
    if not deployment.concurrency and trace.span_s / rule.interval_s >= MOST_TICKS:
        raise InputError(
            f"The autoscaler would look at this trace over {MOST_TICKS:,} times. Lengthen the "
            "interval in --autoscale, or replay a part with --window."
        )


def scaling(trace: Trace, deployment: Deployment) -> Scaling:
    if not (rule := deployment.autoscale):
        return Scaling()
    check_rule(trace, deployment, rule)
    return Scaling(
        floor=rule.min,
        ceiling=rule.max,
        metric=METRICS.index(rule.metric),
        target=round(rule.target * MILLI),
        origin=int(trace.arrival_ns[0]),
        startup=round(rule.startup_s * NS),
        interval=round(rule.interval_s * NS),
        cooldown=round(rule.cooldown_s * NS),
    )


def lives_of(measured: Measured, requests: Array, timeout: int) -> Lives:
    """A replica that was removed is gone once its last request has ended."""
    lives, placed = measured.lives, measured.replica_of >= 0
    timed_out = requests["status"] == TIMED_OUT
    ends = np.where(timed_out, requests["arrival"] + timeout, requests["last_token"])
    gone = lives["removed"].copy()
    np.maximum.at(gone, measured.replica_of[placed], ends[placed])
    ready = np.where(lives["ready"] == NEVER, lives["removed"], lives["ready"])
    return Lives(lives["asked"], ready, lives["removed"], gone)
