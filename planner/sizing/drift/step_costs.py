"""How far the step costs are from those that the measured latencies imply."""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from planner.deployment import Deployment
from planner.metrics.measured import compared, histograms, logged_ms
from planner.metrics.results import MeasuredLatency
from planner.replay import replay
from planner.sizing.drift.results import StepCostCheck
from planner.sizing.trial import Trial
from planner.trace.trace import Trace

# Decoding is nearly all steps. TTFT also holds queues, which the traffic's bursts decide.
FITTED = ("tpot", "itl", "e2e", "ttft")
WIDEST = 8.0  # times, either way
NARROWEST_BAND = 0.05  # for step costs that state none
STEADY = 0.9  # of requests, served by the usual number of replicas


class Seen(NamedTuple):
    replicas: float  # that served the mean request
    steady: bool


def replicas_seen(trace: Trace, deployment: Deployment) -> Seen | None:
    """If metrics show each server."""
    if not trace.metered or trace.interval is None:
        return None
    if (servers := trace.metered.intervals.servers) is None:
        return None
    ranks = deployment.split.dp if deployment.scheduler == "vllm" else 1  # each has its series
    each = servers[trace.interval]
    return Seen(float(each.mean()) / ranks, bool(np.mean(each == np.median(each)) >= STEADY))


def check_step_costs(trace: Trace, served: Trial, band: float) -> StepCostCheck | None:
    """`served` is the fleet on which the latencies were measured."""
    if not (logged_ms(trace) or histograms(trace)):
        return None

    @functools.cache
    def latencies(log_factor: float) -> dict[str, MeasuredLatency]:
        result = replay(trace, served.deployment, served.design.cost.scaled(math.exp(log_factor)))
        return {row["metric"]: row for row in compared(result)}

    if not (metric := next((name for name in FITTED if name in latencies(0.0)), None)):
        return None

    def error(log_factor: float) -> float:
        row = latencies(log_factor).get(metric)
        return math.log(row["predicted_ms"] / row["measured_ms"]) if row else math.log(WIDEST)

    # Latency grows at least as fast as step cost, so the plain ratio nearly always overshoots.
    limit = math.copysign(math.log(WIDEST), -error(0.0))
    ends = (
        end for end in (min(-error(0.0), limit, key=abs), limit) if error(end) * error(0.0) <= 0
    )
    end = next(ends, None)
    factor = math.exp(limit if end is None else brentq(error, 0.0, end, xtol=0.005))
    band = max(band, NARROWEST_BAND)
    return {
        "replicas": None if served.deployment.autoscale else served.replicas,
        "latencies": list(latencies(0.0).values()),
        "fitted_to": metric,
        "factor": factor,
        "band": band,
        "within_band": abs(factor - 1) <= band,
    }
