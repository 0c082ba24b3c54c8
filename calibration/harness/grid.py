"""An endless, repeatable sequence of shapes, any prefix of which is spread over the space."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, cycle

from calibration.harness.shapes import BatchShape, Requests

# Multiples of an irrational number fill the unit interval evenly, wherever they stop.
_STRIDES = [prime**0.5 % 1 for prime in (2, 3, 5, 7, 11, 13)]
# Contexts in one batch, as multiples of their mean.
_RAGGED = (1.0, 0.5, 1.5, 0.25, 1.75, 0.75, 1.25)
_SHORTEST_CONTEXT = 16
CORNERS = 4


@dataclass(frozen=True)
class Limits:
    tokens: int  # in a step
    sequences: int
    length: int  # of one request
    kv_tokens: int  # in the pool

    def admit(self, shape: BatchShape) -> bool:
        return (
            0 < shape.tokens <= self.tokens
            and shape.sequences <= self.sequences
            and shape.longest <= self.length
            and shape.kv_tokens() + shape.tokens <= self.kv_tokens
        )


def grid(limits: Limits) -> Iterator[BatchShape]:
    """The corners, then decode, prefill, mixed and edge steps in turn."""
    most = min(limits.sequences, limits.tokens)
    yield _step(limits, 1, 0, (0.3, 0, 0))
    yield _step(limits, most, 0, (1, 0, 0))
    yield _step(limits, 0, limits.tokens, (0, 0, 0))
    yield _step(limits, most // 2, limits.tokens - most // 2, (0.8, 0, 0.7))

    edges = cycle(_edges(limits.tokens))
    for index in count(1):
        size, share, side, *rest = (index * stride % 1 for stride in _STRIDES)
        yield _step(limits, _between(1, most, size), 0, rest)
        # The root favours large steps, where a loaded server spends its time.
        yield _step(limits, 0, _between(2, limits.tokens, size**0.6), rest)
        tokens = _between(3, limits.tokens, side**0.6)
        decodes = _between(1, min(most - 1, tokens - 2), share**0.6)
        yield _step(limits, decodes, tokens - decodes, rest)
        tokens = next(edges)
        decodes = tokens if tokens <= most and side < 0.5 else min(most - 1, int(tokens * share))
        yield _step(limits, decodes, tokens - decodes, rest)


def interleaved(first: Iterable[BatchShape], second: Iterable[BatchShape]) -> Iterator[BatchShape]:
    """Take from each in turn, for as long as `first` lasts."""
    others = iter(second)
    for shape in first:
        yield shape
        if other := next(others, None):
            yield other


def ragged_decodes(number: int, mean_context: int, longest: int) -> list[Requests]:
    """Decodes at different contexts, which average at most `mean_context`."""
    spread = min(mean_context, longest - mean_context)
    each, extra = divmod(number, len(_RAGGED))
    groups = []
    for index, multiple in enumerate(_RAGGED):
        context = int(mean_context + (multiple - 1) * spread)
        groups.append(Requests(each + 1 if index < extra else each, 1, max(1, context)))
    return [group for group in groups if group.number]


def _between(low: int, high: int, fraction: float) -> int:
    """Evenly on a log scale."""
    return max(0, high) if high <= low else round(low * float((high / low) ** fraction))


def _edges(most: int) -> list[int]:
    """Both sides of the sizes at which GEMM tiles and CUDA graphs change, largest jumps first."""
    sizes = (128, 256, 512, 64, 1024, 32, 2048, 384, 16, 4096, 192, 768, 8, 8192)
    return [size + past for size in sizes if size < most for past in (0, 1)] or [most]


def _step(limits: Limits, decodes: int, prefill: int, fractions: Sequence[float]) -> BatchShape:
    """Spread `prefill` tokens over requests, and give everyone contexts that fit in the pool."""
    depth, split, cached = fractions
    room = limits.kv_tokens - decodes - prefill
    groups = []
    if prefill:
        wanted = _between(1, 16, max(0, 2 * split - 1))  # half of the steps hold one prompt
        needed = -(-prefill // limits.length)
        prompts = min(max(min(wanted, prefill // 2), needed, 1), limits.sequences - decodes)
        chunk = min(prefill // max(1, prompts), limits.length)
        first = min(prefill - chunk * (prompts - 1), limits.length)
        deepest = min(limits.length - first, room // 2 if decodes else room)
        context = _between(_SHORTEST_CONTEXT, deepest, (cached - 0.4) / 0.6) if cached > 0.4 else 0
        groups = [Requests(min(1, prompts), first, context), Requests(prompts - 1, chunk, 0)]
        room -= context
    if decodes:
        deepest = min(limits.length - 1, room // decodes)
        mean = _between(_SHORTEST_CONTEXT, deepest, depth**0.6)
        groups += ragged_decodes(decodes, mean, limits.length - 1)
    return BatchShape(tuple(sorted((g for g in groups if g.number > 0), key=lambda g: g.tokens)))
