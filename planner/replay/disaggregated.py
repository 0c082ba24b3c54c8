"""Separate pools for prefill and decode, as in Splitwise and DistServe.

The prefill pool sends each request's first token, and then its KV over a link. Nothing flows back,
so the engine runs one pool after the other.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from planner.catalog.memory import kv_bytes_per_token
from planner.cost.profile import Cost
from planner.deployment import Deployment
from planner.errors import InputError
from planner.replay.inputs import Recording, engine_job
from planner.simulator import request as state
from planner.simulator.jit import Array
from planner.simulator.ledger import KV_TRANSFER
from planner.simulator.run import Job, Measured, run
from planner.simulator.settings import Settings
from planner.trace.trace import MAX_ARRIVAL_NS, Trace

CARRIED_OVER = ("first_token", "last_token", "known", "cached", "crowd")


@dataclass(frozen=True)
class PrefillPool:
    settings: Settings
    measured: Measured
    link_time: int  # nanoseconds that the links were busy, in sum
    peak_parked_tokens: int  # KV that the pool held for the link or for room in the decode pool


def serve(
    trace: Trace,
    deployment: Deployment,
    cost: Cost,
    job: Job,
    keep: Recording,
    progress: Callable[[float], None] | None,
) -> tuple[Measured, PrefillPool]:
    """Fill in the requests of `job`, which is the decode pool's."""
    pool, requests = deployment.prefill_pool, job.requests
    assert pool and deployment.model
    firsts = replace(trace, output_tokens=np.ones(len(trace), np.int32), max_tokens=None)
    pool = replace(pool, max_tokens=None)
    early = replace(engine_job(firsts, pool, cost.prefill or cost, None, keep), keep_homes=True)
    prefilled = early.requests
    prefilled["status"] = np.maximum(prefilled["status"], requests["status"])
    before = run(early, progress and (lambda done: progress(done / 2)))

    onward = (prefilled["status"] == state.COMPLETED) & (prefilled["known"] < requests["length"])
    for name in CARRIED_OVER:
        requests[name] = prefilled[name]
    requests["status"] = np.where(onward, state.WAITING, prefilled["status"])
    requests["computed"] = requests["prompt"]
    token_ns = kv_bytes_per_token(deployment.model, 1) / deployment.kv_link_gb_s
    sending = np.rint(requests["prompt"] * token_ns) * onward
    if sending.sum() + requests["last_token"].max() > MAX_ARRIVAL_NS:
        raise InputError("The KV transfers would last for centuries. Check --kv-link-gb-s.")
    landed = _landings(requests["last_token"], sending.astype(np.int64), before.homes, onward)
    transfer = (landed - requests["last_token"]) * onward
    if deployment.timeout_s:
        deadlines = job.mishaps["time"][job.mishaps["request"] != state.NOBODY]
        requests["status"][onward & (deadlines <= landed)] = state.TIMED_OUT

    requests["arrival"] = np.where(requests["status"] == state.WAITING, landed, trace.arrival_ns[0])
    after = _run_in_order(job, progress and (lambda done: progress((1 + done) / 2)))
    requests["arrival"] = trace.arrival_ns
    requests["preemptions"] += prefilled["preemptions"]

    before.step_rows["replica"] += deployment.replicas
    merged = replace(after, step_rows=np.concatenate((after.step_rows, before.step_rows)))
    if keep.explain:
        parts = before.parts + after.parts
        parts[:, KV_TRANSFER] = transfer
        merged = replace(
            merged, admitted=before.admitted, parts=parts, first_parts=before.first_parts
        )
        landed = np.where(after.admitted < state.NEVER, after.admitted, landed)
    parked = _peak(requests["first_token"][onward], landed[onward], requests["prompt"][onward])
    return merged, PrefillPool(early.settings, before, int(sending.sum()), parked)


def _landings(ready: Array, sending: Array, links: Array, onward: Array) -> Array:
    """When each transfer ends. A link sends one request at a time, in the order they were ready."""
    landed = ready.copy()
    order = np.flatnonzero(onward)
    order = order[np.lexsort((ready[order], links[order]))]
    for queue in np.split(order, np.flatnonzero(np.diff(links[order])) + 1):
        sent = np.cumsum(sending[queue])
        landed[queue] = sent + np.maximum.accumulate(ready[queue] - (sent - sending[queue]))
    return landed


def _run_in_order(job: Job, progress: Callable[[float], None] | None) -> Measured:
    """The engine takes requests in order of arrival, which the links have changed."""
    order = np.argsort(job.requests["arrival"], kind="stable")
    place, requests, mishaps = np.argsort(order), job.requests[order], job.mishaps.copy()
    timeouts = mishaps["request"] != state.NOBODY
    mishaps["request"][timeouts] = place[mishaps["request"][timeouts]]
    measured = run(replace(job, requests=requests, mishaps=mishaps), progress)
    job.requests[:] = requests[place]
    measured.step_rows["request"] = order[measured.step_rows["request"]]
    return measured.of_requests(place)


def _peak(starts: Array, ends: Array, amounts: Array) -> int:
    order = np.argsort(np.concatenate((ends, starts)), kind="stable")
    return int(np.cumsum(np.concatenate((-amounts, amounts))[order], dtype=np.int64).max(initial=0))
