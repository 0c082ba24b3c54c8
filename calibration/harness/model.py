"""A decoder with random weights. Linear layers see all tokens together; attention is by request."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

from calibration.harness import attention, ops
from calibration.harness.batch import PackedBatch, Request
from calibration.harness.grid import Limits
from calibration.harness.layout import Kind, Layout
from planner.catalog.mlps import DenseMlp, Experts
from planner.catalog.ops import Gemm
from planner.catalog.sublayer import Sublayer

ROPE_BASE = 10_000.0
_DISTINCT_VALUES = 1_000_003  # a prime, so that no two rows of a matrix are alike


@dataclass
class Kernels:
    """What runs each operation. The self-checks put fast forms in place of these."""

    attend: attention.Attend = attention.per_request
    elementwise: ops.Elementwise = ops.Elementwise()
    grouped: ops.GroupedLinear = ops.expert_loop


@dataclass(frozen=True)
class Builder:
    layout: Layout
    kernels: Kernels
    device: torch.device
    dtype: torch.dtype

    def random(self, *shape: int, deviation: float = 1.0) -> Tensor:
        """Zeros would draw less power and run faster. A repeated block is quick to make."""
        flat = torch.empty(math.prod(shape), dtype=self.dtype, device=self.device)
        block = flat[:_DISTINCT_VALUES].normal_(0, deviation)
        copies, rest = divmod(len(flat), len(block))
        flat[len(block) : copies * len(block)].view(copies - 1, len(block)).copy_(block)
        flat[copies * len(block) :].copy_(block[:rest])
        return flat.view(shape)

    def matrix(self, *shape: int) -> Tensor:
        return self.random(*shape, deviation=shape[-1] ** -0.5)

    def norm(self) -> Tensor:
        return 1 + self.random(self.layout.model.hidden, deviation=0.1)


class Linear:
    def __init__(self, build: Builder, gemm: Gemm) -> None:
        self.kernels, n, k = build.kernels, gemm.n, gemm.k
        self.fp8 = gemm.precision.quantization == "fp8"
        self.weight = ops.to_fp8(build.random(n, k)) if self.fp8 else build.matrix(n, k)
        self.scales = [torch.tensor(scale, device=build.device) for scale in (1.0, k**-0.5)]

    def __call__(self, x: Tensor) -> Tensor:
        if not self.fp8:
            return linear(x, self.weight)
        x_scale, weight_scale = self.scales
        small = self.kernels.elementwise.to_fp8(x)
        return torch._scaled_mm(small, self.weight.T, x_scale, weight_scale, out_dtype=x.dtype)


def _linears(build: Builder, half: Sublayer) -> list[Linear]:
    return [Linear(build, op) for op in half.ops(build.layout.shard) if isinstance(op, Gemm)]


class Mlp:
    def __init__(self, build: Builder, mlp: DenseMlp) -> None:
        self.kernels, self.gated = build.kernels, mlp.gated
        self.up, self.down = _linears(build, mlp)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.kernels.elementwise.activate(self.up(x), self.gated))


class Moe:
    """Each rank holds a slice of every expert. No shape depends on the routing."""

    def __init__(self, build: Builder, experts: Experts) -> None:
        moe = experts.routed(build.layout.shard)
        self.kernels, self.gated, self.top_k = build.kernels, moe.gated, moe.top_k
        self.router = build.matrix(moe.experts, moe.hidden)
        self.up = build.matrix(moe.experts, moe.up_width, moe.hidden)
        self.down = build.matrix(moe.experts, moe.hidden, moe.intermediate)
        self.shared = Mlp(build, experts.shared) if experts.shared else None
        self.experts = torch.arange(moe.experts, device=build.device)

    def __call__(self, x: Tensor, affinity: Tensor) -> Tensor:
        routed = self.routed(x, linear(x, self.router), affinity)
        return routed + self.shared(x) if self.shared else routed

    def routed(self, x: Tensor, scores: Tensor, affinity: Tensor) -> Tensor:
        """`affinity` chooses a token's experts, and the router's `scores` only weigh them.

        Random weights soon make a prompt's hidden states alike, so the router would send them all
        to the same few experts.
        """
        grouped, elementwise = self.kernels.grouped, self.kernels.elementwise
        chosen = affinity.topk(self.top_k, sorted=False).indices
        experts, order = chosen.flatten().sort()
        ends = torch.searchsorted(experts, self.experts, right=True, out_int32=True)
        hidden = grouped(x.index_select(0, order // self.top_k), self.up, ends)
        outputs = grouped(elementwise.activate(hidden, self.gated), self.down, ends)
        rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
        weights = scores.gather(1, chosen).softmax(-1)
        return elementwise.combine(outputs, rows.view_as(chosen), weights)


class Layer:
    def __init__(self, build: Builder, kind: Kind, kv_tokens: int) -> None:
        self.kind, self.attention, self.kernels = kind, kind.attention, build.kernels
        self.attention_norm, self.mlp_norm = build.norm(), build.norm()
        self.qkv, self.out = _linears(build, kind.mixer)
        self.mlp = Moe(build, kind.mlp) if isinstance(kind.mlp, Experts) else Mlp(build, kind.mlp)
        # Each layer has its own pool. A shared one would sit in L2.
        self.pool = build.random(kv_tokens, 2, self.attention.kv_heads, self.attention.head_dim)

    def __call__(
        self, x: Tensor, residual: Tensor, turn: Tensor, affinity: Tensor, batch: PackedBatch
    ) -> tuple[Tensor, Tensor]:
        elementwise = self.kernels.elementwise
        x, residual = elementwise.add_norm(x, residual, self.attention_norm)
        qkv = self.qkv(x).view(batch.rows, -1, self.attention.head_dim)
        q, kv = elementwise.rope(qkv, turn, self.attention.heads)
        x = self.out(self.attend(q, kv, batch).flatten(1))
        x, residual = elementwise.add_norm(x, residual, self.mlp_norm)
        return self.mlp(x, affinity) if isinstance(self.mlp, Moe) else self.mlp(x), residual

    def attend(self, q: Tensor, kv: Tensor, batch: PackedBatch) -> Tensor:
        """With the write to the cache and the copies, which are PyTorch's own too."""
        self.pool.index_copy_(0, batch.slots, kv[: batch.tokens])
        segments = batch.segments[self.attention.window]
        parts = [self.kernels.attend(q[segment.rows], self.pool, segment) for segment in segments]
        if batch.rows > batch.tokens:
            parts.append(q[batch.tokens :])  # padding, whose values nobody reads
        return torch.cat(parts) if len(parts) > 1 else parts[0]


class Transformer:
    """One rank's shard, without its all-reduces."""

    def __init__(self, build: Builder, layers: Counter[Kind], limits: Limits) -> None:
        self.build = build
        self.layers = [Layer(build, kind, limits.kv_tokens) for kind in layers.elements()]
        self.norm = build.norm()
        self.head = build.matrix(build.layout.vocab, build.layout.model.hidden)  # embeds, too
        experts = build.layout.model.experts  # a random score for each token id and expert
        self.affinity = build.random(build.layout.vocab, experts.count if experts else 1)
        dims = {kind.attention.head_dim for kind in layers}
        self.turns = {dim: _turns(build, dim, limits.length) for dim in dims}

    def batch(self, requests: Sequence[Request], rows: int) -> PackedBatch:
        windows = {layer.attention.window for layer in self.layers}
        return PackedBatch(requests, rows, windows, self.build.device)

    def step(self, ids: Tensor, batch: PackedBatch) -> Tensor:
        return self.sample(self.logits(ids, batch))

    def sample(self, logits: Tensor) -> Tensor:
        """One token for each request."""
        tp = self.build.layout.tp
        return ops.sample(logits.repeat(1, tp) if tp > 1 else logits)

    def logits(self, ids: Tensor, batch: PackedBatch) -> Tensor:
        """Of each request's last token only."""
        x, residual = self.through(self.layers, embedding(ids, self.head), ids, batch)
        x, _ = self.build.kernels.elementwise.add_norm(x, residual, self.norm)
        return linear(x.index_select(0, batch.sampled), self.head)

    def through(
        self, layers: Iterable[Layer], x: Tensor, ids: Tensor, batch: PackedBatch
    ) -> tuple[Tensor, Tensor]:
        turns = {dim: table.index_select(0, batch.positions) for dim, table in self.turns.items()}
        residual, affinity = torch.zeros_like(x), embedding(ids, self.affinity)
        for layer in layers:
            x, residual = layer(x, residual, turns[layer.attention.head_dim], affinity, batch)
        return x, residual


def _turns(build: Builder, dim: int, length: int) -> Tensor:
    """Cosines, then sines, of RoPE's angles at each position."""
    frequencies = ROPE_BASE ** -(torch.arange(0, dim, 2, device=build.device) / dim)
    angles = torch.outer(torch.arange(length, device=build.device).float(), frequencies)
    return torch.cat((angles.cos(), angles.sin()), -1).to(build.dtype)
