"""A model set up on a device, checked, and ready to time any shape."""

import hashlib
import json
import math
import platform
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import partial

import torch
from torch import Tensor

from calibration.harness import checks, timing
from calibration.harness.batch import PackedBatch, packed
from calibration.harness.device import Device
from calibration.harness.grid import Limits
from calibration.harness.layout import GIB, Layout
from calibration.harness.model import Builder, Kernels, Layer, Moe, Transformer
from calibration.harness.records import OK, REVISION, Header, Sample
from calibration.harness.settings import HarnessOptions
from calibration.harness.shapes import BatchShape, Requests
from planner import __version__
from planner.catalog.model import Model
from planner.cost.work import LARGEST_GRAPH, padded

MOST_KV_TOKENS = 2**23  # more than any replica holds, and few enough for 32-bit offsets


def wanted_limits(model: Model, device: Device, settings: HarnessOptions) -> Limits:
    if device.cuda:
        tokens = 16384 if device.room > 150 * GIB else 8192
        usual = Limits(tokens, 1024, model.max_positions, MOST_KV_TOKENS)
    else:
        usual = Limits(256, 16, min(2048, model.max_positions), 8192)
    tokens = settings.max_num_batched_tokens or usual.tokens
    length = min(settings.max_model_len or usual.length, model.max_positions)
    sequences = min(settings.max_num_seqs or usual.sequences, tokens)
    return Limits(tokens, sequences, length, max(usual.kv_tokens, 2 * tokens, length))


class StepTimer:
    def __init__(
        self,
        model: Model,
        device: Device,
        settings: HarnessOptions,
        all_reduce: dict[str, object] | None = None,
    ) -> None:
        self.model, self.device, self.all_reduce = model, device, all_reduce
        self.layout = Layout(model, settings.tp, device.dtype.itemsize)
        wanted = wanted_limits(model, device, settings)
        self.layers, self.limits = self.layout.fit(device.room, wanted, settings.layers)
        self.rates = device.rates()
        build = Builder(self.layout, Kernels(), device.where, device.dtype)
        self.checks = checks.choose_kernels(build, device, self.limits.tokens)
        torch.cuda.empty_cache()
        self.transformer = Transformer(build, self.layers, self.limits)
        if device.cuda:  # anything still to be compiled is then tuned for a large batch
            tokens = min(self.limits.tokens, self.limits.length)
            self.transformer.step(*self._inputs(BatchShape((Requests(1, tokens, 0),))))
        self.clock, check = checks.choose_clock(self.transformer, device)
        self.checks.append(check)
        self.experts = self._time_experts() if device.cuda and model.experts else None

    def introduce(self) -> list[str]:
        name = self.device.name
        where = f"CUDA: {name}" if self.device.cuda else f"the CPU, not a GPU: {name}"
        first = f"Timing {self.model.name} at TP {self.layout.tp} on {where}."
        return [first, *map(str, self.checks)]

    def header(self) -> Header:
        model, device, attention = self.layout.model, self.device, self.checks[0].used
        details = {
            "versions": {
                "torch": torch.__version__,
                "cuda": torch.version.cuda,
                "python": platform.python_version(),
                "servecast": __version__,
            },
            "dtype": str(device.dtype).removeprefix("torch."),
            "architecture": asdict(replace(model, source="")),
            "timed_layers": self.layers.total(),
            "graph_padding": device.cuda,
            "largest_graph": LARGEST_GRAPH,
            "revision": REVISION,
        }
        paths = [check.used for check in self.checks]
        same = [details, paths, device.name, device.driver, self.layout.tp, bool(self.all_reduce)]
        return Header(
            setup=hashlib.sha256(json.dumps(same).encode()).hexdigest(),
            started=datetime.now(UTC).isoformat(),
            gpu=device.gpu,
            device=device.name,
            driver=device.driver,
            engine=f"PyTorch {torch.__version__} with {attention}",
            model=model.name,
            tp=self.layout.tp,
            quantization=model.quantization,
            kv_cache_dtype=model.kv_cache_dtype,
            details={
                **details,
                "limits": asdict(self.limits),
                "checks": [asdict(check) for check in self.checks],
                "rates": self.rates,
                "all_reduce": self.all_reduce,
                "experts": self.experts,
                "caveats": self.caveats(),
            },
        )

    def caveats(self) -> list[str]:
        model = self.layout.model
        found = [check.fallback for check in self.checks if check.fallback]
        if self.layers.total() < model.layers:
            found.append(f"Timed on {self.layers.total()} of {model.layers} layers, and scaled.")
        if model.experts:
            found.append("Tokens chose their experts at random; real traffic favours some of them.")
        return found

    def admits(self, shape: BatchShape) -> bool:
        return self.limits.admit(shape)

    def least_s(self, shape: BatchShape) -> float:
        """A lower bound on the time it takes to measure a shape."""
        scaled = self.layers != self.layout.layers
        layers = self.layers + self.layers if scaled else self.layers  # timed again, on their own
        reading = self.layout.bytes_moved(shape, layers) / (self.rates["copy_gb_s"] * 1e9)
        computing = self.layout.flops(shape, layers) / (self.rates["matmul_tflops"] * 1e12)
        return max(reading, computing) * (timing.FEWEST_REPEATS + 1)

    def blank(self, shape: BatchShape, status: str) -> Sample:
        """A sample without times."""
        window = max(kind.attention.window for kind in self.layers)
        return replace(
            Sample.untimed(shape, status, window),
            bytes_moved=round(self.layout.bytes_moved(shape, self.layout.layers)),
            flops=round(self.layout.flops(shape, self.layout.layers)),
        )

    def measure(self, shape: BatchShape, deadline: float) -> Sample:
        """Time the step, then its attention alone, then the layers that stand for missing ones."""
        model, build = self.transformer, self.transformer.build
        time = partial(timing.measure, self.clock, noise=self.device.noise, deadline=deadline)
        ids, batch = self._inputs(shape)
        time_loaded = partial(time, load_ms=timing.LOAD_MS if self.device.cuda else 0)
        step = time_loaded(partial(model.step, ids, batch))
        step_ms, spread, attention_ms = step.ms, step.spread, 0.0
        for kind, built in self.layers.items():
            scale = self.layout.layers[kind] / built
            layers = [layer for layer in model.layers if layer.kind == kind]
            q = build.random(batch.rows, kind.attention.heads, kind.attention.head_dim)
            kv = build.random(batch.rows, *layers[0].pool.shape[1:])
            attention_ms += scale * time(partial(_attend, layers, q, kv, batch), noise=math.inf).ms
            if scale > 1:
                x = build.random(batch.rows, self.layout.model.hidden)
                again = time_loaded(partial(model.through, layers, x, ids, batch))
                step_ms, spread = step_ms + (scale - 1) * again.ms, max(spread, again.spread)
        return replace(
            self.blank(shape, OK),
            step_ms=step_ms,
            attention_ms=min(attention_ms, step_ms),
            spread=spread,
            repeats=step.repeats,
        )

    def _time_experts(self) -> dict[str, list[float]]:
        """What routed experts take of a step, by its tokens, so that a fit can replace it."""
        build, most = self.transformer.build, self.limits.tokens
        built = [layer.mlp for layer in self.transformer.layers if isinstance(layer.mlp, Moe)]
        sizes = (padded(round(2 ** (n / 2)), LARGEST_GRAPH) for n in range(2 * most.bit_length()))
        table: dict[str, list[float]] = {"tokens": [], "ms": []}
        for tokens in sorted({min(size, most) for size in sizes}):
            x = build.random(tokens, self.model.hidden)
            scores = build.random(tokens, len(built[0].experts))
            job = partial(_route, built, x, scores)
            ms = timing.measure(self.clock, job, self.device.noise, load_ms=timing.LOAD_MS).ms
            table["tokens"].append(tokens)
            table["ms"].append(ms * self.model.moe_layers / len(built))
        return table

    def _inputs(self, shape: BatchShape) -> tuple[Tensor, PackedBatch]:
        rows = padded(shape.tokens, LARGEST_GRAPH) if self.device.cuda else shape.tokens
        ids = torch.randint(self.layout.vocab, (rows,), device=self.device.where)
        return ids, self.transformer.batch(packed(shape), rows)


def _attend(layers: list[Layer], q: Tensor, kv: Tensor, batch: PackedBatch) -> None:
    for layer in layers:
        layer.attend(q, kv, batch)


def _route(layers: list[Moe], x: Tensor, scores: Tensor) -> None:
    for layer in layers:
        layer.routed(x, scores, scores)
