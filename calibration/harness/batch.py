"""The index tensors of one step over a ragged KV pool."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple, Self

import torch
from torch import Tensor

from calibration.harness.shapes import BatchShape


class Request(NamedTuple):
    tokens: int
    context: int
    slot: int  # where its first token's KV lies in the pool; the others follow it


@dataclass
class Segment:
    """The decodes of a step, or its prefills, as one attention call sees them.

    A request's keys start at the first that its window reaches.
    """

    rows: slice  # of the step's tokens
    spans: list[tuple[int, int, int]]  # queries, first key and number of keys, by request
    cu_seq_q: Tensor
    cu_seq_k: Tensor
    seqused_k: Tensor
    max_q: int
    max_k: int
    window: int
    masks: dict[tuple[int, int], Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, requests: Sequence[Request], row: int, window: int, device: torch.device) -> Self:
        spans = []
        for tokens, context, slot in requests:
            hidden = max(0, context + 1 - window) if window else 0
            spans.append((tokens, slot + hidden, context + tokens - hidden))
        queries, starts, keys = zip(*spans, strict=True)

        def int32(values: Iterable[int]) -> Tensor:
            return torch.tensor(list(values), dtype=torch.int32, device=device)

        return cls(
            rows=slice(row, row + sum(queries)),
            spans=spans,
            cu_seq_q=int32(accumulate(queries, initial=0)),
            cu_seq_k=int32([*starts, starts[-1] + keys[-1]]),
            seqused_k=int32(keys),
            max_q=max(queries),
            max_k=max(keys),
            window=window,
        )


class PackedBatch:
    """Decodes must come first. `rows` is the number of tokens after padding."""

    def __init__(
        self, requests: Sequence[Request], rows: int, windows: Iterable[int], device: torch.device
    ) -> None:
        positions = [torch.arange(r.context, r.context + r.tokens) for r in requests]
        slots = [position + r.slot for position, r in zip(positions, requests, strict=True)]
        ends = list(accumulate(request.tokens for request in requests))
        self.tokens, self.rows = ends[-1], rows
        self.positions = torch.cat([*positions, torch.zeros(rows - ends[-1]).long()]).to(device)
        self.slots = torch.cat(slots).to(device)
        self.sampled = torch.tensor(ends, device=device) - 1

        # The flash kernel packs GQA and splits KV only when every query has length one, and
        # there are fewer KV heads than query heads.
        decodes = sum(request.tokens == 1 for request in requests)
        parts = [(requests[:decodes], 0), (requests[decodes:], decodes)]
        self.segments = {
            window: [Segment.of(part, row, window, device) for part, row in parts if part]
            for window in windows
        }


def packed(shape: BatchShape) -> list[Request]:
    """Lay the requests end to end in the pool, decodes first."""
    requests, slot = [], 0
    for tokens, context in sorted(shape.requests(), key=lambda request: request[0] > 1):
        requests.append(Request(tokens, context, slot))
        slot += context + tokens
    return requests
