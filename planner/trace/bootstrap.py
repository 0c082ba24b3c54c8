"""Another sample of the same traffic: a block bootstrap that parts no burst or conversation."""

from dataclasses import replace

import numpy as np

from planner.trace import copies
from planner.trace.active import ActiveSessions
from planner.trace.trace import Ints, Trace, ranges
from planner.trace.turns import numbered

STRETCHES = 12
SLOTS = 20  # in a stretch; a cut moves to the quietest of the half of them that are nearest


def stretch_edges(arrival_ns: Ints) -> Ints:
    """Where about equal stretches begin, each at a lull, and where the last one ends."""
    start, end = int(arrival_ns[0]), int(arrival_ns[-1]) + 1
    slots = start + np.linspace(0, end - start, STRETCHES * SLOTS + 1).astype(np.int64)
    busy = np.diff(np.searchsorted(arrival_ns, slots))
    steps = np.arange(-SLOTS // 4, SLOTS // 4 + 1)
    nearest_first = steps[np.argsort(np.abs(steps), kind="stable")]
    near = np.arange(1, STRETCHES)[:, None] * SLOTS + nearest_first
    quietest = near[np.arange(len(near)), (busy[near - 1] + busy[near]).argmin(axis=1)]
    return np.unique([start, *slots[quietest], end])


def bootstrap(trace: Trace, seed: int) -> Trace:
    """As many stretches of the trace as it has, drawn with replacement and laid end to end.

    A conversation moves with the stretch in which it began. Those that outlast a stretch are drawn
    one by one, and keep their time of day. What is drawn twice shares only system prompts.
    """
    if isinstance(trace, ActiveSessions):
        return trace.draw.again(seed).active(trace.active)
    random, arrival = np.random.RandomState(seed), trace.arrival_ns
    trace, common, conversation = _conversations(trace)
    edges = stretch_edges(arrival)
    widths = np.diff(edges)
    began, ended = np.full(len(trace), edges[-1]), np.zeros(len(trace), np.int64)
    np.minimum.at(began, conversation, arrival)
    np.maximum.at(ended, conversation, arrival)
    long = np.flatnonzero(ended - began > widths.mean())
    unit = np.searchsorted(edges, began, side="right") - 1  # what each conversation is drawn with
    unit[long] = len(widths) + np.arange(len(long))

    stretches = random.randint(len(widths), size=len(widths))
    singles = len(widths) + (random.random_sample(len(long)) * len(long)).astype(np.int64)
    drawn = np.append(stretches, singles)
    copy = _repeats(drawn)
    moves = edges[0] + np.cumsum(widths[stretches]) - edges[stretches + 1]
    # Two copies of one conversation would send as one.
    apart = random.random_sample(len(long)) * min(copies.MAX_SHIFT_NS, widths.mean() / 4)
    moves = np.append(moves, np.where(copy[len(widths) :] > 0, apart, 0).astype(np.int64))

    members, sizes = np.argsort(unit[conversation], kind="stable"), np.bincount(unit[conversation])
    sizes = np.append(sizes, np.zeros(len(widths), np.int64))
    order = np.argsort(copy, kind="stable")
    drawn, copy, moves, each = drawn[order], copy[order], moves[order], sizes[drawn[order]]
    rows = members[ranges((np.cumsum(sizes) - sizes)[drawn], each)]
    if not len(rows):
        return bootstrap(trace, seed + 2**16)
    made = copies.copied(trace, rows, copy.repeat(each), arrival[rows] + moves.repeat(each), common)
    return replace(made, ttft_ms=None, e2e_ms=None, interval=None)


def _repeats(drawn: Ints) -> Ints:
    """How many times each had been drawn before."""
    order, repeats = np.argsort(drawn, kind="stable"), np.empty(len(drawn), np.int64)
    repeats[order] = ranges(0, np.bincount(drawn))
    return repeats


def _conversations(trace: Trace) -> tuple[Trace, int, Ints]:
    """The trace as `common_first` gives it, and a number for each request's conversation.

    Where the log names no sessions, prompts that agree beyond a system prompt are one conversation.
    """
    session = copies.session_of(trace) if trace.sessions else np.arange(len(trace))
    if not (trace.prefixes and len(trace.prefixes.ids)):
        return trace, 0, session
    if trace.prefix_reuse == "assumed" or trace.has_counted_hits:  # all of it is one common text
        return trace, int(trace.prefixes.ids.max()) + 1, session
    trace, common = copies.common_first(trace, copies.common_blocks(trace.prefixes, session)[0])
    if trace.sessions or not (prefixes := trace.prefixes):
        return trace, common, session
    before = np.append(0, np.cumsum(prefixes.ids < common))[prefixes.offsets]
    own = prefixes.offsets[:-1] + np.diff(before)  # where each prompt's own blocks start
    first = np.append(prefixes.ids, 0)[own]
    alone = len(prefixes.ids) + session
    return trace, common, numbered(np.where(own < prefixes.offsets[1:], first, alone))
