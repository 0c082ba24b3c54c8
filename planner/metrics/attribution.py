"""Why requests took as long as they did. Needs a replay with `explain=True`."""

import math
from collections.abc import Sequence

import numpy as np

from planner.cost.step import plain_work
from planner.deployment import flag
from planner.engines import engine_of
from planner.metrics.buckets import buckets_of
from planner.metrics.results import (
    BACKLOG,
    Attribution,
    Bottleneck,
    LabelledAttribution,
    LatencyBreakdown,
    SloRow,
    objective_of,
)
from planner.replay import Replay
from planner.replay.inputs import NS_PER_MS
from planner.simulator.jit import Array

# In the order of the simulator's ledger.
PARTS = {
    "sequence_limit": "waiting for a sequence slot",
    "token_budget": "waiting for token budget",
    "kv_cache": "waiting for KV cache",
    "batching": "waiting for a batch to start",
    "kv_load": "loading KV from host memory",
    "step_under_way": "waiting for steps under way",
    "prefill": "own prefill",
    "decode": "decoding alone",
    "batch_size": "slowdown from batch size",
    "other_prefills": "other requests' prefills",
    "other_ranks": "waiting for slower ranks",
    "preemption": "preemption and retry",
    "kv_transfer": "KV transfer",
    "overhead": "front-end overhead",
}
QUEUED = tuple(PARTS)[:5]
UNAVOIDABLE = ("prefill", "decode", "overhead")  # what an idle replica would take
LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "e2e": "end-to-end time"}
MEDIAN, SLOWEST = (0.45, 0.55), 0.01  # shares of the requests, fastest first
STALL = 1.5  # a gap of this many times the slowest requests' mean one is no plain decode step
NOTABLE = 0.1  # a limit binds if it causes this share of the slowest requests' latency
WORTHWHILE = 1.2  # times the prefill rate


def parts_ns(replay: Replay, metric: str) -> Array:
    """A row for each request, a column for each of `PARTS`. True of completed requests only."""
    if not replay.settings.explain:
        raise ValueError("Attribution needs replay(..., explain=True).")
    first, whole = replay.measured.first_parts, replay.measured.parts
    if metric != "tpot":
        return {"ttft": first, "e2e": whole}[metric]
    # A retry writes off a share of every part, so a difference can be negative.
    return (whole - first).clip(0) / np.maximum(replay.generated - 1, 1)[:, None]


def attribution(replay: Replay, verdicts: Sequence[SloRow] = ()) -> Attribution | None:
    """Where each latency went, and the limit that binds. None if nothing completed."""
    ttft, tpot, e2e = (_breakdown(replay, metric) for metric in ("ttft", "tpot", "e2e"))
    if not (ttft and e2e):
        return None
    worst: Bottleneck
    if missed := [row for row in verdicts if not row["met"] and row["slo"] != BACKLOG]:
        worst = _cause_of_miss(replay, max(missed, key=lambda row: row["use"] or math.inf))
    else:  # A queue shows in TTFT long before it shows end to end.
        worst = ttft if ttft["binding"] in QUEUED or not e2e["binding"] else e2e
    found = Attribution(ttft=ttft, e2e=e2e, binding=worst["binding"], sentence=worst["sentence"])
    if tpot:
        found["tpot"] = tpot
    return found


def labelled_attribution(
    replay: Replay, verdicts: Sequence[SloRow] = ()
) -> LabelledAttribution | None:
    found = attribution(replay, verdicts)
    return {**found, "labels": PARTS} if found else None


def _breakdown(replay: Replay, metric: str) -> LatencyBreakdown | None:
    parts, ranked = parts_ns(replay, metric), _ranked(replay, metric, replay.completed)
    if not len(ranked):
        return None
    slowest = _mean_ms(parts, ranked, 1 - SLOWEST, 1)
    cause = _cause(replay, slowest, f"of the slowest {SLOWEST:.0%}'s {LATENCIES[metric]}")
    return {"median": _mean_ms(parts, ranked, *MEDIAN), "slowest": slowest, **cause}


def _cause_of_miss(replay: Replay, row: SloRow) -> Bottleneck:
    """From the latency that was missed, in the requests that decide it."""
    if row["use"] is None:
        return {"binding": None, "sentence": f"Requests that were not served miss {row['slo']}."}
    objective = objective_of(row)
    buckets = buckets_of(replay, objective)
    worst = buckets.member == row.get("tenant", row.get("priority", ""))
    worst &= buckets.start_s == row.get("start_s", 0)
    judged = np.isin(buckets.of_request, np.flatnonzero(worst)) & replay.completed
    late = {
        metric: np.count_nonzero(replay.latency_ms(metric)[judged] > limit)
        for metric, limit in objective.limits_ms
        if metric != "itl"
    }
    metric = max(late, key=late.__getitem__, default="tpot")  # a mean of gaps stands for ITL
    share = max(SLOWEST, 1 - (objective.percentile or 50) / 100)
    parts = _mean_ms(parts_ns(replay, metric), _ranked(replay, metric, judged), 1 - share, 1)
    whose = f"of the slowest {share:.0%}'s {LATENCIES[metric]}"
    steady = (*UNAVOIDABLE, "batch_size", "other_ranks")
    stalls = {name: ms for name, ms in parts.items() if name not in steady}
    if not late and (row["value_ms"] or 0) > STALL * sum(parts.values()) and any(stalls.values()):
        return _cause(replay, stalls, "of the stalls between tokens")
    return _cause(replay, parts, whose)


def _ranked(replay: Replay, metric: str, chosen: Array) -> Array:
    """Those of the chosen requests that have this latency, fastest first."""
    latency = replay.latency_ms(metric)
    rows = np.flatnonzero(chosen & np.isfinite(latency))
    return rows[np.argsort(latency[rows], kind="stable")]


def _mean_ms(parts: Array, ranked: Array, low: float, high: float) -> dict[str, float]:
    rows = ranked[int(low * len(ranked)) : int(np.ceil(high * len(ranked)))]
    return dict(zip(PARTS, (parts[rows].mean(axis=0) / NS_PER_MS).tolist(), strict=True))


def _cause(replay: Replay, parts_ms: dict[str, float], whose: str) -> Bottleneck:
    total = sum(parts_ms.values()) or 1
    cause = max((name for name in parts_ms if name not in UNAVOIDABLE), key=parts_ms.__getitem__)
    if (share := parts_ms[cause] / total) >= NOTABLE:
        sentence = f"{_limit(replay, cause)}: {share:.0%} {whose} goes to {PARTS[cause]}."
        return {"binding": cause, "sentence": sentence}
    own = sum(parts_ms.get(name, 0) for name in UNAVOIDABLE) / total
    sentence = f"No limit binds: even an idle replica would take {own:.0%} {whose}."
    return {"binding": None, "sentence": sentence}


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
        "kv_load": f"The link from host memory binds ({stated('swap_gb_s')})",
        "step_under_way": "The length of a step binds",
        "batch_size": "Decode speed binds",
        "other_prefills": "Prefill compute binds",
        "other_ranks": "Uneven load among data-parallel ranks binds",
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
    ms = cost.step_ms(work, pool.settings.overlap) + cost.shared(budgets * pool.settings.ranks)
    now, then = chunks / np.maximum(ms, 1e-6)
    return float(then / now)
