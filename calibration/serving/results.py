"""Reads the result files of `vllm bench serve`, GuideLLM and AIPerf as runs."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from calibration.serving.runs import BenchmarkRun, Load, runs_of_trace
from planner.errors import InputError
from planner.trace.source import MAX_DOCUMENT, check_size, opened
from planner.trace.trace import Trace

Result = dict[str, Any]

MARKS = (b'"total_input_tokens"', b'"benchmarks"', b'"guidellm_version"', b'"request_throughput"')
AT_THE_CAP, KEPT_UP = 0.8, 0.9  # of the concurrency allowed, and of the rate asked for
SUMMARY_ONLY = (
    "Where a result lists no timed requests, its load was rebuilt from the rate and the mean "
    "lengths, with no shared prefixes. TPOT compares well that way, and TTFT's tail does not."
)


@dataclass(frozen=True)
class ClientSummary:
    """A result without its requests. What the file does not say is None."""

    measured: dict[str, float | None]
    prompt_tokens: float | None
    output_tokens: float | None
    requests: float | None  # that finished
    seconds: float | None
    rate_rps: float | None  # asked for; infinite for as fast as it goes
    concurrency: float | None
    arrival: str | None  # as in `Load`; None for a pattern that cannot be rebuilt
    cut_off: bool = False  # whether it ended by the clock, rather than with its last request


def read_results(
    path: Path,
    flags: Mapping[str, Any],
    read: Callable[[bytes, str], Trace],
    only: int | None,
    parts: int,
) -> tuple[list[BenchmarkRun], list[str]] | None:
    """A run for each benchmark in the file, and warnings. None if it is another kind of file.

    `read` makes a trace of a benchmark that lists its requests. A lone one is cut into `parts`.
    """
    results = dict(enumerate(_results(path)))
    if not results:
        return None
    if only is not None and only not in results:
        raise InputError(f"{path} holds benchmark runs 0 to {len(results) - 1}. Check --run.")
    runs, notes = [], []
    for number, result in results.items() if only is None else [(only, results[only])]:
        name = path.name if len(results) == 1 else f"{path.name}, run {number}"
        listed = json.dumps({"benchmarks": [result]}).encode() if _lists_all(result) else None
        trace = read(listed, name) if listed else None
        try:
            if trace is not None:
                found = runs_of_trace(trace, flags, parts if len(results) == 1 else 1)
                runs += [replace(run, name=f"{name}, {run.name}") for run in found]
                notes += [*trace.warnings, *_lateness(result, name)]
            else:
                runs.append(_run(_summary(result), name, flags))
                notes.append(SUMMARY_ONLY)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
    return runs, notes


def _results(path: Path) -> list[Result]:
    try:
        with opened(path) as stream:
            if not any(mark in stream.head for mark in MARKS):
                return []
            text = "".join(stream.blocks(2**20, MAX_DOCUMENT)).strip()
            check_size(len(text), MAX_DOCUMENT, "A benchmark result")
        documents, at = [], 0
        while at < len(text):  # `vllm bench serve --append-result` writes one after another
            document, end = json.JSONDecoder().raw_decode(text, at)
            documents += document if isinstance(document, list) else [document]
            at = next((i for i in range(end, len(text)) if not text[i].isspace()), len(text))
    except (ValueError, RecursionError):
        return []  # the trace reader mends what it can, and explains the rest
    stages = [_at(document, "benchmarks") or [document] for document in documents]
    return [r for stage in stages if isinstance(stage, list) for r in stage if isinstance(r, dict)]


def _at(value: Any, path: str) -> Any:
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _number(value: Any, *paths: str) -> float | None:
    """The first positive number at one of these paths."""
    for path in paths:
        try:
            if (number := float(_at(value, path))) > 0:
                return number
        except (TypeError, ValueError, OverflowError):
            continue
    return None


def _lists_all(result: Result) -> bool:
    """GuideLLM may keep only a sample of its requests, which would replay as a lighter load."""
    listed = _at(result, "requests.successful")
    total = _number(result, "metrics.request_totals.successful") or 1
    return bool(result.get("start_times")) or (isinstance(listed, list) and len(listed) >= total)


def _lateness(result: Result, name: str) -> list[str]:
    """Both tools time a request from its sending, however long it had waited for that."""
    if not math.isfinite(_summary(result).rate_rps or math.inf):
        return []
    timings = [_at(row, "info.timings") for row in _at(result, "requests.successful") or ()]
    waits = result.get("queue_times") or [
        (_number(t, "request_start") or 0) - (_number(t, "targeted_start") or math.inf)
        for t in timings
    ]
    known = [wait for wait in waits if isinstance(wait, float) and wait >= 0]
    if not known or (late := float(np.percentile(known, 90))) < 0.1:
        return []
    return [
        f"In {name}, a tenth of the requests waited over {late:,.1f} s in the client. Both sides "
        "count from the sending, so users at the nominal rate would wait longer than shown."
    ]


def _summary(result: Result) -> ClientSummary:
    if "metrics" in result:
        return _guidellm(result)
    return _aiperf(result) if "input_config" in result else _vllm(result)


def _figures(
    result: Result, names: tuple[str, str, str], *patterns: str
) -> dict[str, float | None]:
    """`names` are the file's for TTFT, TPOT and end-to-end; `patterns` for mean, p50 and p99."""
    found = {
        f"{metric}_{statistic}_ms": _number(result, pattern.format(name))
        for metric, name in zip(("ttft", "tpot", "e2e"), names, strict=True)
        for statistic, pattern in zip(("mean", "p50", "p99"), patterns, strict=True)
    }
    return {k: v for k, v in found.items() if k not in ("tpot_p50_ms", "e2e_p50_ms", "e2e_p99_ms")}


def _vllm(result: Result) -> ClientSummary:
    count, burstiness = _number(result, "completed"), _number(result, "burstiness") or 1
    prompt, output = (_number(result, f"total_{side}_tokens") for side in ("input", "output"))
    steady = not result.get("ramp_up_strategy")
    return ClientSummary(
        _figures(result, ("ttft", "tpot", "e2el"), "mean_{}_ms", "median_{}_ms", "p99_{}_ms"),
        prompt / count if prompt and count else None,
        output / count if output and count else None,
        count,
        _number(result, "duration"),
        _number(result, "request_rate"),
        _number(result, "max_concurrency"),
        {1: "poisson", math.inf: "even"}.get(burstiness) if steady else None,
    )


def _guidellm(result: Result) -> ClientSummary:
    strategy = _at(result, "config.strategy") or _at(result, "args.strategy")
    kind, metrics = _at(strategy, "type_"), result["metrics"]
    # Its "time per output token" counts the first token in.
    names = ("time_to_first_token_ms", "inter_token_latency_ms", "request_latency")
    statistics = (f"{{}}.successful.{name}" for name in ("mean", "median", "percentiles.p99"))
    measured = _figures(metrics, names, *statistics)
    closed = kind in ("synchronous", "concurrent", "throughput")
    return ClientSummary(
        measured | {"e2e_mean_ms": 1e3 * (measured["e2e_mean_ms"] or 0)},
        _number(metrics, "prompt_token_count.successful.mean"),
        _number(metrics, "output_token_count.successful.mean"),
        _number(metrics, "request_totals.successful"),
        _number(result, "duration"),
        math.inf if closed else _number(strategy, "rate"),
        1 if kind == "synchronous" else _number(strategy, "streams", "max_concurrency"),
        "poisson" if kind == "poisson" else "even" if kind == "constant" else None,
        cut_off=bool(_number(metrics, "request_totals.incomplete")),
    )


def _aiperf(result: Result) -> ClientSummary:
    config = result["input_config"]
    listed = _at(config, "phases")
    phases = [
        phase
        for phase in (listed if isinstance(listed, list) else [_at(config, "loadgen")])
        if not (_at(phase, "exclude_from_results") or _at(phase, "name") == "warmup")
    ]
    phase = phases[0] if len(phases) == 1 else None
    kind = _at(phase, "type") or _at(phase, "request_rate_mode") or "poisson"
    rate, concurrency = _number(phase, "rate", "request_rate"), _number(phase, "concurrency")
    names = ("time_to_first_token", "inter_token_latency", "request_latency")
    return ClientSummary(
        _figures(result, names, "{}.avg", "{}.p50", "{}.p99"),
        _number(result, "input_sequence_length.avg"),
        _number(result, "output_sequence_length.avg"),
        _number(result, "request_count.avg"),
        _number(result, "benchmark_duration.avg"),
        rate or (math.inf if concurrency else None),
        concurrency,
        "poisson" if kind == "poisson" else "even" if kind == "constant" else None,
    )


def _run(summary: ClientSummary, name: str, flags: Mapping[str, Any]) -> BenchmarkRun:
    measured = {k: v for k, v in summary.measured.items() if v and math.isfinite(v)}
    facts = (summary.prompt_tokens, summary.output_tokens, summary.requests, summary.seconds)
    prompt, output, count, seconds = (fact if fact and fact < 1e15 else 0 for fact in facts)
    rate, cap = (
        summary.rate_rps,
        min(summary.concurrency or math.inf, math.inf if summary.cut_off else count),
    )
    decode_s = measured.get("tpot_mean_ms", 0) * (output - 1) / 1e3
    in_flight = count / (seconds or 1) * (measured.get("ttft_mean_ms", 0) / 1e3 + decode_s)
    closed = rate == math.inf or in_flight > AT_THE_CAP * cap
    if not (measured and prompt and output and count and seconds and rate) or (
        cap == math.inf if closed else not summary.arrival
    ):
        raise InputError(
            "it lists no timed requests, and its summary does not tell the load. Run it again with "
            "--save-detailed (vLLM) or without sampling the requests (GuideLLM), or give "
            "profile_export.jsonl (AIPerf)."
        )
    load = Load(
        "closed" if closed else str(summary.arrival),
        round(prompt),
        round(output),
        rate_rps=None if closed else rate,
        concurrency=round(cap) if closed else None,
        duration_s=seconds if summary.cut_off else None,
        requests=None if summary.cut_off else round(count),
    )
    return BenchmarkRun(
        name,
        flags,
        load,
        measured | {"throughput_rps": count / seconds},
        mix=f"{load.prompt_tokens}/{load.output_tokens}",
        saturated=not closed and count < KEPT_UP * rate * (seconds - decode_s),
    )
