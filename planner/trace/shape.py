"""Cutting, scaling and growing a trace."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from planner.errors import InputError, check_range
from planner.trace import copies
from planner.trace.active import keep_active
from planner.trace.growth import INFERRED
from planner.trace.hashes import blocks_in, chained
from planner.trace.options import Shape, parse_duration
from planner.trace.trace import (
    MAX_ARRIVAL_NS,
    MAX_TOKENS,
    NS,
    Ints,
    Prefixes,
    Trace,
    offsets_of,
    ranges,
)

GUESSED = {"logged hits": "The log's own cache hits", "session growth": "The inferred prefixes"}
SAMPLE_ROWS = 2000


def reshape(trace: Trace, shape: Shape) -> Trace:
    """Apply everything that `shape` asks for."""
    return keep_active(_shaped(trace, shape), shape)


def _shaped(trace: Trace, shape: Shape) -> Trace:
    tick = None if trace.metered else coarse_tick(trace.arrival_ns)
    if trace.metered:
        trace = replace(trace, metered=replace(trace.metered, shape=shape))
    if shape.jitter:
        trace = jitter(trace, tick, shape.seed)
    elif tick:
        trace = trace.warn(
            f"Arrival times are {tick / NS:.3g} s coarse, so requests arrive in bunches, which "
            "inflates TTFT. --jitter spreads them out."
        )
    if shape.window:
        start, colon, end = shape.window.partition(":")
        if not colon:
            raise InputError("Write --window as START:END, such as 10m:20m, :10m or 1h:.")
        end_s = parse_duration(end, "--window") if end else trace.span_s + 1
        trace = window(trace, parse_duration(start or "0", "--window"), end_s)
    if shape.busiest:
        trace = busiest(trace, parse_duration(shape.busiest, "--busiest"))
    trace = scale_lengths(trace, shape.prompt_scale, shape.output_scale)
    trace = scale_rate(overlay(trace, shape.copies, shape.seed), shape.rate_scale, shape.seed)
    if trace.prefix_reuse in GUESSED and (
        shape.shared_prefix is not None or shape.prefix_hit_rate is not None
    ):
        others = tuple(text for text in trace.warnings if text != INFERRED)
        trace = replace(trace, prefixes=None, warnings=others).warn(
            f"{GUESSED[trace.prefix_reuse]} were set aside for --shared-prefix or "
            "--prefix-hit-rate."
        )
    if (shape.shared_prefix or shape.prefix_hit_rate) and trace.prefixes:
        raise InputError(
            "The log has its own prefix hashes. Leave out --shared-prefix and --prefix-hit-rate."
        )
    if shape.shared_prefix:
        return share_prefix(trace, shape.shared_prefix)
    if shape.prefix_hit_rate:
        return assume_hit_rate(trace, shape.prefix_hit_rate, shape.seed)
    if 0 in (shape.shared_prefix, shape.prefix_hit_rate) and not trace.prefixes:
        return replace(trace, prefix_source="assumed")
    return trace


def coarse_tick(arrival: Ints) -> int | None:
    """The step of the grid that arrivals sit on, if it is coarse enough to bunch them."""
    gaps = np.diff(arrival[:1_000_000])
    steps = gaps[gaps > 0]
    if len(steps) < 2 or len(gaps) - len(steps) < max(5, len(gaps) / 20):
        return None
    tick = int(np.quantile(steps, 0.1, method="lower"))
    on_grid = np.abs(steps / tick - np.rint(steps / tick)) < 0.02
    return tick if tick >= NS // 100 and on_grid.mean() > 0.8 else None


def jitter(trace: Trace, tick: int | None, seed: int) -> Trace:
    """Move each arrival to a random instant within its tick, keeping their order."""
    if not tick:
        return trace.warn("--jitter changed nothing: the arrivals sit on no coarse grid.")
    noise = np.random.RandomState(seed).randint(0, tick, len(trace), np.int64)
    spread = np.minimum(np.sort(trace.arrival_ns + noise), MAX_ARRIVAL_NS)
    return replace(trace, arrival_ns=spread).warn(
        f"Arrivals were spread at random over each {tick / NS:.3g} s tick."
    )


def window(trace: Trace, start_s: float, end_s: float) -> Trace:
    """The requests from `start_s` to just before `end_s`, counted from the first arrival."""
    edges = [int(trace.arrival_ns[0]) + round(seconds * NS) for seconds in (start_s, end_s)]
    first, last = np.searchsorted(trace.arrival_ns, edges).tolist()
    if first >= last:
        raise InputError(
            f"No request arrives in that --window; the trace spans {trace.span_s:g} s. "
            "Give START:END within it."
        )
    return _cut(trace, first, last)


def busiest(trace: Trace, seconds: float) -> Trace:
    """The stretch of that length with the most requests, moved to start at zero."""
    check_range("--busiest in seconds", seconds, 1e-9, 10**9)
    first, count = fullest(trace.arrival_ns, round(seconds * NS))
    part = _cut(trace, first, first + count)
    if count == len(trace) or not part.span_s:
        return part
    prompt, output = (_token_rates(trace) / _token_rates(part)).tolist()
    return replace(part, whole_log_rates=(prompt, output))


def _token_rates(trace: Trace) -> NDArray[np.float64]:
    tokens = [column.sum(dtype=np.int64) for column in (trace.prompt_tokens, trace.output_tokens)]
    return np.asarray(np.array(tokens) / trace.span_s)


def fullest(arrival: Ints, width_ns: int) -> tuple[int, int]:
    """The first request of the fullest stretch of that width, and how many it holds."""
    counts = np.searchsorted(arrival, arrival + width_ns)
    counts -= np.arange(len(arrival))
    return int(counts.argmax()), int(counts.max())


def _cut(trace: Trace, first: int, last: int) -> Trace:
    part, skipped = trace.take(np.arange(first, last)), dict(trace.skipped)
    if outside := len(trace) - len(part):
        skipped["outside the window"] = skipped.get("outside the window", 0) + outside
    if trace.sessions:
        ids = trace.sessions.id
        inside = np.unique(ids[first:last])
        begun, going = (
            np.isin(inside[inside >= 0], rest).sum() for rest in (ids[:first], ids[last:])
        )
        if begun or going:
            part = part.warn(
                f"The window cuts sessions: {begun:,} began before it, and {going:,} go on after "
                "it. A session's first turn inside it keeps its time, and finds the cache empty."
            )
    return replace(part, arrival_ns=part.arrival_ns - part.arrival_ns[0], skipped=skipped)


def _unmeasured(trace: Trace) -> Trace:
    """Latencies measured under one load say nothing of another, only of the hardware."""
    if trace.ttft_ms is None and trace.e2e_ms is None:
        return replace(trace, interval=None)
    timed = replace(trace, prefixes=None, sessions=None).take(sample_rows(trace))
    return replace(trace, ttft_ms=None, e2e_ms=None, timed=timed)


def sample_rows(trace: Trace) -> Ints:
    """Positions spread evenly from the first request to the last."""
    return np.linspace(0, len(trace) - 1, min(len(trace), SAMPLE_ROWS)).astype(np.int64)


def scale_rate(trace: Trace, k: float, seed: int = 0) -> Trace:
    """Divide arrival times by `k`; or, as users type no faster, multiply the sessions by it."""
    check_range("--rate-scale", k, 1e-6, 10**9)
    if k == 1:
        return trace
    if trace.sessions and trace.sessions.later_turns:
        scaled = copies.scale_sessions(_unmeasured(trace), k, seed, share_common=True)
        assert scaled.sessions
        return scaled.warn(
            f"--rate-scale {k:g} changed the number of sessions, not their pace: "
            f"{trace.sessions.count:,} became {scaled.sessions.count:,}, with "
            f"{len(scaled) / len(trace):.3g} times the requests in the same time."
        )
    if trace.arrival_ns[-1] / k > MAX_ARRIVAL_NS:
        raise InputError(f"At --rate-scale {k:g} the trace lasts over a century. Raise it.")
    return replace(_unmeasured(trace), arrival_ns=np.rint(trace.arrival_ns / k).astype(np.int64))


def scale_lengths(trace: Trace, prompt: float, output: float) -> Trace:
    """Multiply token counts. Shared prefixes grow and shrink with their prompts."""
    if prompt == output == 1:
        return trace

    def scaled(tokens: NDArray[np.int32], factor: float) -> NDArray[np.int32]:
        return np.asarray(np.rint(tokens * float(factor)).clip(1, MAX_TOKENS), np.int32)

    if max(trace.prompt_tokens.max() * prompt, trace.output_tokens.max() * output) > MAX_TOKENS:
        raise InputError(f"Scaled lengths pass the limit of {MAX_TOKENS:,} tokens. Scale less.")
    prompts = scaled(trace.prompt_tokens, prompt)
    return replace(
        _unmeasured(trace),
        prompt_tokens=prompts,
        output_tokens=scaled(trace.output_tokens, output),
        max_tokens=None
        if trace.max_tokens is None
        else np.where(trace.max_tokens == MAX_TOKENS, MAX_TOKENS, scaled(trace.max_tokens, output)),
        prefixes=_stretch(trace.prefixes, prompt, prompts) if trace.prefixes else None,
    ).warn(f"Prompts were scaled by {prompt:g} and outputs by {output:g}.")


def _stretch(prefixes: Prefixes, factor: float, prompts: NDArray[np.int32]) -> Prefixes:
    """Each new block takes the id of the old block in which it ends."""
    span = min(max(1, int(prefixes.tokens_per_hash * factor)), MAX_TOKENS)
    ratio = span / (prefixes.tokens_per_hash * factor)
    counts = np.minimum(prefixes.counts / ratio + 1e-9, blocks_in(prompts, span)).astype(np.int64)
    old = np.ceil(ranges(1, counts) * ratio - 1e-6).astype(np.int64) - 1
    return chained(counts, prefixes.ids[np.repeat(prefixes.offsets[:-1], counts) + old], span)


def overlay(trace: Trace, count: int, seed: int = 0) -> Trace:
    """Grow the trace to `count` shifted copies that share no prefixes. Sessions stay whole."""
    if count == 1:
        return trace
    if trace.sessions and trace.sessions.later_turns:
        grown = copies.scale_sessions(_unmeasured(trace), count, seed, share_common=False)
    else:
        grown = copies.wrapped(_unmeasured(trace), count, seed)
    return grown.warn(f"The trace is {count} shifted copies of the log, which share no prefixes.")


def share_prefix(trace: Trace, tokens: int) -> Trace:
    """Start every prompt with the same `tokens` tokens, or as many as it has."""
    prefixes = Prefixes(np.arange(len(trace) + 1), np.zeros(len(trace), np.int64), tokens)
    note = f"Every prompt is assumed to start with the same {tokens:,} tokens."
    if shorter := np.count_nonzero(trace.prompt_tokens < tokens):
        note += f" But {shorter:,} of {len(trace):,} are shorter than that: check --shared-prefix."
    return replace(trace, prefixes=prefixes, prefix_source="assumed").warn(note)


def assume_hit_rate(trace: Trace, rate: float, seed: int = 0) -> Trace:
    """Make that share of each prompt the start of one common text."""
    prefixes = common_text(trace, trace.prompt_tokens * rate, seed)
    return replace(trace, prefixes=prefixes, prefix_source="assumed").warn(
        f"{rate:.0%} of each prompt is assumed to be one common prefix. Hits on many different "
        "prefixes need more KV memory than that."
    )


def common_text(trace: Trace, shared: NDArray[np.number], seed: int = 0) -> Prefixes:
    """Prefixes that start each prompt with its `shared` tokens of one text."""
    span = 16
    while shared.sum() / span > 20_000_000:  # coarser blocks keep a long trace in memory
        span *= 2
    rounded = shared / span + np.random.RandomState(seed).random_sample(len(trace))
    counts = np.minimum(rounded.astype(np.int64), blocks_in(trace.prompt_tokens, span))
    return Prefixes(offsets_of(counts), ranges(0, counts), span)
