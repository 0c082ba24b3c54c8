"""What a reader needs to check a plan: the traffic, and where it all came from."""

import hashlib
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import cast

import numpy as np

from planner.cost.profile import Cost
from planner.deployment import Deployment
from planner.deployment.slo import Objective
from planner.engines import engine_of
from planner.metrics.attribution import labelled_attribution
from planner.metrics.buckets import as_sent, buckets_of, figures
from planner.metrics.verdict import finite
from planner.replay import Replay
from planner.sizing.fleets import FleetDescriber
from planner.sizing.results.evidence import Evidence, ModelUsed, SloTimeline, TrafficSummary
from planner.sizing.trial import Trial
from planner.trace.active import ActiveSessions
from planner.trace.summary import rate_over_time, summarize
from planner.trace.trace import Trace

TIME_BINS = 60
REQUESTS_PER_BIN = 100
LENGTH_BINS = 24


def of_inputs(describer: FleetDescriber, recommended: Trial) -> Evidence:
    trace, cost, deployment = describer.trace, recommended.design.cost, recommended.deployment
    profile = cost.profile
    result = describer.replay(recommended, explain=True)
    named = [*describer.origin.files, *map(recommended.design.settings.get, ("model", "gpu"))]
    return {
        "traffic": traffic(as_sent(result)),
        "timeline": [timeline(result, objective) for objective in describer.question.objectives()],
        "attribution": labelled_attribution(result),
        "engine": engine_of(deployment).label,
        "model": _model(deployment),
        "profile": {
            **describer.describe(recommended, result)["predicted"]["profile"],
            "coverage": asdict(profile.coverage) if profile.coverage else None,
            "held_out_error": cost.held_out_error(),
            "provenance": list(profile.provenance),
        },
        "reproduce": {
            "command": describer.origin.command("plan", describer.question.words()),
            "files": {str(name): digest for name in named if name and (digest := _file(name))},
            "trace_sha256": _requests(trace),
            "step_cost_sha256": step_cost_digest(cost),
        },
    }


def step_cost_digest(cost: Cost) -> str:
    return hashlib.sha256(repr(cost.step).encode()).hexdigest()


def _model(deployment: Deployment) -> ModelUsed | None:
    if not (model := deployment.model):
        return None
    return {
        "name": model.name,
        "quantization": model.quantization,
        "kv_cache_dtype": model.kv_cache_dtype,
        "max_model_len": deployment.length_limit,
    }


def traffic(trace: Trace) -> TrafficSummary:
    """A trace's summary, with series of a size that does not grow with it."""
    rates = rate_over_time(trace, _bins(trace)).tolist() if trace.span_s else []
    longest = max(trace.prompt_tokens.max(), trace.output_tokens.max())
    edges = np.unique(np.geomspace(1, longest + 1, LENGTH_BINS + 1).round())
    series = {
        "active_sessions": trace.active if isinstance(trace, ActiveSessions) else None,
        "rate_series": rates,
        "length_edges": edges.tolist(),
        "prompt_counts": np.histogram(trace.prompt_tokens, edges)[0].tolist(),
        "output_counts": np.histogram(trace.output_tokens, edges)[0].tolist(),
    }
    return cast(TrafficSummary, {**summarize(trace), **series})


def timeline(result: Replay, objective: Objective) -> SloTimeline:
    """An objective's figure in each stretch of the trace, for its worst tenant or priority."""
    trace = as_sent(result)
    width: float = math.floor(trace.span_s / _bins(trace)) + 1
    if objective.window_s and trace.span_s / objective.window_s <= 4 * TIME_BINS:
        width = objective.window_s
    buckets = buckets_of(result, replace(objective, window_s=width))
    found = figures(result, buckets)
    worst = {
        buckets.start_s[bucket]: found.value[bucket]
        for bucket in np.argsort(found.use)
        if found.samples[bucket]
    }
    return {
        "slo": str(objective),
        "window_s": width,
        "start_s": [float(start) for start in sorted(worst)],
        "value": [finite(float(worst[start])) for start in sorted(worst)],
    }


def _bins(trace: Trace) -> int:
    return max(1, min(TIME_BINS, len(trace) // REQUESTS_PER_BIN))


def _file(name: str) -> str | None:
    path = Path(name, "config.json") if Path(name).is_dir() else Path(name)
    if not path.is_file():  # a pipe cannot be read twice
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _requests(trace: Trace) -> str:
    """Of the requests as they were replayed, whatever file or frame they came from."""
    digest, prefixes = hashlib.sha256(), trace.prefixes
    columns = [trace.arrival_ns, trace.prompt_tokens, trace.output_tokens, trace.priority]
    if sessions := trace.sessions:
        columns += [sessions.id, sessions.previous, sessions.think_ns]
    for column in columns + ([prefixes.offsets, prefixes.ids] if prefixes else []):
        if column is not None:
            digest.update(np.asarray(column, "<i8").tobytes())
    if trace.tenant is not None:
        digest.update("\0".join(map(str, trace.tenant)).encode(errors="replace"))
    return digest.hexdigest()
