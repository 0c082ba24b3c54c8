"""One replay, and the fate of each request in it."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from planner.cost.profile import Cost
from planner.deployment import Deployment
from planner.engines import Capacity, capacity
from planner.errors import InputError
from planner.replay import idle, inputs, sampling
from planner.replay.clients import ClosedLoop
from planner.replay.requests import slices
from planner.replay.scaling import Lives, lives_of
from planner.simulator import request as state
from planner.simulator.jit import Array
from planner.simulator.kv_settings import KvSettings
from planner.simulator.run import Measured, SoFar, run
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
class PrefillPool:
    settings: Settings
    measured: Measured
    link_time: int  # nanoseconds that the links were busy, in sum


@dataclass(frozen=True)
class Replay:
    """With a separate prefill pool, `capacity`, `settings` and the totals are the decode pool's."""

    trace: Trace
    deployment: Deployment
    cost: Cost
    capacity: Capacity
    settings: Settings
    kv: KvSettings
    requests: Array  # `planner.simulator.request.REQUEST` rows, in the trace's order
    measured: Measured
    prefill: PrefillPool | None = None
    lives: Lives | None = None  # of the main pool's replicas, if it is autoscaled
    # `idle_ns` of each fleet and step cost. Replays of one trace may share it.
    idle_times: dict[Hashable, Array] = field(default_factory=dict)

    @cached_property
    def completed(self) -> Array:
        return self.requests["status"] == state.COMPLETED

    @property
    def has_ranks(self) -> bool:
        """Whether either pool has data-parallel ranks."""
        return any(pool.settings.ranks > 1 for pool in (self, self.prefill) if pool)

    @property
    def generated(self) -> Array:
        return self.requests["num_tokens"] - self.requests["prompt"]

    def latency_ms(self, metric: str) -> Array:
        """Each request's ttft, tpot or e2e: infinite if it was not served, NaN if it has none."""
        since, until = SPANS[metric]
        times = np.empty(len(self.requests))
        for rows in slices(len(times)):
            requests = self.requests[rows]
            times[rows] = requests[until] - requests[since]
            if metric == "tpot":
                with np.errstate(divide="ignore", invalid="ignore"):  # one token: 0 / 0 is NaN
                    times[rows] /= requests["num_tokens"] - requests["prompt"] - 1
        times /= inputs.NS_PER_MS
        times[~self.completed] = np.inf
        return times

    @property
    def idle_ns(self) -> Array:
        """How long each turn of a session takes by itself, with its session's history cached."""
        fleet = replace(idle.one_replica(self.deployment), timeout_s=None)
        key = fleet, self.cost.step, (self.cost.prefill or self.cost).step
        if key not in self.idle_times:
            rows, times = idle.by_session(self.trace), np.zeros(len(self.trace), np.int64)
            alone = replay(idle.apart(self.trace.take(rows)), fleet, self.cost)
            times[rows] = np.where(
                alone.completed, alone.requests["last_token"] - alone.requests["arrival"], 0
            )
            self.idle_times[key] = times
        return self.idle_times[key]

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
    loop: ClosedLoop | None = None,
    keep_steps: bool | tuple[int, int] = False,
    explain: bool = False,
    progress: Callable[[float], None] | None = None,
    groups: Array | None = None,
    watch: Callable[[SoFar], None] | None = None,
    fast_forward: bool = True,
) -> Replay:
    """Serve the trace.

    `keep_steps` logs every step, or those that start between two times in nanoseconds. `explain`
    keeps what attribution and time series need. `groups` numbers each request from 0, for ITL by
    group. `watch` is as in `simulator.run`; it is not called with parallel samples, where the
    simulator's rows are not the trace's. `fast_forward` changes only the speed.
    """
    if not isinstance(keep_steps, tuple):
        keep_steps = (0, state.NEVER if keep_steps else 0)
    keep = inputs.Recording(keep_steps, explain, groups is not None, fast_forward)
    samples = deployment.parallel_samples
    job = inputs.simulator_job(sampling.spread(trace, samples), deployment, cost, loop, keep)
    requests, prefill = job.main.requests, None
    if groups is not None:
        requests["group"] = np.repeat(groups, samples)
    measured, before, link_time = run(job, progress, watch if samples == 1 else None)
    if (requests["status"] < state.COMPLETED).any():
        raise InputError("The replay would last for centuries. Check the step cost and the trace.")
    lives = lives_of(measured, requests, job.settings.timeout) if deployment.autoscale else None
    if job.prefill and before:
        prefill = PrefillPool(job.prefill.settings, before, link_time)
        measured = _joined(before, measured, len(measured.lives) or deployment.replicas)
    if samples > 1:
        requests, measured = sampling.gather(requests, measured, samples)
    settings, kv, room = job.main.settings, job.main.kv, capacity(deployment)
    return Replay(trace, deployment, cost, room, settings, kv, requests, measured, prefill, lives)


def _joined(prefill: Measured, decode: Measured, replicas: int) -> Measured:
    """The decode pool's figures, with each request's whole story. Its replicas count first."""
    prefill.step_rows["replica"] += replicas
    return replace(
        decode,
        step_rows=np.concatenate((decode.step_rows, prefill.step_rows)),
        loaded=prefill.loaded,
        admitted=prefill.admitted,
        parts=prefill.parts + decode.parts,
        first_parts=prefill.first_parts,
    )
