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
from calibration.harness.model import Builder, Kernels, Layer, Transformer
from calibration.harness.records import Header, Sample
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
    def __init__(self, model: Model, device: Device, settings: HarnessOptions) -> None:
        self.device = device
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

    def header(self, all_reduce: dict[str, object] | None) -> Header:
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
        }
        paths = [check.used for check in self.checks]
        same = [details, paths, device.name, device.driver, self.layout.tp, bool(all_reduce)]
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
                "all_reduce": all_reduce,
                "caveats": self.caveats(),
            },
        )

    def caveats(self) -> list[str]:
        model = self.layout.model
        found = [check.fallback for check in self.checks if check.fallback]
        if self.layers.total() < model.layers:
            found.append(f"Timed on {self.layers.total()} of {model.layers} layers, and scaled.")
        if model.experts:
            found.append("Random weights chose the experts; real traffic favours some of them.")
        return found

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
        step = time(partial(model.step, ids, batch))
        step_ms, spread, attention_ms = step.ms, step.spread, 0.0
        for kind, built in self.layers.items():
            scale = self.layout.layers[kind] / built
            layers = [layer for layer in model.layers if layer.kind == kind]
            q = build.random(batch.rows, kind.attention.heads, kind.attention.head_dim)
            attention_ms += scale * time(partial(_attend, layers, q, batch), noise=math.inf).ms
            if scale > 1:
                x = build.random(batch.rows, self.layout.model.hidden)
                again = time(partial(model.through, layers, x, batch))
                step_ms, spread = step_ms + (scale - 1) * again.ms, max(spread, again.spread)
        return replace(
            self.blank(shape, "ok"),
            step_ms=step_ms,
            attention_ms=min(attention_ms, step_ms),
            spread=spread,
            repeats=step.repeats,
        )

    def _inputs(self, shape: BatchShape) -> tuple[Tensor, PackedBatch]:
        rows = padded(shape.tokens, LARGEST_GRAPH) if self.device.cuda else shape.tokens
        ids = torch.randint(self.layout.vocab, (rows,), device=self.device.where)
        return ids, self.transformer.batch(packed(shape), rows)


def _attend(layers: list[Layer], q: Tensor, batch: PackedBatch) -> None:
    for layer in layers:
        layer.attend(q, batch)
