"""Shaping changes what it says it changes, and invents no cache hits."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from planner.errors import InputError
from planner.trace.generate import generate
from planner.trace.options import Shape
from planner.trace.shape import busiest, reshape, scale_rate
from planner.trace.summary import summarize
from planner.trace.trace import NS, Trace


def at(seconds, **columns):
    arrival = (np.array(seconds) * NS).astype(np.int64)
    prompts = np.arange(100, 100 + len(arrival), dtype=np.int32)
    return Trace(arrival, prompts, np.full(len(arrival), 10, np.int32), **columns)


def reuse(trace):
    """The share of prompt tokens that a cache without limit would hit, counted the slow way."""
    seen, hits, span = set(), 0, trace.prefixes.tokens_per_hash
    lists = np.split(trace.prefixes.ids, trace.prefixes.offsets[1:-1])
    for prompt, ids in zip(trace.prompt_tokens.tolist(), lists, strict=True):
        assert (len(ids) - 1) * span < prompt
        whole = ids[: prompt // span].tolist()
        hits += span * len(seen.intersection(whole))
        seen.update(whole)
    return hits / trace.prompt_tokens.sum()


@pytest.fixture(scope="module")
def chat():
    return generate("chat", rate=2, duration_s=600)


@pytest.mark.parametrize(
    ("window", "prompts"), [("1m:2m", [101, 102]), (":1m", [100]), ("1m30s:", [102, 103])]
)
def test_window_counts_from_the_first_arrival(window, prompts):
    part = reshape(at([5, 65, 124, 125]), Shape(window=window))
    assert (part.prompt_tokens.tolist(), part.arrival_ns[0]) == (prompts, 0)
    assert part.skipped == {"outside the window": 4 - len(prompts)}


@given(st.lists(st.integers(0, 50), min_size=1), st.integers(1, 60))
def test_busiest_holds_as_many_as_any_stretch(times, width):
    most = max(sum(start <= time < start + width for time in times) for start in range(51))
    part = busiest(at(sorted(times)), width)
    assert len(part) == most and part.span_s < width


def test_rate_scale_divides_times_and_forgets_measured_latencies():
    trace = at([1, 3], ttft_ms=np.ones(2))
    assert scale_rate(trace, 4).arrival_ns.tolist() == [NS // 4, 3 * NS // 4]
    assert scale_rate(trace, 4).ttft_ms is None
    assert scale_rate(trace, 1).ttft_ms is not None


@pytest.mark.parametrize("factor", [0.1, 0.5, 1.7, 3])
def test_scaled_prompts_keep_their_reuse(chat, factor):
    scaled = reshape(chat, Shape(prompt_scale=factor, output_scale=2))
    assert scaled.prompt_tokens.sum() == pytest.approx(chat.prompt_tokens.sum() * factor, rel=1e-3)
    assert scaled.output_tokens.tolist() == (2 * chat.output_tokens).tolist()
    assert reuse(chat) - 0.04 < reuse(scaled) <= reuse(chat) + 1e-3


def test_copies_multiply_the_rate_and_keep_the_hit_rate(chat):
    grown = reshape(chat, Shape(copies=4))
    assert sorted(grown.prompt_tokens) == sorted(chat.prompt_tokens.tolist() * 4)
    assert grown.span_s == chat.span_s and (np.diff(grown.arrival_ns) > 0).all()
    assert reuse(grown) == pytest.approx(reuse(chat))


def test_copies_keep_the_daily_peak_and_distinct_ids():
    day = generate("code", "daily", rate=0.2, duration_s=86_400)
    grown = reshape(day, Shape(copies=3))
    assert len(busiest(grown, 3600)) == pytest.approx(3 * len(busiest(day, 3600)), rel=0.02)
    named = reshape(at([0, 1], request_id=np.array(["a", "b"], object)), Shape(copies=3))
    assert len(set(named.request_id)) == 6


def test_stated_prefixes():
    trace = at(range(1000))
    assert reuse(reshape(trace, Shape(shared_prefix=64))) == 999 * 64 / trace.prompt_tokens.sum()
    assert reuse(reshape(trace, Shape(prefix_hit_rate=0.4))) == pytest.approx(0.4, abs=0.005)


def test_a_stated_prefix_that_prompts_cannot_hold_is_questioned():
    def warning(tokens):
        return reshape(at(range(10)), Shape(shared_prefix=tokens)).warnings[-1]

    assert "10 of 10 are shorter" in warning(10**6) and "shorter" not in warning(1)


def test_bunched_arrivals_are_flagged_and_spread(chat):
    bunched = at(np.repeat(np.arange(0, 600, 3), 10))
    assert "3 s coarse" in reshape(bunched, Shape()).warnings[0]
    spread = reshape(bunched, Shape(jitter=True))
    moved = spread.arrival_ns - bunched.arrival_ns
    assert moved.min() >= 0 and moved.max() < 3 * NS
    assert summarize(spread)["arrival_gap_cv"] == pytest.approx(1, abs=0.1)
    assert reshape(chat, Shape()).warnings == ()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": "1h:2h"}, "No request arrives"),
        ({"window": "10m"}, "START:END"),
        ({"busiest": "10"}, "Give a unit"),
        ({"busiest": "0"}, "--busiest"),
        ({"rate_scale": 0}, "--rate-scale"),
        ({"rate_scale": float("nan")}, "--rate-scale"),
        ({"copies": 0}, "--copies"),
        ({"prefix_hit_rate": 40}, "--prefix-hit-rate"),
        ({"shared_prefix": 5}, "its own prefix hashes"),
        ({"seed": -1}, "--seed"),
    ],
)
def test_bad_shapes(chat, options, message):
    with pytest.raises(InputError, match=message):
        reshape(chat, Shape(**options))
