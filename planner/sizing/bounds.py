"""What can be proved of a fleet without replaying it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planner.cost.step import StepCost
from planner.deployment import MAX_REPLICAS, NO_BUDGET, Deployment
from planner.deployment.slo import Objective
from planner.engines import engine_of
from planner.metrics.backlog import isolated_ms
from planner.metrics.buckets import rank
from planner.replay.clients import follows_sessions
from planner.replay.inputs import NS_PER_MS
from planner.simulator.jit import Array
from planner.sizing.design import Design
from planner.trace.shape import fullest
from planner.trace.trace import NS, Trace
from planner.trace.turns import added_up

# These routers collide until most replicas are idle.
ROUTER_SLACK = {"random": 64, "power-of-two": 8, "session-affinity": 8}
LINES = 32
ROUNDING = 1 + 1e-9


class Demand(NamedTuple):
    """A pace of work that a fleet must keep up, in tokens a millisecond."""

    tokens: float
    decoded: float = 0.0  # those of them that a request gets one step at a time


def clients_wait(trace: Trace, deployment: Deployment) -> bool:
    """Whether a replay decides when requests are sent, so that the trace's times prove nothing."""
    return bool(deployment.concurrency) or follows_sessions(trace, deployment)


def starts_easier_empty(trace: Trace, deployment: Deployment) -> bool:
    """Whether a stretch of the trace is no harder alone than after what came before it."""
    return (
        deployment.router in ("round-robin", "least-loaded")
        and not (trace.prefixes or clients_wait(trace, deployment) or deployment.autoscale)
        and not engine_of(deployment).whole_batches
    )


def heaviest_rows(trace: Trace, count: int) -> slice:
    """So many consecutive requests that bring most tokens a second."""
    tokens = np.cumsum(trace.prompt_tokens + trace.output_tokens.astype(float))
    spans = trace.arrival_ns[count:] - trace.arrival_ns[:-count]
    first = int(((tokens[count:] - tokens[:-count]) / (spans + 1)).argmax())
    return slice(first, first + count)


def demands(trace: Trace, objectives: Sequence[Objective], length_limit: int) -> list[Demand]:
    """The least paces that could meet the objectives.

    The requests that must be on time, at best the shortest, have to be served between the first
    arrival and their deadlines. Any token with a prefix hash may be a cache hit.
    """
    prompts = trace.prompt_tokens.astype(np.int64)
    decodes = np.maximum(np.minimum(trace.output_tokens, length_limit - prompts) - 1, 0)
    if trace.prefixes:
        prompts = np.maximum(prompts - trace.prefixes.counts * trace.prefixes.tokens_per_hash, 0)
    ttft, tpot, e2e = (
        _limits(objectives, metric, len(trace)) for metric in ("ttft", "tpot", "e2e")
    )
    span_ms, arrival_ms = trace.span_s * 1000, (trace.arrival_ns - trace.arrival_ns[0]) / NS_PER_MS
    found = [Demand(_least(prompts, late) / (span_ms + ms)) for ms, late in ttft + e2e]
    ends = [(ms, 0.0, late) for ms, late in e2e]
    ends += [(first, each, late + slow) for first, late in ttft for each, slow in tpot]
    for ms, each_ms, late in ends:
        due = arrival_ms + each_ms * decodes <= span_ms
        tokens, decoded = (_least(work[due], late) for work in (prompts + decodes, decodes))
        found.append(Demand(tokens / (span_ms + ms), decoded / (span_ms + ms)))
    return found


def _limits(objectives: Sequence[Objective], metric: str, requests: int) -> list[tuple[float, int]]:
    """Each limit on a latency, and how many requests may miss it.

    Every bucket may round its own rank down, so a divided objective proves nothing.
    """
    return [
        (ms, requests - 1 - int(rank(objective, np.array(requests))))
        for objective in objectives
        if objective.percentile is not None and not (objective.scope or objective.window_s)
        for name, ms in objective.limits_ms
        if name == metric
    ]


def _least(work: Array, late: int) -> float:
    return float(np.sort(work)[: max(0, len(work) - late)].sum())


def fewest_replicas(design: Design, paces: Sequence[Demand], slowdown: float) -> int:
    """No fewer could keep those paces, even with every step at its most efficient size.

    A step takes at least `a + b × tokens` for any line under its cost. The sequence limit sets the
    fewest steps in which the decodes can be done, and each of those pays `a`.
    """
    step, deployment = design.cost.step, design.deployment
    if deployment.prefill_replicas:  # the prompts are another pool's work
        paces = [Demand(pace.decoded, pace.decoded) for pace in paces]
    capped = engine_of(deployment).keeps_to_budget
    budget = deployment.max_num_batched_tokens if capped else NO_BUDGET
    # Ranks that step together are quickest with equal shares, since the step waits for the fullest.
    ranks, knots = deployment.split.dp, np.array((1, *step.curve_tokens, budget))
    tokens = np.clip(np.concatenate((knots, knots * ranks)), 1, budget * ranks)
    step_ms = step.curve(tokens / ranks) + step.shared(tokens)
    # A pipeline runs a step on each of its stages at once, each rounded to whole nanoseconds.
    stage_ms = step_ms * slowdown / deployment.pipeline_parallel_size - 1 / NS_PER_MS
    b = np.linspace(0, max(0, (stage_ms / tokens).min()), LINES)
    a = (stage_ms - np.outer(b, tokens)).min(axis=1)
    each = deployment.max_num_seqs * ranks * math.ceil(deployment.acceptance_length or 1)
    busy = max(((a * pace.decoded / each + b * pace.tokens).max() for pace in paces), default=0)
    return max(1, math.ceil(busy / ROUNDING))


def max_useful_replicas(trace: Trace, deployment: Deployment, cost: StepCost) -> int:
    """Enough for each request to have a replica to itself, so that more cannot help."""
    alone_ns, sent = isolated_ms(trace, deployment, cost) * NS_PER_MS, trace.arrival_ns
    if trace.sessions and follows_sessions(trace, deployment):  # as an idle fleet is sent them
        previous = trace.sessions.previous
        waits = np.where(previous >= 0, trace.sessions.think_ns + alone_ns[previous], sent)
        sent = np.sort(added_up(previous, waits)).astype(np.int64)
    longest_ns = min(3 * alone_ns.max(), int(sent[-1] - sent[0]) + NS)
    concurrency = deployment.concurrency or fullest(sent, math.ceil(longest_ns))[1]
    lost = 0 if deployment.fail_replica_at_s is None else 1
    most = MAX_REPLICAS // deployment.split.dp
    return min(concurrency * ROUTER_SLACK.get(deployment.router, 1) + lost, most)
