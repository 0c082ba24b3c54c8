"""Whether a fleet keeps up, or only survives because the trace ends.

A backlog that is larger late in a trace may be overload, or just busier traffic. To tell them
apart, the second half of the trace is played again and again. The same requests at the same pace
meet the same backlog on each lap, unless the fleet is falling behind.
"""

import math
from dataclasses import replace

import numpy as np

from planner.cost.step import StepCost, plain_work
from planner.deployment import Deployment
from planner.metrics.buckets import as_sent
from planner.replay import Replay, replay
from planner.replay.requests import slices
from planner.simulator.jit import Array
from planner.simulator.request import COMPLETED, NEVER
from planner.simulator.run import SoFar
from planner.trace.trace import NS, Trace

FEWEST_REQUESTS = 50
SUSPECT_RISE = 1.05  # a smaller rise in the backlog is noise
SHORTFALL = 0.01  # of the arriving requests
FEWEST_LAPS, MOST_LAPS = 2, 8  # near saturation a backlog takes many laps to level off
MANY_HASHES = 1_000_000  # whose laps are worth copying only once the fewest have not settled it
CLEAR = 0.25  # a lap cannot add more than it leaves unfinished, so this share of that is safe
EASE = 3  # times better than a fleet that just falls behind
SETTLED = 100  # a lap as long as this many requests end to end leaves no such doubt


class _LevelledOff(Exception):
    pass


def growth_per_s(result: Replay) -> float:
    """How many requests a second the fleet falls behind by. Zero if it keeps up."""
    trace, deployment, cost = as_sent(result), result.deployment.in_open_loop(), result.cost
    start, span = int(trace.arrival_ns[0]), int(trace.arrival_ns[-1] - trace.arrival_ns[0])
    if not span:
        return 0.0
    rows, sent = result.requests, result.requests["arrival"]
    early, late = (_backlog(rows, sent, start + span // 4 * k, span / 4) for k in (1, 3))
    if late <= SUSPECT_RISE * early or _at_ease(result, start + span // 4 * 3, span / 2):
        return 0.0
    if too_short(trace, deployment, cost.step):
        return 0.0
    first = int(np.searchsorted(trace.arrival_ns, start + span // 2))
    period = span - span // 2 + span // len(trace)
    long_lap = period / NS > SETTLED * longest_s(trace, deployment, cost.step)
    unfinished = int((result.requests["last_token"] > start + span).sum())
    if long_lap and unfinished < CLEAR * SHORTFALL * (len(trace) - first):
        return 0.0
    each, looked = len(trace) - first, 1

    def rise(requests: Array, sent: Array, lap: int) -> float:
        begins = (start + span + period * (lap - k) for k in (2, 1))
        early, late = (_backlog(requests, sent, at, period) for at in begins)
        if late - early <= 1 + SHORTFALL * each:
            raise _LevelledOff
        return (late - early) / period * NS

    def watch(so_far: SoFar) -> None:
        nonlocal looked
        if (lap := (len(so_far.sent) - len(trace)) // each) > looked:
            rise(so_far.requests, so_far.sent, looked := lap)

    large = trace.prefixes and len(trace.prefixes.ids) > MANY_HASHES
    tries = [FEWEST_LAPS] if long_lap else [FEWEST_LAPS, MOST_LAPS] if large else [MOST_LAPS]
    try:
        for laps in tries:
            longer = replay(_continued(trace, first, period, laps), deployment, cost, watch=watch)
            growth = rise(longer.requests, longer.requests["arrival"], laps)
    except _LevelledOff:
        return 0.0
    return growth


def _at_ease(result: Replay, since: int, lap_ns: float) -> bool:
    """Whether the last requests were served too well for a fleet that falls behind.

    Over a lap, its queue would come to hold them for `SHORTFALL` of that lap. Or else its batch
    would swell, until decoding took the geometric mean of twice the lap and its time alone.
    """
    requests = result.requests
    if result.prefill or requests["preemptions"].any() or not result.completed.all():
        return False  # these wait after their first token, or leave
    late = requests["arrival"] >= since
    sent, first, last = (requests[name][late] for name in ("arrival", "first_token", "last_token"))
    alone_ns = _decode_ms(result.trace, result.deployment, result.cost.step)[late].mean() * 1e6
    return bool(
        (first - sent).mean() < SHORTFALL * lap_ns / EASE
        and (last - first).mean() < math.sqrt(2 * lap_ns * alone_ns) / EASE
    )


def too_short(trace: Trace, deployment: Deployment, cost: StepCost) -> bool:
    """Whether the trace is a burst: over before even an idle fleet would have filled up."""
    return len(trace) < FEWEST_REQUESTS or trace.span_s < longest_s(trace, deployment, cost)


def longest_s(trace: Trace, deployment: Deployment, cost: StepCost) -> float:
    alone_ms = isolated_ms(trace, deployment, cost)
    return float(np.percentile(alone_ms, 99, overwrite_input=True)) / 1000


def isolated_ms(trace: Trace, deployment: Deployment, cost: StepCost) -> Array:
    """About how long each request takes on a replica of its own."""
    times = _decode_ms(trace, deployment, cost)
    for rows in slices(len(trace)):
        prompt = trace.prompt_tokens[rows].astype(float)
        times[rows] += cost.gpu_ms(plain_work(prompt, 1, 0, prompt**2 / 2))
    return times


def _decode_ms(trace: Trace, deployment: Deployment, cost: StepCost) -> Array:
    # A pipeline's stages run one after another for a lone request, so they save it nothing.
    drafts, times = deployment.num_speculative_tokens, np.empty(len(trace))
    for rows in slices(len(trace)):
        output = trace.output_tokens[rows]
        context = trace.prompt_tokens[rows] + output / 2
        pairs = (1 + drafts) * context if drafts else 0.0
        steps = np.ceil(output / (deployment.acceptance_length or 1)) if drafts else output
        work = plain_work(1 + drafts, 1, context, pairs)._replace(prefills=0, sampled=1 + drafts)
        times[rows] = steps * cost.step_ms(work, overlap=False)
    return times


def _backlog(requests: Array, sent: Array, start: int, length: float) -> float:
    """The mean number of unfinished requests over a stretch of time."""
    total = 0.0
    for rows in slices(len(requests)):
        status = requests["status"][rows]
        ends = np.where(status == COMPLETED, requests["last_token"][rows], NEVER)
        arrival, finish = ((each - start).clip(0, length) for each in (sent[rows], ends))
        total += float((finish - arrival).sum(where=status <= COMPLETED))
    return total / length


def _continued(trace: Trace, first: int, period: int, laps: int) -> Trace:
    """The trace, then laps of its requests from `first` on, as new sessions with new text."""
    rows = [np.arange(len(trace)), *[np.arange(first, len(trace))] * laps]
    lap = np.repeat(np.arange(laps + 1), list(map(len, rows)))
    longer = trace.take(np.concatenate(rows))
    if prefixes := longer.prefixes:
        ids = prefixes.ids + np.repeat(lap, prefixes.counts) * (prefixes.ids.max(initial=0) + 1)
        longer = replace(longer, prefixes=replace(prefixes, ids=ids))
    if sessions := longer.sessions:
        renamed = np.where(sessions.id < 0, -1, sessions.id + lap * (sessions.id.max() + 1))
        longer = replace(longer, sessions=replace(sessions, id=renamed.astype(np.int32)))
    return replace(longer, arrival_ns=longer.arrival_ns + lap * period)
