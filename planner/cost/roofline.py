"""The hardware's limits, which no predicted step may beat."""

from collections.abc import ItemsView
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from planner.catalog import shard
from planner.catalog.cache import kv_element_bytes
from planner.catalog.gpus import Gpu
from planner.catalog.model import Model
from planner.catalog.ops import Gemm, MoeOp, Op
from planner.catalog.precision import Quantization, bytes_per_weight
from planner.catalog.split import Split
from planner.cost.mixer_floor import Peak, least_terms
from planner.cost.step import Floats, StepCost


def bytes_per_ms(gpu: Gpu) -> float:
    return gpu.bandwidth_tb_s * 1e9


def flops_per_ms(gpu: Gpu, quantization: Quantization = "none") -> float:
    """Weights are widened to be multiplied where the GPU has no hardware for their format."""
    rates = {"fp8": gpu.fp8_tflops, "int8": 2 * gpu.bf16_tflops, "nvfp4": gpu.fp4_tflops}
    return (rates.get(quantization) or gpu.bf16_tflops) * 1e9


@dataclass(frozen=True)
class Rank:
    """One GPU of a replica, and the share of a model that it holds."""

    model: Model
    gpu: Gpu
    split: Split

    @property
    def tp(self) -> int:
        return self.split.tp

    def ops(self, kind: type[shard.AnyOp]) -> ItemsView[shard.AnyOp, int]:
        """Each operation of one kind, and the number of layers that run it."""
        return shard.ops(self.model, kind, self.split).items()

    def count(self, kind: type[Op]) -> int:
        """How many operations of one kind a step runs."""
        return sum(layers for _, layers in self.ops(kind))

    def least_curve_ms(self, tokens: Floats) -> Floats:
        """Reading the weights that a step must touch, or multiplying by them."""
        read, multiply = shard.head(self.model, self.tp).weight_bytes, 0.0
        matrices = [(gemm.n * gemm.k * layers, gemm.precision) for gemm, layers in self.ops(Gemm)]
        # What ranks share is no part of one rank's curve.
        for moe, layers in self.ops(MoeOp) if self.split.dp == 1 else ():
            visited = moe.local_experts * moe.top_k / moe.experts
            matrices.append((int(visited * moe.expert_weights * layers), moe.precision))
        for weights, precision in matrices:
            read += weights * bytes_per_weight(precision.quantization)
            multiply += 2 * weights / flops_per_ms(self.gpu, precision.kernel)
        return np.maximum(read / bytes_per_ms(self.gpu), multiply * tokens)

    def floored(self, cost: StepCost, drafts: int = 0) -> StepCost:
        """Raise each term that would beat the hardware."""
        byte_ms, rate = 1 / bytes_per_ms(self.gpu), flops_per_ms(self.gpu, self.cache_precision)
        peak = Peak(byte_ms, kv_element_bytes(self.model) * byte_ms, 1 / rate)
        least = least_terms(self.ops(Op), peak, shard.work_window(self.model), drafts)
        terms: dict[str, Any] = {name: max(getattr(cost, name), ms) for name, ms in least.items()}
        curve = np.maximum(cost.curve_ms, self.least_curve_ms(np.array(cost.curve_tokens, float)))
        return replace(cost, curve_ms=tuple(curve.tolist()), **terms)

    @property
    def cache_precision(self) -> Quantization:
        return "fp8" if self.model.kv_cache_dtype == "fp8" else "none"
