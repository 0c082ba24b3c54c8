"""The hardware's limits, which no predicted step may beat."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from planner.catalog import shard
from planner.catalog.gpus import Gpu
from planner.catalog.model import Model, Quantization
from planner.cost.step import Floats, StepCost


def bytes_per_ms(gpu: Gpu) -> float:
    return gpu.bandwidth_tb_s * 1e9


def flops_per_ms(gpu: Gpu, quantization: Quantization = "none") -> float:
    """Four-bit weights are widened to be multiplied, as is fp8 without hardware for it."""
    rates = {"fp8": gpu.fp8_tflops, "int8": 2 * gpu.bf16_tflops}
    return (rates.get(quantization) or gpu.bf16_tflops) * 1e9


@dataclass(frozen=True)
class Rank:
    """One GPU of a replica, and the share of a model that it holds."""

    model: Model
    gpu: Gpu
    tp: int = 1
    expert_parallel: bool = False

    def pair_width(self, group: shard.AttentionShard) -> float:
        """The mean of the key and value widths that a prefill multiplies."""
        mla = self.model.latent
        return (mla.nope_dim + mla.rope_dim + mla.v_dim) / 2 if mla else group.head_dim

    def least_curve_ms(self, tokens: Floats) -> Floats:
        """Reading the weights that a step must touch, or multiplying by them."""
        model, head = self.model, shard.head(self.model, self.tp)
        read, multiply = 2.0 * head.n * head.k, 0.0
        matrices = [(m.n * m.k * m.layers, m.quantization) for m in shard.linears(model, self.tp)]
        if model.experts and (moe := shard.experts(model, self.tp, self.expert_parallel)):
            visited = moe.count * model.experts.top_k / model.experts.count
            weights = (3 if model.gated else 2) * moe.intermediate * model.hidden * moe.layers
            matrices.append((int(visited * weights), moe.quantization))
        for weights, quantization in matrices:
            read += weights * shard.bytes_per_weight(quantization)
            multiply += 2 * weights / flops_per_ms(self.gpu, quantization)
        return np.maximum(read / bytes_per_ms(self.gpu), multiply * tokens)

    def floored(self, cost: StepCost) -> StepCost:
        """Raise each term that would beat the hardware."""
        fp8 = self.model.kv_cache_dtype == "fp8"
        rate = flops_per_ms(self.gpu, "fp8" if fp8 else "none")
        terms: dict[str, Any] = {}
        for group in shard.attention(self.model, self.tp):
            kv = max(
                group.kv_elements * (1 if fp8 else 2) / bytes_per_ms(self.gpu),
                4 * group.heads * group.head_dim / rate,
            )
            pair = 4 * group.heads * self.pair_width(group) / rate
            for term, least in (("kv_token_ms", kv), ("pair_ms", pair)):
                name = "window_" * bool(group.window) + term
                terms[name] = max(getattr(cost, name), least * group.layers)
        curve = np.maximum(cost.curve_ms, self.least_curve_ms(np.array(cost.curve_tokens, float)))
        return replace(cost, curve_ms=tuple(curve.tolist()), **terms)
