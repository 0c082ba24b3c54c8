"""Requests that keep each interval's count, lengths and cache hits."""

from dataclasses import replace

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from planner.errors import InputError, check_range
from planner.trace.intervals import Floats, Intervals, Metered, whole
from planner.trace.lengths import draw_lengths, spread
from planner.trace.shape import common_text, reshape
from planner.trace.trace import MAX_TOKENS, NS, Ints, Trace, offsets_of

MAX_SYNTHESIZED = 20_000_000
BURSTY = 3.0  # the burstiness that stands for the worst that an interval plausibly hides
SWING = 0.1  # sigma of the log of each minute's rate in a long interval, per unit of burstiness
WIDENING = 0.15  # the same, added to the sigma of lengths of which only sums are known
NEWTON_STEPS = 12


def resample(trace: Trace, seed: int | None = None, burstiness: float = 1.0) -> Trace:
    """Another trace that has the same metrics, cut and scaled as this one was.

    `burstiness` is the CV of the gaps within an interval, and 1 is Poisson. Without a `seed`,
    the requests stay the same and only their times change. Where the spread of lengths is unknown
    too, it widens with `burstiness`, and hits are then taken to share no memory.
    """
    assert trace.metered, "the trace was not synthesized from intervals"
    made = trace.metered
    drawn = synthesize(made.intervals, made.seed if seed is None else seed, burstiness)
    return replace(reshape(drawn, made.shape), warnings=trace.warnings)


def synthesize(intervals: Intervals, seed: int, burstiness: float = 1.0) -> Trace:
    check_range("burstiness", burstiness, 0.1, 10)
    total = _checked_total(intervals)
    timing = intervals.requests if intervals.started is None else intervals.started
    counts = whole(timing * (total / timing.sum()))
    interval = np.arange(len(counts), dtype=np.int32).repeat(counts)
    random = RandomState(seed)
    wider = WIDENING * max(0, burstiness - 1)
    drawn = (draw_lengths(each, random, wider) for each in (intervals.prompt, intervals.output))
    # Queries that were not made at the same instants may differ by a few requests.
    prompt, output = (lengths[np.arange(total) * len(lengths) // total] for lengths in drawn)
    seconds = _arrivals(counts[counts > 0], intervals.step_s, burstiness, random)
    seconds += interval * intervals.step_s
    trace = Trace(
        (seconds * 1e6).astype(np.int64) * (NS // 10**6),
        prompt.astype(np.int32),
        output.astype(np.int32),
        format=intervals.format,
        synthesized=True,
        metered=Metered(intervals, seed, own_histories=burstiness > 1),
        interval=interval,
    )
    if not intervals.has_lengths:
        trace = trace.warn(
            "Only sums of tokens are known, so lengths are assumed to vary log-normally around "
            f"each interval's mean (sigma {spread(intervals.prompt):.1f} for prompts, "
            f"{spread(intervals.output):.1f} for outputs). A longer tail needs more GPUs for the "
            "same p99. A request log, or the servers' histograms of lengths, would show it."
        )
    return trace if intervals.hit_rate is None else _with_hits(trace, interval, intervals.hit_rate)


def _checked_total(intervals: Intervals) -> int:
    total = float(intervals.requests.sum())
    if total < 1:
        raise InputError("It counts no request in its whole range. Choose a range with traffic.")
    if total > MAX_SYNTHESIZED:
        raise InputError(
            f"It counts {total:,.0f} requests, over the limit of {MAX_SYNTHESIZED:,} that are "
            "synthesized. Export a shorter range that holds the peak."
        )
    for name, lengths in (("prompt", intervals.prompt), ("output", intervals.output)):
        mean = lengths.sums.sum() / total
        if mean < 1 or mean > MAX_TOKENS / 10:
            raise InputError(
                f"Its {total:,.0f} requests have {mean:.3g} {name} tokens each, so these are not "
                "the sums of generated requests' tokens. Check the export."
            )
    return round(total)


def _arrivals(counts: Ints, step_s: float, burstiness: float, random: RandomState) -> Floats:
    """Seconds into each interval, in order. Gaps are laid on a circle, to favour no instant."""
    interval, bounds = np.arange(len(counts)).repeat(counts), offsets_of(counts)
    elapsed = np.cumsum(random.gamma(burstiness**-2, size=len(interval)) + 1e-6)
    before = np.append(0, elapsed)[bounds]
    share = (elapsed - before[interval]) / np.diff(before)[interval]
    share = (share + random.random_sample(len(counts))[interval]) % 1
    places = np.sort(interval + share)
    if burstiness > 1 and (minutes := int(step_s // 60)) > 1:  # bursts come at every scale
        rates = random.lognormal(0, SWING * (burstiness - 1), (len(counts), minutes))
        load = np.append(0, np.cumsum(rates / rates.sum(axis=1, keepdims=True)))
        places = np.interp(places, load, np.arange(len(load)) / minutes)
    return np.asarray((places - interval).clip(0, 1 - 1e-9) * step_s)


def _with_hits(trace: Trace, interval: NDArray[np.int32], hit_rate: Floats) -> Trace:
    """One common text, since the hits were counted after routing and eviction had had their say.

    An interval's prompts share it up to one length. An equal share of each would shorten the
    longest prompts, but the slowest requests of a real fleet are long prompts that miss.
    """
    prompts, size = trace.prompt_tokens, len(hit_rate)
    wanted, length = np.bincount(interval, prompts, size) * hit_rate, np.zeros(size)
    for _ in range(NEWTON_STEPS):
        cached = np.minimum(prompts, length[interval])
        longer = np.bincount(interval, prompts > cached, size)
        length += (wanted - np.bincount(interval, cached, size)) / longer.clip(1)
    if not cached.any():
        return replace(trace, prefix_source="assumed")
    share = cached.sum() / trace.prompt_tokens.sum(dtype=np.int64)
    return replace(trace, prefixes=common_text(trace, cached), prefix_source="logged hits").warn(
        f"Cache hits were {share:.1%} of prompt tokens. They are kept as one text that "
        "prompts start with, so the replay cannot show what another router or cache would "
        "hit, and hits on many prefixes need more KV memory. For none, give --prefix-hit-rate 0."
    )
