from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calibration.harness.grid import Limits, grid
from calibration.harness.layout import GIB, Layout
from calibration.harness.shapes import BatchShape, Requests
from planner.catalog.gpus import find_gpu
from planner.catalog.memory import kv_memory
from planner.catalog.models import find_model
from planner.catalog.split import Split
from planner.errors import InputError

H100 = Limits(8192, 1024, 131_072, 450_000)


def test_sums_of_a_shape():
    shape = BatchShape((Requests(2, 1, 100), Requests(1, 10, 30)))
    assert (shape.tokens, shape.sequences, shape.kv_tokens(), shape.pairs()) == (12, 3, 230, 350)
    assert (shape.kv_tokens(window=20), shape.pairs(window=20)) == (60, 200)


@settings(max_examples=40)
@given(st.integers(16, 20_000), st.integers(2, 2048), st.integers(64, 10**6), st.integers(2, 500))
def test_nearly_every_shape_fits_its_limits(tokens, sequences, length, pool):
    limits = Limits(tokens, min(sequences, tokens), min(length, pool * tokens), pool * tokens)
    shapes = list(islice(grid(limits), 60))
    assert all(g.number > 0 and g.tokens > 0 and g.context >= 0 for s in shapes for g in s.groups)
    assert sum(map(limits.admit, shapes)) >= 50


@pytest.mark.parametrize("start", [0, 60, 500])
def test_any_stretch_spans_real_traffic(start):
    shapes = list(islice(grid(H100), start, start + 60))
    decode = [s for s in shapes if s.decodes == s.sequences]
    prefill = [s for s in shapes if not s.decodes]
    mixed = [s for s in shapes if 0 < s.decodes < s.sequences]
    assert min(map(len, (decode, prefill, mixed))) >= 12
    for low, high in ((1, 8), (8, 64), (64, 1025)):
        assert any(low <= s.tokens < high for s in decode)
    for low, high in ((2, 128), (128, 2048), (2048, 8193)):
        assert any(low <= s.tokens < high for s in prefill)
        assert any(low <= s.tokens < high for s in mixed)
    assert any(g.tokens > 1 and g.context > 4096 for s in mixed for g in s.groups)
    assert any(len({g.context for g in s.groups}) > 3 for s in decode)
    assert max(s.kv_tokens() for s in shapes) > 0.6 * H100.kv_tokens


def test_the_start_reaches_the_limits_and_both_sides_of_edges():
    shapes = list(islice(grid(H100), 50))
    assert {1, 8192, 64, 65, 128, 129, 256, 257, 512, 513, 1024, 1025} <= {s.tokens for s in shapes}
    assert max(s.sequences for s in shapes) == 1024
    assert max(s.kv_tokens() for s in shapes) > 0.99 * H100.kv_tokens


def fitted(name, tp=1, gib=76.5):
    return Layout(find_model(name), tp, 2).fit(
        int(gib * GIB), Limits(8192, 1024, 4096, 2**23), None
    )


@pytest.mark.parametrize(
    ("name", "tp"), [("llama-3.1-8b", 1), ("llama-3.1-70b", 2), ("qwen3-32b", 1)]
)
def test_the_pool_on_an_h100_is_as_large_as_vllms(name, tp):
    layers, limits = fitted(name, tp)
    model = find_model(name)
    engine = {"gpu_memory_utilization": 0.92, "max_num_batched_tokens": 8192, "max_num_seqs": 1024}
    assert layers.total() == model.layers
    assert limits.kv_tokens >= kv_memory(model, find_gpu("h100"), Split(tp), **engine).tokens


def test_a_model_too_large_gets_fewer_layers_of_every_kind():
    layers, limits = fitted("gemma-3-27b", gib=24)
    assert 2 <= layers.total() < 20 and {kind.attention.window for kind in layers} == {0, 1024}
    assert limits.kv_tokens > 65_536
    with pytest.raises(InputError, match="Not even one layer"):
        fitted("llama-3.1-405b", gib=8)
