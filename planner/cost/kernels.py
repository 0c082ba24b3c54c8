"""Fitted kernel times of one GPU, and the features that both the fit and its users compute.

A kernel's time is a sum of features, each times a non-negative coefficient. Tiling makes the
coefficients jump with the number of tokens, so they are tabulated over it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from planner.cost.step import MAX_CURVE, MAX_TERM_MS, Floats
from planner.errors import InputError, check_range

Size: TypeAlias = Any  # a number, or an array of them
Features: TypeAlias = Mapping[str, Size]


def gemm(n: Size, k: Size) -> Features:
    """A matrix of n output by k input features."""
    return {"fixed": 1, "weights": n * k, "outputs": n, "inputs": k}


def decode_attention(
    sequences: Size, kv_tokens: Size, heads: Size, kv_heads: Size, head_dim: Size
) -> Features:
    return {
        "fixed": 1,
        "sequence_heads": sequences * kv_heads,
        "queries": sequences * heads * head_dim,
        "kv_elements": kv_tokens * kv_heads * head_dim,
        "kv_heads": kv_tokens * kv_heads,
        "products": kv_tokens * heads * head_dim,
    }


def prefill_attention(tokens: Size, pairs: Size, heads: Size, head_dim: Size) -> Features:
    return {
        "fixed": 1,
        "queries": tokens * heads * head_dim,
        "products": pairs * heads * head_dim,
        "scores": pairs * heads,
    }


def touched_share(tokens: Size, experts: Size, top_k: Size) -> Size:
    """The share of experts that get a token, if each token picks its own at random."""
    return 1 - (1 - top_k / experts) ** tokens


def reached_share(groups: int, top_k: int) -> float:
    """The share of equal groups of experts that one token's choices fall into."""
    return 1 - (1 - 1 / groups) ** top_k


def moe(tokens: Size, experts: Size, top_k: Size, n: Size, k: Size) -> Features:
    """Experts of width n on a hidden size of k."""
    routed = tokens * top_k
    return expert_work(touched_share(tokens, experts, top_k) * experts, routed, routed, n, k)


def expert_work(touched: Size, routed: Size, handled: Size, n: Size, k: Size) -> Features:
    """One GPU reads `touched` experts, passes `routed` tokens through, and sorts `handled`."""
    return {
        "fixed": 1,
        "weights": touched * n * k,
        "products": routed * n * k,
        "activations": handled * k,
    }


def all_reduce() -> Features:
    """Tabulated over the bytes of the message, which is all that matters."""
    return {"fixed": 1}


@dataclass(frozen=True)
class KernelTable:
    """Milliseconds per unit of each feature, at each knot."""

    knots: tuple[int, ...]
    terms: dict[str, tuple[float, ...]]

    def __post_init__(self) -> None:
        rising = all(a < b for a, b in pairwise((0, *self.knots, MAX_CURVE)))
        lengths = {len(coefficients) for coefficients in self.terms.values()}
        if not (self.knots and rising and lengths == {len(self.knots)}):
            raise InputError("A kernel table needs rising knots, and each term at every knot.")
        for name, coefficients in self.terms.items():
            for coefficient in coefficients:
                check_range(name, coefficient, 0, MAX_TERM_MS)

    def at_knots(self, features: Features) -> Floats:
        known = (np.multiply(c, features.get(name, 0)) for name, c in self.terms.items())
        return sum(known, np.zeros(len(self.knots)))

    def ms(self, size: Size, features: Features) -> Floats:
        """Interpolated between knots, and proportional to size beyond the last."""
        inside = np.interp(size, self.knots, self.at_knots(features))
        result: Floats = inside * np.maximum(1, np.divide(size, self.knots[-1]))
        return result


@dataclass(frozen=True)
class KernelCosts:
    """Tables keyed by operation and precision, such as `gemm/fp8`, or `all_reduce/<TP>`."""

    tables: dict[str, KernelTable]

    def all_reduce_ms(self, tp: int, message_bytes: Size) -> Floats:
        if tp == 1:
            return np.zeros(np.shape(message_bytes))
        # Powers of two up to 8 are measured. Any other ring takes the next one's time.
        table = self.tables[f"all_reduce/{min(8, 1 << (tp - 1).bit_length())}"]
        return table.ms(message_bytes, all_reduce())
