"""The least that attention and recurrent layers can take: their reads, or their arithmetic."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from planner.catalog.ops import (
    AttentionOp,
    IndexerOp,
    LatentAttentionOp,
    Op,
    ScanOp,
    SparseAttentionOp,
)

FULL, WINDOWED = ("kv_token_ms", "pair_ms"), ("window_kv_token_ms", "window_pair_ms")


class Peak(NamedTuple):
    """Milliseconds at a GPU's peak rates."""

    byte: float
    kv_element: float
    flop: float


def least_terms(
    ops: Iterable[tuple[Op, int]], peak: Peak, window: int, drafts: int = 0
) -> dict[str, float]:
    least: dict[str, float] = defaultdict(float)
    for op, layers in ops:
        for term, ms in _least(op, peak, window, drafts).items():
            least[term] += layers * ms
    return least


def sparse_keys(op: SparseAttentionOp, window: int) -> tuple[tuple[str, str], float]:
    """The terms that pay for the entries it reads, and how many of those a token of theirs is."""
    if op.top_k:
        return WINDOWED, op.top_k / window
    return FULL, 1 / op.ratio if op.ratio else 0


def state_share(drafts: int) -> float:
    """Of a decode's reading and writing, for each token: verifying reads once and writes each."""
    return (drafts + 2) / (2 * drafts + 2)


def _least(op: Op, peak: Peak, window: int, drafts: int) -> dict[str, float]:
    if isinstance(op, AttentionOp):
        terms, keys = WINDOWED if op.window else FULL, 1.0
        read = op.kv_elements * peak.kv_element
        widths = 2.0 * op.head_dim, 2 * op.prefill_head_dim
    elif isinstance(op, LatentAttentionOp):
        terms, keys, read = FULL, 1, op.kv_elements * peak.kv_element
        widths = op.kv_elements + op.kv_rank, 2 * op.prefill_head_dim
    elif isinstance(op, SparseAttentionOp):
        (terms, keys), read = sparse_keys(op, window), op.kv_elements * peak.kv_element
        widths = op.head_dim + op.v_dim, op.head_dim + op.v_dim
    elif isinstance(op, IndexerOp):
        terms, keys, read = FULL, 1 / op.ratio, op.key_bytes * peak.byte
        widths = op.head_dim / 2, op.head_dim / 2  # keys alone, and in fp8 whatever the cache
    elif isinstance(op, ScanOp):
        return {"sequence_ms": 2 * op.state_bytes * state_share(drafts) * peak.byte}
    else:
        return {}
    decode, prefill = (2 * op.heads * width * peak.flop for width in widths)
    return {terms[0]: keys * max(read, decode), terms[1]: keys * prefill}
