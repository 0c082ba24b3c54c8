"""The curve of hit rates equals a plain LRU cache at every size."""

from collections import OrderedDict

import numpy as np
import pytest

from planner.trace import lru
from planner.trace.generate import generate
from planner.trace.hashes import chained, reusable_tokens
from planner.trace.trace import Trace


def plain_lru(trace, capacity):
    span, cache, used, hit = trace.prefixes.tokens_per_hash, OrderedDict(), 0, 0
    for row, ids in enumerate(np.split(trace.prefixes.ids, trace.prefixes.offsets[1:-1])):
        prompt = int(trace.prompt_tokens[row])
        blocks = ids[: prompt // span].tolist()
        hit += span * sum(block in cache for block in blocks)
        rest = prompt + int(trace.output_tokens[row]) - span * len(blocks)
        for key, size in [(f"rest of {row}", rest), *((block, span) for block in blocks[::-1])]:
            used += size - cache.pop(key, 0)
            cache[key] = size
        while used > capacity:
            used -= cache.popitem(last=False)[1]
    return hit / trace.prompt_tokens.sum()


def branching():
    random = np.random.RandomState(0)
    counts = random.randint(0, 7, 600)
    prompt = (4 * counts + random.randint(-2, 9, 600)).clip(1)
    prefixes = chained(counts, random.randint(0, 3, counts.sum()), 4)
    return Trace(np.arange(600), prompt, random.randint(1, 5, 600), prefixes=prefixes)


@pytest.mark.parametrize("trace", [branching(), generate("agent", rate=4, duration_s=100)])
def test_the_curve_is_a_plain_lrus(trace):
    curve = lru.HitCurve.of(trace)
    sizes = [0, *np.geomspace(3, curve.enough_tokens - 1, 12).astype(int), curve.enough_tokens]
    rates = [curve.hit_rate(size) for size in sizes]
    assert rates == [plain_lru(trace, size) for size in sizes]
    unbounded = reusable_tokens(trace.prefixes, trace.prompt_tokens) / trace.prompt_tokens.sum()
    assert rates[-2] < rates[-1] == unbounded


def test_a_long_trace_is_covered_from_its_start(monkeypatch):
    monkeypatch.setattr(lru, "MAX_REQUESTS", 100)
    curve = lru.HitCurve.of(trace := branching())
    assert (curve.requests, curve.hit_rate(200)) == (
        100,
        plain_lru(trace.take(np.arange(100)), 200),
    )
