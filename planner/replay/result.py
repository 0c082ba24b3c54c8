"""One replay, and the fate of each request in it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from planner.capacity import Capacity, capacity
from planner.cost.profile import Cost
from planner.engine import request as state
from planner.engine.jit import Array
from planner.engine.run import Measured, run
from planner.engine.settings import Settings
from planner.errors import InputError
from planner.replay import inputs
from planner.spec import Deployment
from planner.trace.trace import Trace


@dataclass(frozen=True)
class Replay:
    trace: Trace
    deployment: Deployment
    cost: Cost
    capacity: Capacity
    settings: Settings
    requests: Array  # `planner.engine.request.REQUEST` rows, in the trace's order
    measured: Measured

    @cached_property
    def completed(self) -> Array:
        return self.requests["status"] == state.COMPLETED

    @cached_property
    def generated(self) -> Array:
        return self.requests["known"] - self.requests["prompt"]

    def latency_ms(self, metric: str) -> Array:
        """Each request's ttft, tpot or e2e: infinite if it was not served, NaN if it has none."""
        arrival, first, last = (self.requests[k] for k in ("arrival", "first_token", "last_token"))
        if metric == "tpot":
            ns = (last - first) / np.where(self.generated > 1, self.generated - 1, np.nan)
        else:
            ns = {"ttft": first, "e2e": last}[metric] - arrival
        return np.where(self.completed, ns / inputs.NS_PER_MS, np.inf)


def replay(
    trace: Trace,
    deployment: Deployment,
    cost: Cost,
    *,
    loop: inputs.ClosedLoop | None = None,
    keep_steps: bool = False,
    progress: Callable[[float], None] | None = None,
    groups: Array | None = None,
    watch: Callable[[Array], None] | None = None,
) -> Replay:
    """`groups` numbers each request from 0, for ITL by group. `watch` is as in `engine.run`."""
    room = capacity(deployment)
    settings = inputs.engine_settings(trace, deployment, room.blocks, cost.step, loop, keep_steps)
    requests = inputs.engine_requests(trace, deployment, settings)
    if groups is not None:
        requests["group"] = groups
    measured = run(
        settings,
        inputs.engine_rates(cost.step, deployment, cost.profile.coverage),
        inputs.engine_curve(cost.step, deployment),
        requests,
        np.array(trace.prefixes.ids if trace.prefixes else (), np.int64),
        progress,
        watch,
    )
    if (requests["status"] < state.COMPLETED).any():
        raise InputError("The replay would last for centuries. Check the step cost and the trace.")
    # The front end delays a response without occupying the engine, so it is added afterwards.
    delay = inputs.frontend_ns(cost.step, trace.prompt_tokens, requests["crowd"])
    requests["first_token"] += delay
    requests["last_token"] += delay
    return Replay(trace, deployment, cost, room, settings, requests, measured)
