"""The CUDA path's own logic, run on the CPU with stand-ins for the kernel, graphs and events."""

import time
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from unittest.mock import create_autospec

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from calibration.harness import attention, ops, timing
from calibration.harness.batch import packed
from calibration.harness.bench import StepTimer
from calibration.harness.device import Device
from calibration.harness.grid import Limits, grid
from calibration.harness.layout import Layout
from calibration.harness.model import Builder, Kernels, Transformer
from calibration.harness.settings import HarnessOptions
from calibration.harness.shapes import BatchShape, Requests
from planner.catalog.flat import FlatExperts, FlatModel
from planner.catalog.methods import with_precision
from planner.catalog.models import find_model
from planner.cost.work import LARGEST_GRAPH, padded
from planner.errors import InputError

FLAT = FlatModel("dense", 1, 64, 4, 2, 16, 96, 128, 256)
DENSE, MOE = FLAT.model(), replace(FLAT, experts=FlatExperts(4, 2, 32)).model()
MIXED = BatchShape((Requests(3, 1, 20), Requests(1, 10, 7)))


class Graph(TorchDispatchMode):
    """Like a CUDA graph, replays the captured operators on the captured tensors, without Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.calls.append((partial(operator, *args, **kwargs or {}), result))
        return result

    def replay(self):
        for call, result in self.calls:
            for kept, new in zip(tree_leaves(result), tree_leaves(call()), strict=True):
                kept.copy_(new)

    def reset(self):
        self.calls.clear()


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self.at = time.perf_counter()

    def elapsed_time(self, end):
        return (end.at - self.at) * 1e3


@pytest.fixture
def bench(monkeypatch, flash_stand_in):
    """Set up on a device that claims to be CUDA. The stand-ins keep the real signatures."""
    stream = create_autospec(torch.cuda.Stream, instance=True)
    behaviours = {
        "graph": lambda graph, **_: graph,
        "stream": lambda _: nullcontext(),
        "current_stream": None,
        "synchronize": None,
        "set_sync_debug_mode": None,
    }
    for name, behaviour in behaviours.items():
        stand_in = create_autospec(getattr(torch.cuda, name), side_effect=behaviour)
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(timing, "_side_stream", lambda: stream)
    for name, value in {"LOAD_MS": 0, "ROUND_MS": 0, "FEWEST_REPEATS": 2}.items():
        monkeypatch.setattr(timing, name, value)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(Device, "rates", lambda _: {"copy_gb_s": 10, "matmul_tflops": 0.1})
    device = Device(torch.device("cpu"), torch.bfloat16, "stand-in", "stand-in", None, 2**22, 9)
    settings = HarnessOptions(max_num_batched_tokens=32, max_num_seqs=8)
    return lambda model=DENSE: StepTimer(model, device, settings)


def used(bench):
    return [check.used for check in bench.checks]


def test_every_fast_path_passes_and_times_a_padded_step(bench, flash_stand_in):
    ready = bench(MOE)
    assert used(ready) == ["FlashAttention 2", "torch.compile", "grouped_mm", "CUDA graphs"]
    flash_stand_in.clear()
    sample = ready.measure(MIXED, deadline=0)
    assert 0 < sample.attention_ms <= sample.step_ms
    assert [call["max_q"] for call in flash_stand_in[:2]] == [1, 10]
    header = ready.header()
    assert header.engine.endswith("FlashAttention 2") and header.details["graph_padding"]
    assert header.details["experts"]["tokens"] == [1, 2, 4, 8, 16, 24, 32]


def test_fp8_layers_are_checked_and_timed(bench):
    ready = bench(with_precision(DENSE, "fp8", None))
    assert "scaled_mm" in used(ready) and not ready.caveats()
    assert ready.transformer.layers[0].qkv.weight.element_size() == 1
    assert ready.measure(MIXED, deadline=0).step_ms > 0


def broken(*_, **__):
    raise RuntimeError("no kernel image\nmore lines")


def blind_to_the_newest_key(q, pool, segment):
    spans = [(n, start, keys - (keys > n)) for n, start, keys in segment.spans]
    return attention.per_request(q, pool, replace(segment, spans=spans))


@pytest.mark.parametrize(
    ("owner", "name", "fault", "plain", "reason"),
    [
        (attention, "flash", broken, "SDPA by request", "RuntimeError: no kernel image)"),
        (attention, "flash", blind_to_the_newest_key, "SDPA by request", "off by"),
        (torch, "compile", lambda *_, **__: broken, "unfused operations", "no kernel image"),
        (ops, "grouped_mm", lambda *a: ops.expert_loop(*a) * torch.nan, "a loop over", "off by"),
        (Graph, "replay", lambda _: None, "CUDA events", "off by"),
        (torch.cuda, "graph", broken, "CUDA events", "no kernel image"),
    ],
)
def test_a_failed_fast_path_falls_back_and_is_recorded(
    bench, monkeypatch, owner, name, fault, plain, reason
):
    monkeypatch.setattr(owner, name, fault)
    ready = bench(MOE)
    caveat = ready.header().details["caveats"][0]
    assert plain in caveat and reason in caveat
    assert ready.measure(MIXED, deadline=0).status == "ok"


def test_a_broken_fallback_matters_only_once_it_is_needed(bench, monkeypatch):
    monkeypatch.setattr(attention, "scaled_dot_product_attention", broken)
    assert used(bench())[0] == "FlashAttention 2"
    monkeypatch.setattr(attention, "flash", broken)
    with pytest.raises(InputError, match="nothing to fall back on"):
        bench()


def test_fused_operations_trace_whole_and_once_for_all_batch_sizes(monkeypatch, build):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    transformer = build(MOE, Kernels(elementwise=ops.Elementwise().fused()))
    counts = []
    for tokens in (40, 2, 7, 16, 64):
        batch = transformer.batch(packed(BatchShape((Requests(1, tokens, 0),))), tokens)
        transformer.step(torch.arange(tokens), batch)
        counts.append(len(graphs))
    assert counts[0] >= 4 and set(counts) == {counts[0]}


@pytest.mark.parametrize(("name", "tp"), [("llama-3.1-8b", 1), ("qwen3-30b-a3b", 4)])
def test_full_size_steps_never_read_a_tensor_on_the_host(name, tp):
    """Meta tensors have shapes and no values, so whatever would break a capture fails here."""
    layout, limits = Layout(find_model(name), tp, 2), Limits(8192, 1024, 40_000, 450_000)
    kernels = Kernels(attend=attention.flash, grouped=ops.grouped_mm)
    builder = Builder(layout, kernels, torch.device("meta"), torch.bfloat16)
    transformer = Transformer(builder, layout.fewer(1), limits)
    for shape in islice(grid(limits), 6):
        batch = transformer.batch(packed(shape), padded(shape.tokens, LARGEST_GRAPH))
        ids = torch.zeros(batch.rows, dtype=torch.long, device="meta")
        assert transformer.step(ids, batch).shape == (shape.sequences,)


def scripted(*rounds):
    @contextmanager
    def clock(_):
        script = iter(rounds)
        yield lambda _: next(script)

    return clock


def test_the_warm_up_is_left_out_and_a_noisy_round_is_taken_again():
    clock = scripted([900], [10, 30, 20], [12, 12.1, 11.9], [1, 1, 1])
    assert timing.measure(clock, None, noise=0.03) == pytest.approx((12, 0.1 / 12, 6))


def test_a_gpu_is_kept_busy_before_it_is_timed():
    asked = []
    clock = lambda _: nullcontext(lambda repeats: asked.append(repeats) or [10] * repeats)  # noqa: E731
    timing.measure(clock, None, noise=0.03, load_ms=200)
    assert asked == [1, 20, 3]


def test_a_point_that_stays_noisy_keeps_its_calmest_round_and_its_spread():
    clock = scripted([900], [10, 30, 20], [12, 16, 14], [10, 50, 30], [1, 1, 1])
    assert timing.measure(clock, None, noise=0.03) == pytest.approx((14, 2 / 14, 9))
