"""The figures that every command reports of a replay."""

from collections.abc import Sequence
from typing import Any

from planner.metrics.cells import on_time
from planner.metrics.samples import Samples, samples
from planner.metrics.verdict import judge
from planner.metrics.warnings import uncovered_share, warnings
from planner.replay import Replay
from planner.slo import METRICS, Objective
from planner.trace.trace import NS

PERCENTILES = (50, 90, 99)


def summarize(replay: Replay, objectives: Sequence[Objective] = ()) -> dict[str, Any]:
    """The figures of `replay --json`."""
    requests, totals, done = replay.requests, replay.measured.totals, replay.completed
    span_ns = max(1, int(requests["last_token"][done].max(initial=0) - requests["arrival"][0]))
    seconds, replica_ns = span_ns / NS, float(span_ns) * replay.deployment.replicas
    good = done.copy()
    for objective in objectives:
        good &= on_time(replay, objective)
    checks, doubts = judge(replay, objectives)
    blocks = max(1, replay.settings.blocks)
    kv_use = {"mean": totals.block_time / replica_ns / blocks, "peak": totals.peak_blocks / blocks}
    return {
        "requests": {
            "offered": len(requests),
            "completed": int(done.sum()),
            "rejected": int((~done).sum()),
        },
        **{f"{metric}_ms": _statistics(samples(replay, metric).served()) for metric in METRICS},
        "duration_s": seconds,
        "requests_per_s": int(done.sum()) / seconds,
        "output_tokens_per_s": int(replay.generated[done].sum()) / seconds,
        "goodput_per_s": int(good.sum()) / seconds,
        "preemptions": int(requests["preemptions"].sum()),
        "kv_capacity_tokens": replay.capacity.tokens,
        "kv_use": None if replay.capacity.tokens is None else kv_use,
        "prefix_hit_rate": int(requests["cached"].sum()) / int(requests["prompt"].sum()),
        "mean_batch_size": totals.sequence_time / max(1.0, totals.busy_time),
        "slo": checks,
        "profile": provenance(replay),
        "warnings": warnings(replay) + doubts,
    }


def _statistics(pool: Samples) -> dict[str, float | None]:
    return {"mean": pool.statistic(None)} | {f"p{p}": pool.statistic(p) for p in PERCENTILES}


def provenance(replay: Replay) -> dict[str, Any]:
    profile = replay.cost.profile
    return {
        "source": profile.source,
        "name": profile.name,
        "engine": profile.engine,
        "band": replay.cost.band,
        "time_outside_range": uncovered_share(replay),
    }
