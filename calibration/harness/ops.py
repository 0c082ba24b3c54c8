"""The operations between the large matrix products, each with a plain and a fast form."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

NORM_EPSILON = 1e-5
FP8_MAX = 448.0


def add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    residual = residual + x
    return rms_norm(residual, weight.shape, weight, NORM_EPSILON), residual


def rope(qkv: Tensor, turn: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """Rotate queries and keys. Takes [tokens, all heads, dim]; returns q, and KV as pool rows."""
    cos, sin = turn.unsqueeze(1).chunk(2, -1)

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)

    k, v = qkv[:, heads:].chunk(2, 1)
    return rotate(qkv[:, :heads]), torch.stack((rotate(k), v), 1)


def activate(x: Tensor, gated: bool) -> Tensor:
    if not gated:
        return silu(x)
    gate, up = x.chunk(2, -1)
    return silu(gate) * up


def combine(outputs: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Sum each token's `rows` of the experts' outputs, weighted."""
    return (outputs[rows] * weights.unsqueeze(-1)).sum(1)


def to_fp8(x: Tensor) -> Tensor:
    return x.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)


@dataclass(frozen=True)
class Elementwise:
    add_norm: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] = add_norm
    rope: Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]] = rope
    activate: Callable[[Tensor, bool], Tensor] = activate
    combine: Callable[[Tensor, Tensor, Tensor], Tensor] = combine
    to_fp8: Callable[[Tensor], Tensor] = to_fp8

    def fused(self) -> "Elementwise":
        """Each operation compiled into one kernel, as an engine's are."""
        # Every width, and a batch of one, compiles apart. Past the limit, they would not at all.
        torch._dynamo.config.recompile_limit = 64
        return Elementwise(*(_compiled(getattr(self, field.name)) for field in fields(self)))


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = torch.compile(function, fullgraph=True, dynamic=False)

    def call(*arguments: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.ndim > 1:
                torch._dynamo.maybe_mark_dynamic(argument, 0)  # only the token count varies
        return compiled(*arguments)

    return call


# Rows sorted by expert, weights of [experts, out, in], and the row at which each expert ends.
GroupedLinear = Callable[[Tensor, Tensor, Tensor], Tensor]


def grouped_mm(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return torch._grouped_mm(x, weights.transpose(1, 2), offs=ends)


def expert_loop(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Reads `ends` on the host, so it cannot be part of a CUDA graph."""
    parts = x.tensor_split(ends[:-1].tolist())
    return torch.cat([part @ weight.T for part, weight in zip(parts, weights, strict=True)])


def sample(logits: Tensor) -> Tensor:
    """Draw at temperature 1 without waiting for the host, by an exponential race.

    An engine applies top-p in a kernel that PyTorch lacks, and whose time the fit adds.
    """
    chances = logits.softmax(-1, dtype=torch.float32)
    return chances.div_(torch.empty_like(chances).exponential_()).argmax(-1)
