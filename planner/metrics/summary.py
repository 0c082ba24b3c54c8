"""The figures that every command reports of a replay."""

from collections.abc import Sequence
from dataclasses import replace

from planner.deployment import Deployment
from planner.deployment.slo import Objective
from planner.engines import launch_command
from planner.metrics.attribution import attribution
from planner.metrics.buckets import on_time
from planner.metrics.groups import by_group, counts, statistics, waits_ms
from planner.metrics.notices import Code, Notice, guesses, sentences
from planner.metrics.offload import offload_hit_rate
from planner.metrics.results import (
    GroupSummary,
    KvUse,
    PoolLayout,
    PrefillPoolUse,
    ProfileUsed,
    ReplaySummary,
)
from planner.metrics.routing import router_notices
from planner.metrics.samples import samples
from planner.metrics.scaling import autoscaler_use, mean_running, replica_count, scaling_notices
from planner.metrics.sessions import loop_notices, session_summary
from planner.metrics.verdict import judge
from planner.metrics.warnings import warnings
from planner.replay import Replay
from planner.simulator.jit import Array
from planner.trace.trace import NS


def summarize(replay: Replay, objectives: Sequence[Objective] = ()) -> ReplaySummary:
    """The figures of `replay --json`."""
    return summary_and_notices(replay, objectives)[0]


def summary_and_notices(
    replay: Replay, objectives: Sequence[Objective]
) -> tuple[ReplaySummary, list[Notice]]:
    requests, totals, done = replay.requests, replay.measured.totals, replay.completed
    span_ns = max(1, int(requests["last_token"][done].max(initial=0) - requests["arrival"].min()))
    settings = replay.settings
    seconds, rank_ns = span_ns / NS, float(span_ns) * mean_running(replay) * settings.ranks
    good = done.copy()
    for objective in objectives:
        good &= on_time(replay, objective)
    checks, doubts = judge(replay, objectives)
    tenants, tenant_notes = _groups(replay, replay.trace.tenant, "tenants")
    priorities, priority_notes = _groups(replay, replay.trace.priority, "priorities")
    notices = warnings(replay) + tenant_notes + priority_notes + doubts
    sessions = session_summary(replay)
    notices += [*loop_notices(replay, sessions, objectives), *router_notices(replay)]
    count, autoscaler = replica_count(replay), autoscaler_use(replay)
    notices += scaling_notices(replay, autoscaler, count["peak"])
    # Latency is attributed by request.
    of_sessions = {str(objective) for objective in objectives if objective.of_sessions}
    of_requests = [check for check in checks if check["slo"] not in of_sessions]
    itl = samples(replay, "itl").served()
    blocks, slots = max(1, replay.kv.blocks), max(1, int(totals.steps)) * settings.max_num_seqs
    kv_use = KvUse(mean=totals.block_time / rank_ns / blocks, peak=totals.peak_blocks / blocks)
    deployment = replace(replay.deployment, replicas=count["peak"])
    prefill, unused = deployment.prefill_pool, count["peak"] - count["mean"]
    summary: ReplaySummary = {
        "requests": counts(done),
        "ttft_ms": statistics(samples(replay, "ttft").served()),
        "tpot_ms": statistics(samples(replay, "tpot").served()),
        "itl_ms": statistics(itl),
        "e2e_ms": statistics(samples(replay, "e2e").served()),
        "longest_stall_ms": itl.statistic(100),
        "longest_wait_ms": float(waits_ms(replay).max()) if settings.explain else None,
        "duration_s": seconds,
        "requests_per_s": int(done.sum()) / seconds,
        "output_tokens_per_s": int(replay.generated[done].sum())
        * deployment.parallel_samples
        / seconds,
        "goodput_per_s": int(good.sum()) / seconds,
        "preemptions": int(requests["preemptions"].sum()),
        "retries": int(totals.retries),
        "gpus": deployment.gpus,
        "gpu_hours": (deployment.gpus - unused * deployment.gpus_per_replica) * seconds / 3600,
        "replica_count": count,
        "autoscaler": autoscaler,
        "nodes": deployment.nodes,
        "layout": _layout(replace(deployment, prefill_replicas=0) if prefill else deployment),
        "prefill_layout": _layout(prefill) if prefill else None,
        "weights_gib": replay.capacity.weights_gib,
        "kv_capacity_tokens": replay.capacity.tokens,
        "kv_use": None if replay.capacity.tokens is None else kv_use,
        "kv_wasted_share": totals.empty_time / max(1.0, totals.block_time * replay.kv.block_size),
        "prefix_hit_rate": int(requests["cached"].sum()) / int(requests["prompt"].sum()),
        "offload_hit_rate": offload_hit_rate(replay),
        "mean_batch_size": totals.sequence_time / max(1.0, totals.busy_time),
        "slot_use": int(totals.request_steps) / slots,
        "padding_share": totals.padding_tokens / max(1, totals.tokens + totals.padding_tokens),
        "prefill_pool": _prefill_pool(replay, span_ns),
        "sessions": sessions,
        "tenants": tenants,
        "priorities": priorities,
        "attribution": attribution(replay, of_requests) if settings.explain else None,
        "slo": checks,
        "launch_command": launch_command(deployment),
        "profile": _profile(replay),
        "guesses": guesses(notices),
        "warnings": sentences(notices),
    }
    return summary, notices


def _layout(pool: Deployment) -> PoolLayout:
    split = pool.split
    return PoolLayout(
        replicas=pool.replicas,
        tp=split.tp,
        dp=split.dp,
        ep=split.ep,
        pp=split.pp,
        gpus=pool.gpus,
        nodes=pool.nodes,
    )


def _prefill_pool(replay: Replay, span_ns: int) -> PrefillPoolUse | None:
    if not (pool := replay.prefill):
        return None
    time = float(span_ns) * pool.settings.replicas * pool.settings.ranks
    return {"busy_share": pool.measured.totals.busy_time / time, "link_use": pool.link_time / time}


def _groups(
    replay: Replay, column: Array | None, plural: str
) -> tuple[dict[str, GroupSummary], list[Notice]]:
    if column is None:
        return {}, []
    found, left_out = by_group(replay, column)
    if not left_out:
        return found, []
    text = f"The {left_out:,} smallest {plural} have no figures of their own."
    return found, [Notice(Code.GROUPS_LEFT_OUT, text, "--requests-out has every request.", plural)]


def _profile(replay: Replay) -> ProfileUsed:
    profile = replay.cost.profile
    return {
        "source": profile.source,
        "name": profile.name,
        "engine": profile.engine,
        "band": replay.band,
        "time_outside_range": replay.uncovered_share,
    }
