"""New traffic drawn from a trace's sessions: so many active at once, or starting at a rate."""

from dataclasses import replace

import numpy as np
from numpy.random import RandomState

from planner.errors import InputError, check_range
from planner.trace.copies import common_blocks, copied, session_of
from planner.trace.curve import LoadCurve
from planner.trace.formats import NO_STARTS
from planner.trace.options import MAX_PAUSE_S
from planner.trace.trace import NS, Ints, Prefixes, Trace, offsets_of, ranges
from planner.trace.turns import added_up, earlier_alike

MAX_SESSIONS = 1_000_000
MAX_DRAWN = 5_000_000


class SessionPool:
    """A trace's sessions, each on its own clock, ready to be drawn from many times.

    A draw is a copy with its own prefix hashes, but for those that many sessions share. It is
    active from its first turn until one mean gap after its last. Pauses are cut to `max_pause_s`,
    or one user's night would count as an active session.
    """

    def __init__(self, trace: Trace, max_pause_s: float = MAX_PAUSE_S, seed: int = 0) -> None:
        check_range("--max-pause in seconds", max_pause_s, 0.001, 10**7)
        check_range("--seed", seed, 0, 2**32 - 1)
        if not trace.sessions or not trace.sessions.later_turns:
            raise InputError(
                "The log has no session of two turns or more. If a column tells sessions apart, "
                "run `servecast trace convert` with --columns session_id=NAME."
            )
        self.seed = seed
        session = session_of(trace)
        session = RandomState(seed).permutation(session.max() + 1)[session]
        trace, offset = _own_clocks(trace, session, max_pause_s)
        order = np.lexsort((offset, session))
        self.trace, session, offset = trace.take(order), session[order], offset[order]
        self.first = offsets_of(np.bincount(session))  # each session's first row
        busy = offset[self.first[1:] - 1]
        if not busy.any():
            raise InputError("Every session's turns have one time. Give their times, or think_s.")
        lengths = busy + busy.sum(dtype=float) / (len(session) - len(busy))
        if lengths.sum() > 2**61:
            raise InputError("The sessions add up to over 70 years. Give a lower --max-pause.")
        # The sessions end to end, as a loop of tape. A random point on it is in steady state.
        self.starts = offsets_of(np.ceil(lengths).astype(np.int64))
        self.tape = self.starts[session] + offset
        self.common, self.blocks = 0, np.zeros(len(busy) + 1, np.int64)
        if prefixes := self.trace.prefixes:
            self._separate_blocks(prefixes, session)

    def _separate_blocks(self, prefixes: Prefixes, session: Ints) -> None:
        """Number the common blocks first, and then each session's own in one stretch."""
        is_common, pairs, codes = common_blocks(prefixes, session)
        owner, block = np.divmod(pairs, len(is_common))
        own, self.common = ~is_common[block], int(is_common.sum())
        ids = np.where(own, self.common + np.cumsum(own), np.cumsum(is_common)[block]) - 1
        self.blocks = offsets_of(np.bincount(owner[own], minlength=len(self)))
        self.trace = replace(self.trace, prefixes=replace(prefixes, ids=ids[codes]))

    def __len__(self) -> int:
        return len(self.first) - 1

    @property
    def mean_duration_s(self) -> float:
        return int(self.starts[-1]) / len(self) / NS

    def active(self, count: int, duration_s: float, ramp_s: float = 0) -> Trace:
        """`count` clients, each of which starts a session when its last one ends.

        They join at random over the first `ramp_s`, part of the way through a session. More
        clients add requests to those of fewer, and change none.
        """
        check_range("--active-sessions", count, 1, MAX_SESSIONS)
        _check(count * (1 + duration_s / self.mean_duration_s), duration_s, ramp_s)
        loop, end = int(self.starts[-1]), round(duration_s * NS)
        phase, joins = RandomState([self.seed, 1]).random_sample((count, 2)).T
        position, joins = (phase * loop).astype(np.int64), (joins * ramp_s * NS).astype(np.int64)
        first, last = (self._played(position + time) for time in (joins, end))
        client = np.repeat(np.arange(count), last - first + 1)
        lap, session = np.divmod(ranges(first, last - first + 1), len(self))
        start = lap * loop + self.starts[session] - position[client]
        note = f"{count:,} sessions are kept active: one starts when another ends as recorded"
        return self._play(session, start, joins[client], end, note)

    def at_rate(
        self, per_s: float, duration_s: float, ramp_s: float = 0, curve: LoadCurve | None = None
    ) -> Trace:
        """Sessions that start at random, as they have since long before the trace.

        With a `curve` of that duration, their rate follows its shape.
        """
        check_range("--session-rate", per_s, 1e-6, 10**6)
        _check(per_s * (duration_s + self.mean_duration_s), duration_s, ramp_s)
        random, end = RandomState([self.seed, 2]), round(duration_s * NS)
        first_rate = per_s * (curve.rates[0] / curve.mean_rate if curve else 1)
        _check(under_way := round(first_rate * self.mean_duration_s), duration_s, ramp_s)
        position = random.randint(0, self.starts[-1], under_way, np.int64)
        running, new = self._played(position), round(per_s * duration_s)
        session = np.append(running, np.arange(new) % len(self))
        later = random.randint(0, end, new, np.int64)
        later = (curve.times_at(later / end) * NS).astype(np.int64) if curve else later
        start = np.append(self.starts[running] - position, later)
        joins = (random.random_sample(len(start)) * ramp_s * NS).astype(np.int64)
        note = f"Sessions start at random, {per_s:g} a second, so about {len(running):,} are active"
        if curve:
            note = f"Sessions start as the load curve has it, {per_s:g} a second on average"
        return self._play(session, start, np.where(start < 0, joins, 0), end, note)

    def whole(self, count: int, over_s: float) -> Trace:
        """`count` sessions from first turn to last, which start at random within `over_s`."""
        check_range("--sessions", count, 1, MAX_SESSIONS)
        _check(count, over_s, 0)
        start = RandomState([self.seed, 3]).randint(0, round(over_s * NS), count, np.int64)
        note = f"{count:,} whole sessions start at random within {over_s:,.6g} s, so the load "
        note += "rises from nothing and trails off"
        return self._play(np.arange(count) % len(self), start, start, 2**62, note)

    def _played(self, position: Ints) -> Ints:
        """The session at each position on the tape, counted on through every lap."""
        laps, within = np.divmod(position, self.starts[-1])
        return np.asarray(laps * len(self) + np.searchsorted(self.starts, within, "right") - 1)

    def _play(self, session: Ints, start: Ints, since: Ints, end: int, note: str) -> Trace:
        """The turns of these sessions, started at these times, from `since` to before `end`."""
        start, since = start // 1000 * 1000, since // 1000 * 1000  # whole microseconds
        length = np.diff(self.starts)[session]
        first, last = (
            np.searchsorted(self.tape, self.starts[session] + (time - start).clip(0, length))
            for time in (since, end)
        )
        turns = np.maximum(last - first, 0)
        if not 1 <= turns.sum() <= MAX_DRAWN:
            raise InputError(
                f"That makes {turns.sum():,} requests. Set the number of sessions and --duration "
                f"for 1 to {MAX_DRAWN:,}."
            )
        copy, rows = np.repeat(np.arange(len(session)), turns), ranges(first, turns)
        arrival = (start - self.starts[session])[copy] + self.tape[rows]
        sizes = np.where(turns > 0, np.diff(self.blocks)[session], 0)
        own = offsets_of(sizes)[:-1] - self.blocks[session]
        trace = copied(self.trace, rows, copy, arrival, self.common, own[copy])
        notes = [f"{note}. They are drawn from {len(self):,} sessions, each with its own prefixes."]
        if begun := np.count_nonzero((turns > 0) & (first > self.first[session])):
            notes.append(
                f"{begun:,} sessions are under way when they join. The cache starts empty, so each "
                "one's first turn computes its whole prompt: --ramp spreads that burst."
            )
        if unfinished := np.count_nonzero((turns > 0) & (last < self.first[session + 1])):
            notes.append(f"{unfinished:,} sessions are cut off by the end of the trace.")
        return trace.warn(*notes)


def _check(sessions: float, duration_s: float, ramp_s: float) -> None:
    check_range("--duration in seconds", duration_s, 0.001, 10**9)
    check_range("--ramp in seconds", ramp_s, 0, duration_s)
    if sessions > MAX_DRAWN:
        raise InputError(f"That makes over {MAX_DRAWN:,} sessions. Use fewer, or less --duration.")


def _own_clocks(trace: Trace, session: Ints, max_pause_s: float) -> tuple[Trace, Ints]:
    """The trace with its pauses capped, and each turn's time from the start of its session."""
    assert trace.sessions
    sessions, cap = trace.sessions, round(max_pause_s * NS)
    linked = sessions.previous >= 0
    before = np.where(linked, sessions.previous, earlier_alike(session))
    gap = np.where(before >= 0, trace.arrival_ns - trace.arrival_ns[before], 0)
    pause = np.where(linked, sessions.think_ns, gap)
    excess = np.maximum(pause - cap, 0)
    trace = replace(
        trace,
        sessions=replace(sessions, think_ns=np.minimum(sessions.think_ns, cap)),
        request_id=None,
        ttft_ms=None,
        e2e_ms=None,
        whole_log_rates=None,
        synthesized=not trace.synthetic,
        warnings=tuple(text for text in trace.warnings if not text.startswith(NO_STARTS)),
    ).warn(
        f"Pauses are capped at {max_pause_s:g} s (--max-pause), which shortened "
        f"{np.count_nonzero(excess):,} of {sessions.later_turns:,}. A lower cap makes each active "
        "session busier."
    )
    return trace, added_up(before, np.maximum(gap, pause) - excess)
