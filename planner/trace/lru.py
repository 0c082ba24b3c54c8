"""The hit rate of a prefix cache of every size, in one pass over the trace.

The cache is one pool that sees every request in order, and evicts what was used least recently,
a prompt's end before its start. Outputs and unshared tokens take room too. A block is a hit if its
stack distance, the tokens ahead of it in that order, leaves room for it.
"""

import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np

from planner.trace.trace import Ints, Trace

MAX_REQUESTS = 100_000
GROUP = 256  # requests whose tokens are also summed together
SMALLEST = 2**14


@dataclass(frozen=True)
class HitCurve:
    """Runs of blocks that were found again, each at a stack distance in tokens."""

    distance: Ints
    blocks: Ints
    tokens_per_block: int
    prompt_tokens: int
    requests: int  # how many it covers, from the trace's first

    @classmethod
    def of(cls, trace: Trace) -> Self | None:
        """None unless the trace has shared prefixes."""
        if not (prefixes := trace.prefixes):
            return None
        span, prompt = prefixes.tokens_per_hash, trace.prompt_tokens[:MAX_REQUESTS].astype(np.int64)
        size = len(prompt)
        starts = prefixes.offsets[:size]
        ends = starts + np.minimum(prefixes.counts[:size], prompt // span)
        last_user = np.full(prefixes.ids[: ends[-1]].max(initial=0) + 1, -1, np.int32)
        held = [0] * size  # the tokens that each request was the last to use
        groups = [0] * (size // GROUP + 1)
        runs: list[tuple[int, int]] = []
        tokens = (prompt + trace.output_tokens[:size]).tolist()
        for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
            ids = prefixes.ids[start:end]
            users = last_user[ids]
            last_user[ids] = row
            edges = [0, *((users[1:] != users[:-1]).nonzero()[0] + 1).tolist(), len(ids)]
            # Deepest first: its user is the oldest, so that taking it moves no other run.
            for stop, first in itertools.pairwise(reversed(edges)):
                if stop > first and (user := int(users[first])) >= 0:
                    group = user // GROUP + 1
                    ahead = sum(held[user + 1 : min(group * GROUP, row)])
                    runs.append((ahead + sum(groups[group : row // GROUP + 1]), stop - first))
                    held[user] -= (stop - first) * span
                    groups[user // GROUP] -= (stop - first) * span
            held[row] = tokens[row]
            groups[row // GROUP] += tokens[row]
        distance, blocks = np.array(runs, np.int64).reshape(-1, 2).T
        return cls(distance, blocks, span, int(prompt.sum()), size)

    @property
    def enough_tokens(self) -> int:
        """The smallest cache that gets every hit."""
        return int((self.distance + self.blocks * self.tokens_per_block).max(initial=0))

    def hit_rate(self, cache_tokens: int) -> float:
        """The share of prompt tokens that a cache of that size would hit."""
        fitting = ((cache_tokens - self.distance) // self.tokens_per_block).clip(0, self.blocks)
        return int(fitting.sum()) * self.tokens_per_block / self.prompt_tokens

    def doubling_sizes(self) -> list[int]:
        """Powers of two, up to the first that gets every hit."""
        sizes = [SMALLEST]
        while sizes[-1] < self.enough_tokens:
            sizes.append(2 * sizes[-1])
        return sizes
