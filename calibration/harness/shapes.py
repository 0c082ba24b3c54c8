"""The shape of a step: how many tokens each request computes, after how many cached ones."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from planner.cost.work import NO_WORK, Work, add, request_work


class Requests(NamedTuple):
    number: int
    tokens: int  # computed in this step; one makes a decode
    context: int  # computed before it


@dataclass(frozen=True)
class BatchShape:
    groups: tuple[Requests, ...]

    @classmethod
    def of(cls, requests: Iterable[Sequence[int]]) -> Self:
        """From each request's tokens and context."""
        alike = Counter(map(tuple, requests))
        return cls(tuple(Requests(number, *request) for request, number in sorted(alike.items())))

    def __str__(self) -> str:
        return " ".join(f"{number}x{tokens}@{context}" for number, tokens, context in self.groups)

    def requests(self) -> Iterator[tuple[int, int]]:
        """Each request's tokens and context."""
        for number, tokens, context in self.groups:
            yield from [(tokens, context)] * number

    def work(self, window: int = 0) -> Work:
        total = NO_WORK
        for number, tokens, context in self.groups:
            each = request_work(tokens, context, window, drafts=0)
            total = add(total, Work(*(number * amount for amount in each)))
        return total

    @property
    def tokens(self) -> int:
        return int(self.work().tokens)

    @property
    def sequences(self) -> int:
        return int(self.work().sequences)

    @property
    def decodes(self) -> int:
        return self.sequences - int(self.work().prefills)

    @property
    def longest(self) -> int:
        return max(group.tokens + group.context for group in self.groups)

    def kv_tokens(self, window: int = 0) -> int:
        work = self.work(window)
        return int(work.window_kv_tokens if window else work.kv_tokens)

    def pairs(self, window: int = 0) -> float:
        """Query-key pairs of the prefills."""
        work = self.work(window)
        return float(work.window_pairs if window else work.pairs)
