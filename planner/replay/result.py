"""One replay, and the fate of each request in it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from planner.cost.profile import Cost
from planner.deployment import Deployment
from planner.engines import Capacity, capacity
from planner.errors import InputError
from planner.replay import disaggregated, inputs, sampling
from planner.simulator import request as state
from planner.simulator.jit import Array
from planner.simulator.ledger import OVERHEAD
from planner.simulator.run import Measured, run
from planner.simulator.settings import Settings
from planner.trace.trace import Trace

MOST_EXPLAINED = 100_000  # requests; explaining about triples a replay's time and memory

EXTRAPOLATION_BAND = 0.3

SPANS = {
    "ttft": ("arrival", "first_token"),
    "tpot": ("first_token", "last_token"),
    "e2e": ("arrival", "last_token"),
}


@dataclass(frozen=True)
class Replay:
    """With a separate prefill pool, `capacity`, `settings` and the totals are the decode pool's."""

    trace: Trace
    deployment: Deployment
    cost: Cost
    capacity: Capacity
    settings: Settings
    requests: Array  # `planner.simulator.request.REQUEST` rows, in the trace's order
    measured: Measured
    prefill: disaggregated.PrefillPool | None = None

    @cached_property
    def completed(self) -> Array:
        return self.requests["status"] == state.COMPLETED

    @property
    def generated(self) -> Array:
        return self.requests["known"] - self.requests["prompt"]

    def latency_ms(self, metric: str) -> Array:
        """Each request's ttft, tpot or e2e: infinite if it was not served, NaN if it has none."""
        since, until = SPANS[metric]
        times = np.empty(len(self.requests))
        for rows in inputs.slices(len(times)):
            requests = self.requests[rows]
            times[rows] = requests[until] - requests[since]
            if metric == "tpot":
                with np.errstate(divide="ignore", invalid="ignore"):  # one token: 0 / 0 is NaN
                    times[rows] /= requests["known"] - requests["prompt"] - 1
        times /= inputs.NS_PER_MS
        times[~self.completed] = np.inf
        return times

    @property
    def uncovered_share(self) -> float:
        """The share of GPU time spent in steps larger than any that the profile measured."""
        totals = self.measured.totals
        return float(totals.uncovered_time / max(1.0, totals.busy_time))

    @property
    def band(self) -> float:
        """The step cost's error band, wider the more of it was extrapolated."""
        return math.hypot(self.cost.band, EXTRAPOLATION_BAND * self.uncovered_share)


def explains_quickly(trace: Trace, deployment: Deployment) -> bool:
    return len(trace) * deployment.parallel_samples <= MOST_EXPLAINED


def replay(
    trace: Trace,
    deployment: Deployment,
    cost: Cost,
    *,
    loop: inputs.ClosedLoop | None = None,
    keep_steps: bool | tuple[int, int] = False,
    explain: bool = False,
    progress: Callable[[float], None] | None = None,
    groups: Array | None = None,
    watch: Callable[[Array], None] | None = None,
    fast_forward: bool = True,
) -> Replay:
    """Serve the trace.

    `keep_steps` logs every step, or those that start between two times in nanoseconds. `explain`
    keeps what attribution and time series need. `groups` numbers each request from 0, for ITL by
    group. `watch` is as in `engine.run`; it is not called with two pools or parallel samples,
    where the engine's rows are not the trace's. `fast_forward` changes only the speed.
    """
    steps = keep_steps if isinstance(keep_steps, tuple) else (0, state.NEVER * keep_steps)
    keep = inputs.Recording(steps, explain, fast_forward)
    samples, prefill = deployment.parallel_samples, None
    job = inputs.engine_job(sampling.spread(trace, samples), deployment, cost, loop, keep)
    requests = job.requests
    if groups is not None:
        requests["group"] = np.repeat(groups, samples)
    if deployment.prefill_replicas:
        measured, prefill = disaggregated.serve(trace, deployment, cost, job, keep, progress)
    else:
        measured = run(job, progress, watch if samples == 1 else None)
    if (requests["status"] < state.COMPLETED).any():
        raise InputError("The replay would last for centuries. Check the step cost and the trace.")
    if samples > 1:
        requests, measured = sampling.gather(requests, measured, samples)
    # The front end delays a response without occupying the engine, so it is added afterwards.
    for rows in inputs.slices(len(requests)):
        delay = inputs.frontend_ns(cost.step, trace.prompt_tokens[rows], requests["crowd"][rows])
        requests["first_token"][rows] += delay
        requests["last_token"][rows] += delay
        if explain:
            measured.parts[rows, OVERHEAD] = measured.first_parts[rows, OVERHEAD] = delay
    room = capacity(deployment)
    return Replay(trace, deployment, cost, room, job.settings, requests, measured, prefill)
