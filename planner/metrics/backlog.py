"""Whether a fleet keeps up, or only survives because the trace ends.

A backlog that is larger late in a trace may be overload, or just busier traffic. To tell them
apart, the second half of the trace is played twice more. The same requests at the same pace meet
the same backlog each time, unless the fleet is falling behind.
"""

from dataclasses import replace

import numpy as np

from planner.cost.step import StepCost, Work
from planner.engine.jit import Array
from planner.replay import Replay, replay
from planner.trace.trace import NS, Trace

FEWEST_REQUESTS = 50
SUSPECT_RISE = 1.05  # a smaller rise in the backlog is noise
SHORTFALL = 0.01  # of the arriving requests


def growth_per_s(result: Replay) -> float:
    """How many requests a second the fleet falls behind by. Zero if it keeps up."""
    trace = result.trace
    start, span = int(trace.arrival_ns[0]), int(trace.arrival_ns[-1] - trace.arrival_ns[0])
    if not span:
        return 0.0
    early, late = (_backlog(result, start + span // 4 * k, span / 4) for k in (1, 3))
    if late <= SUSPECT_RISE * early or too_short(trace, result.cost.step):
        return 0.0
    first = int(np.searchsorted(trace.arrival_ns, start + span // 2))
    period = span - span // 2 + span // len(trace)
    longer = replay(_continued(trace, first, period), result.deployment, result.cost)
    early, late = (_backlog(longer, start + span + period * k, period) for k in (0, 1))
    growing = late > SUSPECT_RISE * early and late - early > 1 + SHORTFALL * (len(trace) - first)
    return (late - early) / period * NS if growing else 0.0


def too_short(trace: Trace, cost: StepCost) -> bool:
    """Whether the trace is a burst: over before even an idle fleet would have filled up."""
    longest_s = np.percentile(alone_ms(trace, cost), 99) / 1000
    return len(trace) < FEWEST_REQUESTS or bool(trace.span_s < longest_s)


def alone_ms(trace: Trace, cost: StepCost) -> Array:
    """About how long each request takes on a replica of its own."""
    prompt, output = trace.prompt_tokens.astype(float), trace.output_tokens
    prefill = cost.gpu_ms(Work(prompt, 1, 0, prompt**2 / 2))
    return prefill + output * (cost.gpu_ms(Work(1, 1, prompt + output / 2, 0)) + cost.host_ms)


def _backlog(result: Replay, start: int, length: float) -> float:
    """The mean number of unfinished requests over a stretch of time."""
    arrival, finish = (
        (result.requests[name][result.completed] - start).clip(0, length)
        for name in ("arrival", "last_token")
    )
    return float((finish - arrival).sum() / length)


def _continued(trace: Trace, first: int, period: int) -> Trace:
    """The trace, then twice its requests from `first` on, as new text that no cache holds."""
    repeated = np.arange(first, len(trace))
    lap = np.repeat((0, 1, 2), (len(trace), len(repeated), len(repeated)))
    longer = trace.take(np.concatenate((np.arange(len(trace)), repeated, repeated)))
    if prefixes := longer.prefixes:
        ids = prefixes.ids + np.repeat(lap, prefixes.counts) * (prefixes.ids.max(initial=0) + 1)
        longer = replace(longer, prefixes=replace(prefixes, ids=ids))
    return replace(longer, arrival_ns=longer.arrival_ns + lap * period)
