from dataclasses import replace

import numpy as np
import pytest

from planner.trace.active import Draw
from planner.trace.bootstrap import bootstrap, stretch_edges
from planner.trace.draw import SessionPool
from planner.trace.generate import generate, made_up_sessions
from planner.trace.trace import NS, Trace


def plain(seconds):
    rows = np.arange(1, len(seconds) + 1, dtype=np.int32)
    return Trace((np.sort(seconds) * NS).astype(np.int64), rows, np.ones_like(rows))


def reused(trace):
    ids = trace.prefixes.ids
    return 1 - len(np.unique(ids)) / len(ids)


def test_a_burst_across_an_even_cut_stays_whole():
    trace = plain(np.append(np.arange(1201), np.linspace(597, 603, 300)))
    burst = trace.prompt_tokens[np.abs(trace.arrival_ns - 600 * NS) <= 3 * NS]
    assert not (np.abs(stretch_edges(trace.arrival_ns) - 600 * NS) <= 3 * NS).any()
    times = set()
    for seed in range(20):
        counts = np.bincount(bootstrap(trace, seed).prompt_tokens, minlength=2000)[burst]
        assert len(set(counts)) == 1
        times.add(int(counts[0]))
    assert {0, 1, 2} <= times


def test_rate_and_prefix_reuse_are_kept():
    trace = generate("agent", rate=3, duration_s=1200)
    drawn = [bootstrap(trace, seed) for seed in range(8)]
    assert np.mean([len(each) for each in drawn]) == pytest.approx(len(trace), rel=0.05)
    assert np.mean([reused(each) for each in drawn]) == pytest.approx(reused(trace), abs=0.01)
    assert all((np.diff(each.arrival_ns) >= 0).all() for each in drawn)
    assert np.array_equal(bootstrap(trace, 0).arrival_ns, drawn[0].arrival_ns)
    assert not np.array_equal(drawn[1].arrival_ns, drawn[0].arrival_ns)


def test_sessions_keep_their_turns_and_pauses():
    pool = made_up_sessions("agent", 6, 5, None, 0)
    pool = pool.take(np.flatnonzero(pool.sessions.id % 20 == 0))
    arrival = pool.arrival_ns + pool.sessions.id.astype(np.int64) * 7919 % 900 * NS
    trace = replace(pool, arrival_ns=arrival).take(np.argsort(arrival, kind="stable"))

    def sessions(each):
        found = {}
        for row, session in enumerate(each.sessions.id):
            before = each.sessions.previous[row]
            gap = each.arrival_ns[row] - each.arrival_ns[before] if before >= 0 else None
            turn = each.prompt_tokens[row], each.sessions.think_ns[row], gap
            found.setdefault(session, []).append(turn)
        return {tuple(turns) for turns in found.values()}

    assert sessions(bootstrap(trace, 1)) < sessions(trace)


@pytest.mark.parametrize("seconds", [[0], [5, 5, 5], [0, 1000]])
def test_a_trace_of_almost_nothing_gives_some_requests(seconds):
    assert all(len(bootstrap(plain(np.array(seconds)), seed)) for seed in range(30))


def test_active_sessions_are_drawn_again():
    trace = Draw(SessionPool(made_up_sessions("chat", 3, 5, None, 0)), 60, 10).active(20)
    again = bootstrap(trace, 0)
    assert again.active == 20
    assert not np.array_equal(again.arrival_ns[:20], trace.arrival_ns[:20])
