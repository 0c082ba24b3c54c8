"""A replay's figures, defined as in `vllm bench serve` and timed from arrival.

Reported latencies describe the requests that completed. An SLO is judged on all of them: one that
was not served counts as infinitely slow.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from planner.engine import request as state
from planner.engine.jit import Array
from planner.replay import Replay
from planner.slo import METRICS, Objective
from planner.trace.trace import NS

PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Samples:
    """Latencies in milliseconds, shortest first, each seen `counts` times."""

    values: Array
    counts: Array

    def statistic(self, percentile: float | None) -> float | None:
        """The mean, or a linearly interpolated percentile. None without samples."""
        if not len(self.values):
            return None
        if percentile is None:
            return float(np.average(self.values, weights=self.counts))
        ends = np.cumsum(self.counts)
        place = round(percentile / 100 * int(ends[-1] - 1), 6)
        around = np.searchsorted(ends, (math.floor(place), math.ceil(place)), side="right")
        low, high = map(float, self.values[around])
        return high if high in (low, math.inf) else low + (high - low) * (place % 1)

    def served(self) -> "Samples":
        finite = np.searchsorted(self.values, np.inf)
        return Samples(self.values[:finite], self.counts[:finite])


def samples(replay: Replay, metric: str) -> Samples:
    if metric != "itl":
        values = replay.latency_ms(metric)
        values = np.sort(values[~np.isnan(values)])
        return Samples(values, np.ones(len(values), np.int8))
    gaps = replay.measured.gaps
    values, counts = gaps["total"] / gaps["tokens"] / 1e6, gaps["tokens"]
    if not replay.completed.all():
        owed = np.maximum(replay.trace.output_tokens - 1 - replay.generated, 1)
        values, counts = np.append(values, np.inf), np.append(counts, owed[~replay.completed].sum())
    return Samples(values, counts)


@dataclass(frozen=True)
class Check:
    objective: Objective
    value_ms: float  # infinite where unserved requests decide it

    @property
    def met(self) -> bool:
        return self.value_ms <= self.objective.limit_ms

    @property
    def use(self) -> float:
        """The share of the limit that is used up."""
        return self.value_ms / self.objective.limit_ms

    def to_json(self) -> dict[str, Any]:
        return {
            "slo": str(self.objective),
            "limit_ms": self.objective.limit_ms,
            "value_ms": self.value_ms if math.isfinite(self.value_ms) else None,
            "met": self.met,
        }


def check(replay: Replay, objectives: Sequence[Objective]) -> list[Check]:
    pools = {metric: samples(replay, metric) for metric in {o.metric for o in objectives}}
    return [Check(o, pools[o.metric].statistic(o.percentile) or 0.0) for o in objectives]


def summarize(replay: Replay, objectives: Sequence[Objective] = ()) -> dict[str, Any]:
    """The figures of `replay --json`."""
    requests, totals, done = replay.requests, replay.measured.totals, replay.completed
    span_ns = max(1, int(requests["last_token"][done].max(initial=0) - requests["arrival"][0]))
    seconds, replica_ns = span_ns / NS, float(span_ns) * replay.deployment.replicas
    good = done.copy()
    for objective in objectives:
        if objective.metric != "itl":
            good &= ~(replay.latency_ms(objective.metric) > objective.limit_ms)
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
        "slo": [result.to_json() for result in check(replay, objectives)],
        "profile": provenance(replay),
        "warnings": warnings(replay),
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
        "time_outside_range": _uncovered_share(replay),
    }


def _uncovered_share(replay: Replay) -> float:
    totals = replay.measured.totals
    return float(totals.uncovered_time / max(1.0, totals.busy_time))


def warnings(replay: Replay) -> list[str]:
    """Everything that the figures rest on, or leave out, and that the user did not ask for."""
    model = replay.deployment.model
    found = [*replay.trace.warnings, *_unserved(replay)]
    found += [f"vLLM would refuse to start: {why}." for why in replay.capacity.refusals]
    if (share := _uncovered_share(replay)) > 0.01:
        found.append(
            f"{share:.0%} of simulated time was in steps larger than any that the profile "
            "measured; their cost is extrapolated."
        )
    return [*found, *(model.approximations if model else ()), *replay.cost.caveats]


def _unserved(replay: Replay) -> list[str]:
    deployment, status = replay.deployment, replay.requests["status"]
    too_long = f"--max-model-len {deployment.length_limit or 0:,}"
    causes = {
        state.OVER_MODEL_LEN: f"the prompt leaves no room for output under {too_long}",
        state.OVER_KV_CACHE: f"too long for a KV cache of {replay.capacity.tokens or 0:,} tokens",
        state.OVER_TOKEN_BUDGET: "too long for one step, with chunked prefill off",
        state.LIVELOCKED: "preempted without end by a request of the same priority and arrival",
    }
    found = [
        f"{_named(replay, status == code)} rejected, and counted as missing the SLO: {cause}."
        for code, cause in causes.items()
        if (status == code).any()
    ]
    cut = replay.completed & (replay.generated < replay.trace.output_tokens)
    if cut.any():
        found.append(f"{_named(replay, cut)} stopped early at {too_long}, as vLLM would stop them.")
    return found


def _named(replay: Replay, chosen: Array) -> str:
    names = replay.trace.ids()[chosen]
    shown = ", ".join(map(str, names[:3])) + (", …" if len(names) > 3 else "")
    return (
        f"1 request (id {shown})" if len(names) == 1 else f"{len(names):,} requests (ids {shown})"
    )
