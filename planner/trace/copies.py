"""More traffic of the same kind: copies of a trace, or of its sessions."""

import math
from dataclasses import replace

import numpy as np

from planner.trace.arrays import encode, to_arrow, to_numpy
from planner.trace.trace import NS, Ints, Mask, Prefixes, Sessions, Trace, check_rows
from planner.trace.turns import earlier_alike, numbered

MAX_SHIFT_NS = 60 * NS
COMMON_TO = 0.02  # of sessions: a block that so many use is a system prompt, not a conversation


def wrapped(trace: Trace, copies: int, seed: int) -> Trace:
    """Copies that share no prefixes, each shifted at random and wrapped around the end.

    A shift of under a minute parts the copies' bursts. A longer one would flatten the daily peak.
    """
    check_rows(len(trace) * copies)
    start, period = trace.arrival_ns[0], int(trace.arrival_ns[-1] - trace.arrival_ns[0]) + 1
    shifts = np.random.RandomState(seed).randint(0, min(period, MAX_SHIFT_NS), copies, np.int64)
    shifts[0] = 0
    arrival = (start + (trace.arrival_ns - start + shifts[:, None]) % period).ravel()
    copy, rows = np.divmod(np.arange(len(arrival)), len(trace))
    return copied(trace, rows, copy, arrival)


def scale_sessions(trace: Trace, k: float, seed: int, share_common: bool) -> Trace:
    """At least `k` times the requests in the same time, as whole sessions at their own pace.

    Each whole of `k` is a copy of every session, and the rest a sample that grows with it.
    """
    check_rows(math.ceil(len(trace) * k))
    session, random = session_of(trace), np.random.RandomState(seed)
    turns = np.bincount(session)
    order = random.permutation(len(turns))
    ahead = np.empty(len(turns), np.int64)
    ahead[order] = np.cumsum(turns[order]) - turns[order]
    sample = np.flatnonzero(ahead[session] < k % 1 * len(trace))
    copy, rows = np.divmod(np.arange(int(k) * len(trace)), len(trace))
    copy, rows = np.append(copy, np.full(len(sample), int(k))), np.append(rows, sample)
    earliest, latest = (limit[session[rows]] for limit in _leeway(trace, session))
    shifts = earliest + random.random_sample(int(k) + 1)[copy] * (latest - earliest)
    arrival = trace.arrival_ns[rows] + np.where(copy > 0, shifts, 0).astype(np.int64)
    common = 0
    if share_common and trace.prefixes:
        trace, common = common_first(trace, common_blocks(trace.prefixes, session)[0])
    return copied(trace, rows, copy, arrival, common)


def common_first(trace: Trace, is_common: Mask) -> tuple[Trace, int]:
    """The trace with its common blocks numbered before the others, and how many they are."""
    assert trace.prefixes
    renumbered = np.argsort(np.argsort(~is_common, kind="stable"))[trace.prefixes.ids]
    return replace(trace, prefixes=replace(trace.prefixes, ids=renumbered)), int(is_common.sum())


def _leeway(trace: Trace, session: Ints) -> tuple[Ints, Ints]:
    """How far each session may move, back and forth, and stay whole within the trace.

    It may overrun by one usual gap, or copies of a session that fills the trace would send as one.
    """
    arrival, before = trace.arrival_ns, earlier_alike(session)
    first, last = np.full(session.max() + 1, arrival[-1]), np.zeros(session.max() + 1, np.int64)
    np.minimum.at(first, session, arrival)
    np.maximum.at(last, session, arrival)
    gap = int(np.median((arrival - arrival[before])[before >= 0]))
    reach = min(MAX_SHIFT_NS // 2, max(int(arrival[-1] - arrival[0]) // 20, gap))
    return np.maximum(arrival[0] - first, -reach), np.minimum(arrival[-1] - last + gap, reach)


def session_of(trace: Trace) -> Ints:
    """A number from zero for each request's session. A request in none is a session of its own."""
    assert trace.sessions
    ids = trace.sessions.id.astype(np.int64)
    return numbered(np.where(ids >= 0, ids, ids.max() + 1 + np.arange(len(ids))))


def common_blocks(prefixes: Prefixes, session: Ints) -> tuple[Mask, Ints, Ints]:
    """Whether each block is common to sessions; the distinct pairs of a session and a block, in
    order of appearance, as `session * blocks + block`; and the pair of each of `prefixes.ids`."""
    blocks = prefixes.ids.max(initial=0) + 1
    keys = np.repeat(session * blocks, prefixes.counts)
    keys += prefixes.ids
    distinct, codes = encode(to_arrow(keys))
    pairs = to_numpy(distinct, np.int64)
    users = np.bincount(pairs % blocks, minlength=blocks)
    return users >= max(2, COMMON_TO * (session.max() + 1)), pairs, codes.astype(np.int64)


def copied(
    trace: Trace, rows: Ints, copy: Ints, arrival: Ints, common: int = 0, own: Ints | None = None
) -> Trace:
    """The requests at `rows`, which lie copy after copy, sent at these times.

    Each copy has its own sessions, and its own blocks from id `common` on: those ids are raised
    by `own`, which by default clears all the trace's.
    """
    order = np.argsort(arrival, kind="stable")
    made = replace(replace(trace, prefixes=None).take(rows), arrival_ns=arrival)
    if trace.sessions and (sessions := made.sessions):
        ids = np.where(sessions.id >= 0, copy * (int(sessions.id.max()) + 1) + sessions.id, -1)
        linked = (sessions.previous >= 0) & (copy[sessions.previous] == copy)
        previous, think = np.where(linked, sessions.previous, -1), sessions.think_ns
        ids[order] = numbered(ids[order])
        made = replace(
            made, sessions=Sessions(ids.astype(np.int32), previous, np.where(linked, think, 0))
        )
    if made.request_id is not None:
        suffixes = np.array(["", *(f"+{number + 1}" for number in range(copy.max()))], object)
        made = replace(made, request_id=made.request_id + suffixes[copy])
    if prefixes := trace.prefixes:
        own = copy * (prefixes.ids.max(initial=0) + 1) if own is None else own
        prefixes = prefixes.take(rows[order], own[order], common)
    return replace(made.take(order), prefixes=prefixes)
