"""The shape of a step: how many tokens each request computes, after how many cached ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

LARGEST_GRAPH = 512


class Requests(NamedTuple):
    number: int
    tokens: int  # computed in this step; one makes a decode
    context: int  # computed before it


@dataclass(frozen=True)
class Shape:
    groups: tuple[Requests, ...]

    def __str__(self) -> str:
        return " ".join(f"{number}x{tokens}@{context}" for number, tokens, context in self.groups)

    def requests(self) -> Iterator[tuple[int, int]]:
        """Each request's tokens and context."""
        for number, tokens, context in self.groups:
            yield from [(tokens, context)] * number

    @property
    def tokens(self) -> int:
        return sum(group.number * group.tokens for group in self.groups)

    @property
    def sequences(self) -> int:
        return sum(group.number for group in self.groups)

    @property
    def decodes(self) -> int:
        return sum(group.number for group in self.groups if group.tokens == 1)

    @property
    def longest(self) -> int:
        return max(group.tokens + group.context for group in self.groups)

    def kv_tokens(self, window: int = 0) -> int:
        return sum(number * min(context, window or context) for number, _, context in self.groups)

    def pairs(self, window: int = 0) -> float:
        """Query-key pairs of the prefills."""
        total = 0.0
        for number, tokens, context in self.groups:
            filling = min(max(0, window - context), tokens) if window else tokens
            if tokens > 1:
                total += number * (filling * (context + filling / 2) + (tokens - filling) * window)
        return total


def padded(tokens: int) -> int:
    """The size of the CUDA graph in which vLLM would run this many tokens."""
    if tokens > LARGEST_GRAPH or tokens <= 2:
        return tokens
    multiple = 4 if tokens <= 4 else 8 if tokens <= 256 else 16
    return -(-tokens // multiple) * multiple
