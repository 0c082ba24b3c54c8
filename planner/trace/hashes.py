"""Prefix hashes: from a log's opaque ids to `Prefixes`."""

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from planner.errors import InputError
from planner.trace.arrays import Text, encode, matches, to_arrow, to_numpy
from planner.trace.formats import NOTHING
from planner.trace.trace import Ints, Prefixes, check_hashes, dense, offsets_of, pieces, ranges

AROUND = "[](){}\"', \t\n"


def split_ids(cells: Text) -> tuple[Ints, Ints]:
    """How many ids each cell lists, and a number for each id that is equal where ids are."""
    cells = pc.ascii_trim(cells, AROUND)
    listed = ~matches(cells, NOTHING)
    cells = cells.filter(to_arrow(listed))
    if pc.any(pc.match_substring(cells, ",")).as_py():
        lists = pc.split_pattern(cells, ",")
    else:
        lists = pc.split_pattern_regex(cells, r"[\s;|]+")
    counts = np.zeros(len(listed), np.int64)
    counts[listed] = to_numpy(pc.list_value_length(lists), np.int64)
    check_hashes(counts.sum())
    _, codes = encode(pc.ascii_trim(pc.list_flatten(lists), AROUND))
    return counts, codes.astype(np.int64)


def blocks_in(prompt: NDArray[np.integer], tokens_per_hash: int) -> Ints:
    return -(-prompt.astype(np.int64) // tokens_per_hash)


def infer_span(counts: Ints, prompt: NDArray[np.integer], usual: int | None) -> int:
    """The tokens per hash at which ids cover whole prompts: the format's, or a power of two."""
    prompt, counts = prompt[counts > 0], counts[counts > 0]

    def fit(span: int) -> float:
        return float(np.mean(blocks_in(prompt, span) == counts))

    if usual and fit(usual) >= 0.5:
        return usual
    spans = [1 << power for power in range(21) if fit(1 << power) >= 0.9]
    if len(spans) == 1:
        return spans[0]
    if usual:
        return usual
    raise InputError(
        "The prompt lengths do not show how many tokens one entry of hash_ids stands for. "
        "Give --tokens-per-hash."
    )


def chained(counts: Ints, codes: Ints, tokens_per_hash: int) -> Prefixes:
    """Make each id stand for all before it too, as some logs hash each block alone."""
    offsets = offsets_of(counts)
    if _already_chained(offsets, codes):
        return Prefixes(offsets, dense(codes), tokens_per_hash)
    distinct_codes = codes.max() + 1
    ids, used = np.empty_like(codes), 0
    rows = np.flatnonzero(counts)
    previous = np.zeros(len(rows), np.int64)
    for depth in range(counts.max()):
        if len(rows) == 1:  # nobody is left to share with
            ids[offsets[rows[0]] + depth : offsets[rows[0] + 1]] = ranges(
                used, counts[rows] - depth
            )
            break
        at = offsets[rows] + depth
        distinct, previous = np.unique(previous * distinct_codes + codes[at], return_inverse=True)
        ids[at], used = used + previous, used + len(distinct)
        longer = counts[rows] > depth + 1
        rows, previous = rows[longer], previous[longer]
    return Prefixes(offsets, ids, tokens_per_hash)


def _already_chained(offsets: Ints, codes: Ints) -> bool:
    """Whether each id always follows the same one."""
    unseen = -2
    parent_of = np.full(codes.max(initial=0) + 1, unseen)
    for rows, at in pieces(offsets):
        ids, starts = codes[at], offsets[rows] - at.start
        parents = np.roll(ids, 1)
        parents[starts[starts < len(ids)]] = -1
        known = parent_of[ids]
        new = np.flatnonzero(known != parents)
        parent_of[ids[new]] = parents[new]
        if (known[new] != unseen).any() or (parent_of[ids[new]] != parents[new]).any():
            return False
    return True


def reusable_tokens(prefixes: Prefixes, prompt: NDArray[np.integer]) -> int:
    """Prompt tokens in whole blocks that an earlier request had: an unbounded cache's hits."""
    whole = np.minimum(prefixes.counts, prompt // prefixes.tokens_per_hash)
    used = np.zeros(prefixes.ids.max(initial=0) + 1, bool)
    for rows, _ in pieces(prefixes.offsets):
        used[prefixes.ids[ranges(prefixes.offsets[rows], whole[rows])]] = True
    return int(whole.sum() - used.sum()) * prefixes.tokens_per_hash
