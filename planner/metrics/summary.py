"""The figures that every command reports of a replay."""

from collections.abc import Sequence
from typing import Any

from planner.deployment.slo import METRICS, Objective
from planner.engines import launch_command
from planner.metrics.attribution import attribution
from planner.metrics.buckets import on_time
from planner.metrics.groups import by_group, counts, statistics, waits_ms
from planner.metrics.samples import samples
from planner.metrics.verdict import judge
from planner.metrics.warnings import warnings
from planner.replay import Replay
from planner.trace.trace import NS


def summarize(replay: Replay, objectives: Sequence[Objective] = ()) -> dict[str, Any]:
    """The figures of `replay --json`."""
    requests, totals, done = replay.requests, replay.measured.totals, replay.completed
    span_ns = max(1, int(requests["last_token"][done].max(initial=0) - requests["arrival"][0]))
    seconds, replica_ns = span_ns / NS, float(span_ns) * replay.deployment.replicas
    good = done.copy()
    for objective in objectives:
        good &= on_time(replay, objective)
    checks, doubts = judge(replay, objectives)
    groups, notes = _groups(replay)
    settings = replay.settings
    blocks, slots = max(1, settings.blocks), max(1, int(totals.steps)) * settings.max_num_seqs
    kv_use = {"mean": totals.block_time / replica_ns / blocks, "peak": totals.peak_blocks / blocks}
    return {
        "requests": counts(done),
        **{f"{metric}_ms": statistics(samples(replay, metric).served()) for metric in METRICS},
        "longest_stall_ms": samples(replay, "itl").served().statistic(100),
        "longest_wait_ms": float(waits_ms(replay).max()) if settings.explain else None,
        "duration_s": seconds,
        "requests_per_s": int(done.sum()) / seconds,
        "output_tokens_per_s": int(replay.generated[done].sum()) * settings.samples / seconds,
        "goodput_per_s": int(good.sum()) / seconds,
        "preemptions": int(requests["preemptions"].sum()),
        "retries": int(totals.retries),
        "gpus": replay.deployment.gpus,
        "kv_capacity_tokens": replay.capacity.tokens,
        "kv_use": None if replay.capacity.tokens is None else kv_use,
        "kv_wasted_share": totals.empty_time / max(1.0, totals.block_time * settings.block_size),
        "prefix_hit_rate": int(requests["cached"].sum()) / int(requests["prompt"].sum()),
        "mean_batch_size": totals.sequence_time / max(1.0, totals.busy_time),
        "slot_use": int(totals.request_steps) / slots,
        "padding_share": totals.padding_tokens / max(1, totals.tokens + totals.padding_tokens),
        "prefill_pool": _prefill_pool(replay, span_ns),
        **groups,
        "attribution": attribution(replay) if settings.explain else None,
        "slo": checks,
        "launch_command": launch_command(replay.deployment),
        "profile": provenance(replay),
        "warnings": warnings(replay) + notes + doubts,
    }


def _prefill_pool(replay: Replay, span_ns: int) -> dict[str, Any] | None:
    if not (pool := replay.prefill):
        return None
    time = float(span_ns) * pool.settings.replicas
    return {"busy_share": pool.measured.totals.busy_time / time, "link_use": pool.link_time / time}


def _groups(replay: Replay) -> tuple[dict[str, Any], list[str]]:
    found: dict[str, Any] = {}
    notes = []
    for key, column in (("tenants", replay.trace.tenant), ("priorities", replay.trace.priority)):
        found[key], left_out = ({}, 0) if column is None else by_group(replay, column)
        if left_out:
            notes.append(f"The {left_out:,} smallest {key} have no figures of their own.")
    return found, notes


def provenance(replay: Replay) -> dict[str, Any]:
    profile = replay.cost.profile
    return {
        "source": profile.source,
        "name": profile.name,
        "engine": profile.engine,
        "band": replay.band,
        "time_outside_range": replay.uncovered_share,
    }
