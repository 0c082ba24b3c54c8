"""What a step computes, summed over its requests."""

from typing import NamedTuple

from planner.simulator.jit import kernel


class Shape(NamedTuple):
    """One step's `planner.cost.step.Work`."""

    tokens: int
    sequences: int
    kv_tokens: int
    pairs: float
    window_kv_tokens: int
    window_pairs: float


NOTHING = Shape(0, 0, 0, 0.0, 0, 0.0)


@kernel
def chunk_shape(tokens: int, before: int, window: int) -> Shape:
    """One request that computes `tokens` after `before` earlier ones."""
    pairs = window_pairs = 0.0
    if tokens > 1:
        pairs = tokens * (before + tokens / 2)
        filling = max(0, min(tokens, window - before))
        window_pairs = filling * (before + filling / 2) + (tokens - filling) * window
    return Shape(tokens, 1, before, pairs, min(before, window), window_pairs)


@kernel
def plus(a: Shape, b: Shape) -> Shape:
    return Shape(a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3], a[4] + b[4], a[5] + b[5])
