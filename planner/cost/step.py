"""The one form of step cost that profiles fit and the engine evaluates."""

from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from planner.errors import InputError, check_range

Floats = NDArray[np.float64]

MAX_TERM_MS = 1_000_000
MAX_CURVE = 10**12


class Work(NamedTuple):
    """What a step computes, summed over its requests. Each field is a number or an array.

    A request that computes n tokens after c earlier ones reads c KV tokens. It is a prefill if
    n > 1, and then attends over n × (c + n / 2) query-key pairs. The `window_` fields count the
    same within a sliding window.
    """

    tokens: ArrayLike
    sequences: ArrayLike
    kv_tokens: ArrayLike
    pairs: ArrayLike
    window_kv_tokens: ArrayLike = 0
    window_pairs: ArrayLike = 0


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

    def gpu_ms(self, work: Work) -> Floats:
        """GPU time, for `work.tokens` already padded."""
        tokens, sequences, kv_tokens, pairs, window_kv, window_pairs = map(np.asarray, work)
        total: Floats = (
            self.curve(tokens)
            + self.sequence_ms * sequences
            + self.kv_token_ms * kv_tokens
            + self.pair_ms * pairs
            + self.prefill_ms * (tokens > sequences)
            + self.window_kv_token_ms * window_kv
            + self.window_pair_ms * window_pairs
        )
        return total

    def step_ms(self, work: Work, overlap: bool) -> Floats:
        """GPU and host time together, as the engine charges them."""
        gpu = self.gpu_ms(work)
        host = self.host_ms + self.host_sequence_ms * np.asarray(work.sequences)
        total: Floats = np.maximum(gpu, host) if overlap else gpu + host
        return total

    def scaled(self, factor: float) -> Self:
        """The same cost with every time multiplied."""
        terms = {name: getattr(self, name) * factor for name in TERMS}
        return replace(self, curve_ms=tuple(ms * factor for ms in self.curve_ms), **terms)


TERMS = tuple(field.name for field in fields(StepCost) if field.type is float)


def continued(x: ArrayLike, xs: ArrayLike, ys: ArrayLike) -> Floats:
    """Interpolate linearly, and continue along the last segment."""
    x, xs, ys = (np.asarray(values, float) for values in (x, xs, ys))
    slope = (ys[-1] - ys[-2]) / (xs[-1] - xs[-2])
    result: Floats = np.interp(x, xs, ys) + slope * np.maximum(x - xs[-1], 0)
    return result
