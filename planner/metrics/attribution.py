"""Why requests took as long as they did. Needs a replay with `explain=True`."""

import numpy as np

from planner.cost.step import plain_work
from planner.deployment import flag
from planner.deployment.slo import Objective
from planner.engines import engine_of
from planner.metrics.results import Attribution, Bottleneck, LabelledAttribution, LatencyBreakdown
from planner.replay import Replay
from planner.replay.inputs import NS_PER_MS
from planner.simulator.jit import Array

# In the order of the simulator's ledger.
PARTS = {
    "sequence_limit": "waiting for a sequence slot",
    "token_budget": "waiting for token budget",
    "kv_cache": "waiting for KV cache",
    "batching": "waiting for a batch to start",
    "step_under_way": "waiting for steps under way",
    "prefill": "own prefill",
    "decode": "decoding alone",
    "batch_size": "slowdown from batch size",
    "other_prefills": "other requests' prefills",
    "preemption": "preemption and retry",
    "kv_transfer": "KV transfer",
    "overhead": "front-end overhead",
}
QUEUED = tuple(PARTS)[:4]
UNAVOIDABLE = ("prefill", "decode", "overhead")  # what an idle replica would take
MEDIAN, SLOWEST = (0.45, 0.55), (0.99, 1.0)  # shares of the requests, fastest first
NOTABLE = 0.1  # a limit binds if it causes this share of the slowest requests' latency
WORTHWHILE = 1.2  # times the prefill rate


def parts_ns(replay: Replay, metric: str) -> Array:
    """A row for each request, a column for each of `PARTS`. True of completed requests only."""
    if not replay.settings.explain:
        raise ValueError("Attribution needs replay(..., explain=True).")
    return {"ttft": replay.measured.first_parts, "e2e": replay.measured.parts}[metric]


def attribution(replay: Replay) -> Attribution | None:
    """Where TTFT and end-to-end time went, and the limit that binds. None if nothing completed."""
    if not replay.completed.any():
        return None
    ttft, e2e = _breakdown(replay, "ttft"), _breakdown(replay, "e2e")
    # A queue shows in TTFT long before it shows end to end.
    worst = ttft if ttft["binding"] in QUEUED or not e2e["binding"] else e2e
    return {"ttft": ttft, "e2e": e2e, "binding": worst["binding"], "sentence": worst["sentence"]}


def labelled_attribution(replay: Replay) -> LabelledAttribution | None:
    found = attribution(replay)
    return {**found, "labels": PARTS} if found else None


def bottleneck(found: Attribution, missed: Objective | None) -> Bottleneck:
    """What binds the latency that an objective limits. None stands for a growing backlog."""
    if missed and missed.attainment:
        return found
    return found["ttft"] if missed and missed.metric == "ttft" else found["e2e"]


def _breakdown(replay: Replay, metric: str) -> LatencyBreakdown:
    parts, served = parts_ns(replay, metric), np.flatnonzero(replay.completed)
    ranked = served[np.argsort(replay.latency_ms(metric)[served], kind="stable")]

    def mean(low: float, high: float) -> dict[str, float]:
        rows = ranked[int(low * len(ranked)) : int(np.ceil(high * len(ranked)))]
        return dict(zip(PARTS, (parts[rows].mean(axis=0) / NS_PER_MS).tolist(), strict=True))

    slowest = mean(*SLOWEST)
    shares = {name: ms / sum(slowest.values()) for name, ms in slowest.items()}
    cause = max((name for name in PARTS if name not in UNAVOIDABLE), key=shares.__getitem__)
    binding = cause if shares[cause] >= NOTABLE else None
    whose = f"of the slowest 1%'s {'TTFT' if metric == 'ttft' else 'end-to-end time'}"
    if binding:
        sentence = f"{_limit(replay, cause)}: {shares[cause]:.0%} {whose} goes to {PARTS[cause]}."
    else:
        own = sum(shares[name] for name in UNAVOIDABLE)
        sentence = f"No limit binds: even an idle replica would take {own:.0%} {whose}."
    return {"median": mean(*MEDIAN), "slowest": slowest, "binding": binding, "sentence": sentence}


def _limit(replay: Replay, part: str) -> str:
    deployment = replay.deployment

    def stated(name: str) -> str:
        return f"{flag(name)} {getattr(deployment, name):,.12g}"

    if part == "token_budget" and _budget_gain(replay) < WORTHWHILE:
        return "Prefill compute binds (steps are full, and a larger budget would gain little)"
    whole = engine_of(deployment).whole_batches
    retried = replay.measured.totals.retries > 0 and not replay.requests["preemptions"].any()
    parked = " (a prefill keeps its KV until the decode pool admits it)" if replay.prefill else ""
    return {
        "sequence_limit": f"The sequence limit binds ({stated('max_num_seqs')})",
        "token_budget": f"The token budget binds ({stated('max_num_batched_tokens')} a step)",
        "kv_cache": f"KV memory binds{parked}",
        "batching": "Batching by whole requests binds" if whole else "Deferred prefill binds",
        "step_under_way": "The length of a step binds",
        "batch_size": "Decode speed binds",
        "other_prefills": "Prefill compute binds",
        "preemption": "The lost replica binds" if retried else "KV memory binds",
        "kv_transfer": f"The KV link binds ({stated('kv_link_gb_s')})",
    }[part]


def _budget_gain(replay: Replay) -> float:
    """About how many times faster prompts would be computed with four times the token budget."""
    pool, cost = replay.prefill or replay, (replay.cost.prefill or replay.cost).step
    prompt, totals = replay.trace.prompt_tokens.astype(float), pool.measured.totals
    batch = max(1.0, totals.sequence_time / max(1.0, totals.busy_time))
    budgets = np.array([1, 4]) * float(pool.settings.max_num_batched_tokens)
    chunks, depth = np.maximum(1, budgets - batch + 1), np.average(prompt / 2, weights=prompt)
    work = plain_work(budgets, batch, batch * prompt.mean(), chunks * depth)
    now, then = chunks / np.maximum(cost.step_ms(work, pool.settings.overlap), 1e-6)
    return float(then / now)
