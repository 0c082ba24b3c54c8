"""The one form of step cost that profiles fit and the engine evaluates."""

from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from planner.cost.work import Rates, Work, gpu_time, host_time, launch_time
from planner.errors import InputError, check_range

Floats = NDArray[np.float64]

MAX_TERM_MS = 1_000_000
MAX_CURVE = 10**12


def plain_work(
    tokens: ArrayLike,
    sequences: ArrayLike,
    kv_tokens: ArrayLike,
    pairs: ArrayLike,
    window_kv_tokens: ArrayLike = 0,
    window_pairs: ArrayLike = 0,
) -> Work:
    """Steps known only by their sums, and without drafts: any extra token means a prefill."""
    prefills = np.where(np.greater(tokens, sequences), 1, 0)
    sums = tokens, sequences, prefills, sequences, kv_tokens, pairs, window_kv_tokens, window_pairs
    return Work(*map(np.asarray, sums))


@dataclass(frozen=True)
class StepCost:
    """Milliseconds for one step of one replica.

    GPU time is a piecewise-linear curve in batched tokens, continued along its last segment,
    plus a term for each other field of `Work`, plus `prefill_ms` if the step holds a prefill.
    """

    curve_tokens: tuple[int, ...]
    curve_ms: tuple[float, ...]
    sequence_ms: float = 0.0
    kv_token_ms: float = 0.0
    pair_ms: float = 0.0
    prefill_ms: float = 0.0
    window_kv_token_ms: float = 0.0
    window_pair_ms: float = 0.0
    # The host's work adds to a synchronous step, and hides behind an asynchronous one.
    host_ms: float = 0.0
    host_sequence_ms: float = 0.0
    # HTTP, tokenizing and streaming delay each request without occupying the engine.
    frontend_ms: float = 0.0
    frontend_token_ms: float = 0.0  # per prompt token
    frontend_sequence_ms: float = 0.0  # per sequence in the batch, whose tokens stream together
    graph_padding: bool = False  # whether batches are padded to vLLM's CUDA-graph sizes
    # With data-parallel ranks, what they do together: the routed experts and the traffic to them.
    # It is tabulated at `curve_tokens`, by the sum of their tokens, and adds to the slowest rank.
    shared_ms: tuple[float, ...] = ()
    # The least that a step with a prefill takes, if it has over `graphed_tokens`.
    launch_ms: float = 0.0
    graphed_tokens: int = 0

    def __post_init__(self) -> None:
        for name in TERMS:
            check_range(name, getattr(self, name), 0, MAX_TERM_MS)
        for name in ("curve_tokens", "curve_ms"):
            for value in getattr(self, name):
                check_range(name, value, 0, MAX_CURVE)
        if (
            not 2 <= len(self.curve_tokens) == len(self.curve_ms)
            or any(a >= b for a, b in pairwise(self.curve_tokens))
            or any(a > b for a, b in pairwise(self.curve_ms))
        ):
            raise InputError("A step cost needs a rising curve of at least two points.")

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `--step-cost`, such as `base_ms=5,token_ms=0.02,context_ms=0.00004`."""
        terms = {"base_ms": 0.0, "token_ms": 0.0, "context_ms": 0.0}
        for part in text.split(","):
            name, _, value = (word.strip() for word in part.partition("="))
            try:
                terms[name] += float(value)
            except (KeyError, ValueError):
                raise InputError(
                    f"Cannot read {part!r} in --step-cost. "
                    "Write it as base_ms=5,token_ms=0.02,context_ms=0.00004."
                ) from None
            check_range(f"--step-cost {name}", terms[name], 0, MAX_TERM_MS)
        base, token, context = terms.values()
        if base + token < 1e-6:
            raise InputError("--step-cost makes a step take no time. Set base_ms or token_ms.")
        return cls((0, 1), (base, base + token), kv_token_ms=context)

    def curve(self, tokens: ArrayLike) -> Floats:
        return continued(tokens, self.curve_tokens, self.curve_ms)

    def shared(self, tokens: ArrayLike) -> Floats:
        return continued(tokens, self.curve_tokens, self.shared_ms or np.zeros(len(self.curve_ms)))

    def rates(self, per_ms: float = 1) -> Rates:
        times = (getattr(self, f"{name}_ms") * per_ms for name in Rates._fields[:-1])
        return Rates._make((*times, float(self.graphed_tokens)))

    def gpu_ms(self, work: Work) -> Floats:
        """GPU time, for `work.tokens` already padded."""
        total: Floats = gpu_time(self.curve(work.tokens), self.rates(), work)
        return total

    def step_ms(self, work: Work, overlap: bool) -> Floats:
        """GPU and host time together, as the engine charges them."""
        gpu = np.maximum(self.gpu_ms(work), launch_time(self.rates(), work))
        host = host_time(self.rates(), work)
        total: Floats = np.maximum(gpu, host) if overlap else gpu + host
        return total

    def scaled(self, factor: float) -> Self:
        """The same cost with every time multiplied."""
        terms = {name: getattr(self, name) * factor for name in TERMS}
        curve, shared = (tuple(ms * factor for ms in c) for c in (self.curve_ms, self.shared_ms))
        return replace(self, curve_ms=curve, shared_ms=shared, **terms)


TERMS = tuple(field.name for field in fields(StepCost) if field.type is float)
GPU_TERMS = tuple(name for name in TERMS if not name.startswith(("host_", "frontend_")))


def continued(x: ArrayLike, xs: ArrayLike, ys: ArrayLike) -> Floats:
    """Interpolate linearly, and continue along the last segment."""
    x, xs, ys = (np.asarray(values, float) for values in (x, xs, ys))
    slope = (ys[-1] - ys[-2]) / (xs[-1] - xs[-2])
    result: Floats = np.interp(x, xs, ys) + slope * np.maximum(x - xs[-1], 0)
    return result
