"""Prefixes made up to match a log's cache hits, which say how much was cached but not what."""

import bisect
from collections import defaultdict
from dataclasses import replace

import numpy as np

from planner.trace.trace import NS, Ints, Prefixes, Trace, offsets_of, ranges

MOST_HASHES = 10_000_000
TAIL_TOKENS = 128  # at the end of a prompt, which a cache may not have kept
LIFETIME_NS = 3600 * NS  # the longest that vendors usually keep a prefix


def with_logged_hits(trace: Trace, cached: Ints) -> Trace:
    """Give each request the first `cached` tokens of an earlier one."""
    sessions = trace.sessions.id.astype(np.int64) if trace.sessions else np.full(len(trace), -1)
    span, logged = 16, int(cached.sum())
    while logged / span > MOST_HASHES:  # coarser blocks keep a long trace in memory
        span *= 2
    lengths, wanted = trace.prompt_tokens // span, cached // span
    parents = _parents(trace, wanted, sessions, span)
    linked = np.flatnonzero(parents >= 0)
    shared = np.zeros(len(trace), np.int64)
    shared[linked] = np.minimum(wanted[linked], lengths[parents[linked]])
    counts = shared.copy()
    np.maximum.at(counts, parents[linked], shared[linked])
    offsets = offsets_of(counts)
    ids = ranges(offsets_of(counts - shared)[:-1] - shared, counts)  # new ids follow shared ones
    copies = (offsets[linked].tolist(), offsets[parents[linked]].tolist(), shared[linked].tolist())
    for to, start, count in zip(*copies, strict=True):
        ids[to : to + count] = ids[start : start + count]

    total = int(trace.prompt_tokens.sum(dtype=np.int64))
    return replace(trace, prefixes=Prefixes(offsets, ids, span), prefix_source="logged hits").warn(
        f"The log's cache hits are {logged / total:.1%} of prompt tokens, but it does not say "
        "which prefixes. Each hit is assumed to repeat the start of an earlier request, of its own "
        f"conversation if it has one, which makes {int(shared.sum()) * span / total:.1%} reusable. "
        "To replay without hits, give --prefix-hit-rate 0."
    )


def _parents(trace: Trace, wanted: Ints, sessions: Ints, span: int) -> Ints:
    """For each request, the earlier one whose prompt it starts with, or -1. Sizes are in blocks.

    That is its session's last turn; or a prompt as long as the hit, which nobody has continued;
    or a request with a hit of the same size, as a system prompt gives; or any recent longer one.
    """
    times, lengths = trace.arrival_ns.tolist(), (trace.prompt_tokens // span).tolist()
    ends = ((trace.prompt_tokens + trace.output_tokens) // span).tolist()
    parents, any_longer = np.full(len(trace), -1), np.full(len(trace), -1)
    continued = bytearray(len(trace))
    last_turn: dict[int, int] = {}
    same_hit: dict[int, int] = {}
    by_length: defaultdict[int, list[int]] = defaultdict(list)
    latest: dict[int, int] = {}  # by length
    recent_lengths: list[int] = []  # the keys of `latest`, sorted

    def last_turn_of(session: int, hit: int) -> int | None:
        turn = last_turn.get(session)
        return turn if turn is not None and hit <= ends[turn] else None

    def as_long_as(hit: int) -> int | None:
        for length in range(hit, hit + TAIL_TOKENS // span + 2):
            waiting = by_length.get(length)
            while waiting:
                if not continued[turn := waiting.pop()]:
                    return turn
        return None

    def longer_than(hit: int, now: int) -> int:
        at = bisect.bisect_left(recent_lengths, hit)
        while at < len(recent_lengths):
            if now - times[row := latest[recent_lengths[at]]] <= LIFETIME_NS:
                return row
            del latest[recent_lengths.pop(at)]
        return -1

    for row, (hit, session) in enumerate(zip(wanted.tolist(), sessions.tolist(), strict=True)):
        if hit:
            turn = last_turn_of(session, hit)
            if turn is None:
                turn = as_long_as(hit)
            if turn is not None:
                parents[row], continued[turn] = turn, True
            elif hit in same_hit:
                parents[row] = same_hit[hit]
            else:
                any_longer[row] = longer_than(hit, times[row])
            same_hit[hit] = row
        if session >= 0:
            last_turn[session] = row
        if (length := lengths[row]) not in latest:
            bisect.insort(recent_lengths, length)
        latest[length] = row
        by_length[length].append(row)
    # A conversation that began before the log has a text of its own, and its first hit is lost.
    return np.where((parents >= 0) | np.frombuffer(continued, bool), parents, any_longer)
