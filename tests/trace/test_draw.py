"""Shaping and drawing keep sessions whole and at their own pace."""

from collections import Counter

import numpy as np
import pytest

from planner.trace.draw import SessionPool
from planner.trace.generate import made_up_sessions
from planner.trace.options import Shape
from planner.trace.shape import reshape
from planner.trace.summary import rate_over_time, summarize
from planner.trace.trace import NS
from planner.trace.write import native_csv

HEADER = "arrival_s,prompt_tokens,output_tokens,session_id,think_s\n"


@pytest.fixture(scope="module")
def pool():
    return SessionPool(made_up_sessions("chat", 6, 10, 512, seed=0))


@pytest.fixture(scope="module")
def busy(pool):
    return pool.active(100, 600)


def sessions(trace):
    """Each session's turns as (time from its start, prompt, pause, whether it waits)."""
    found = Counter()
    for number in np.unique(trace.sessions.id):
        rows = np.flatnonzero(trace.sessions.id == number)
        previous = trace.sessions.previous[rows]
        assert set(previous) <= {-1, *rows} and (previous < rows).all()
        times = trace.arrival_ns[rows] - trace.arrival_ns[rows[0]]
        columns = (times, trace.prompt_tokens[rows], trace.sessions.think_ns[rows], previous >= 0)
        found[tuple(zip(*(column.tolist() for column in columns), strict=True))] += 1
    return found


def shared_between_sessions(trace):
    """Tokens in the blocks that more than one session uses."""
    owners = np.repeat(trace.sessions.id, trace.prefixes.counts)
    pairs = set(zip(trace.prefixes.ids.tolist(), owners.tolist(), strict=True))
    users = Counter(block for block, _ in pairs)
    assert len(users) == max(users) + 1
    return sum(count > 1 for count in users.values()) * trace.prefixes.tokens_per_hash


def test_active_sessions_are_steady_from_the_start_and_obey_littles_law(pool):
    trace = pool.active(2000, 300)
    each_turn_s = 10 + 200 / 50
    assert rate_over_time(trace, 10) == pytest.approx([2000 / each_turn_s] * 10, rel=0.06)
    by_rate = pool.at_rate(2000 / each_turn_s / 6, 300)
    assert rate_over_time(by_rate, 10) == pytest.approx([2000 / each_turn_s] * 10, rel=0.08)
    ramped = rate_over_time(pool.active(2000, 300, ramp_s=150), 5) * each_turn_s / 2000
    assert ramped[[0, 1, 3, 4]] == pytest.approx([0.2, 0.6, 1, 1], abs=0.05)


def test_more_active_sessions_only_add_to_fewer(pool, busy, rows):
    assert set(rows(busy)) < set(rows(pool.active(101, 600)))


def test_drawn_sessions_share_only_the_common_prefix(pool, busy, read, same):
    small = SessionPool(pool.whole(3, 10))
    for trace in (busy, small.active(20, 200), small.at_rate(1, 60), small.whole(10, 60)):
        assert shared_between_sessions(trace) == 512
        same(read("".join(native_csv(trace))), trace)
    assert sessions(small.whole(6, 60)) == sessions(small.trace) + sessions(small.trace)


def test_long_pauses_are_capped_and_counted(read):
    recorded = read(HEADER + "0,100,1,a,\n1002,200,1,a,1000\n1010,300,1,a,5\n5000,400,1,a,\n")
    trace = SessionPool(recorded, max_pause_s=60).whole(1, 1)
    assert ((trace.arrival_ns - trace.arrival_ns[0]) / NS).tolist() == [0, 62, 70, 130]
    assert (trace.sessions.think_ns / NS).tolist() == [0, 60, 5, 0]
    assert any("capped at 60 s" in text and "2 of 3" in text for text in trace.warnings)
    assert trace.synthesized and not trace.synthetic


@pytest.mark.parametrize("k", [0.3, 1.5, 3])
def test_rate_scale_multiplies_whole_sessions(busy, k):
    scaled = reshape(busy, Shape(rate_scale=k))
    assert k <= len(scaled) / len(busy) < k + 0.01
    assert scaled.span_s == pytest.approx(busy.span_s, rel=0.03)
    assert rate_over_time(scaled, 3) == pytest.approx(k * rate_over_time(busy, 3), rel=0.15)
    before, after = sessions(busy), sessions(scaled)
    assert after.keys() <= before.keys()
    assert all(int(k) * n <= after[turns] <= np.ceil(k) * n for turns, n in before.items())
    assert shared_between_sessions(scaled) == 512
    assert "number of sessions, not their pace" in scaled.warnings[-1]


def test_copies_keep_sessions_whole_and_share_nothing(busy):
    doubled = reshape(busy, Shape(copies=2))
    assert sessions(doubled) == sessions(busy) + sessions(busy)
    assert shared_between_sessions(doubled) == 2 * 512


def test_copies_of_one_long_session_do_not_send_together(read):
    one = read(HEADER + "".join(f"{10 * n},{100 + n},1,a,5\n" for n in range(9)))
    assert np.diff(reshape(one, Shape(rate_scale=5)).arrival_ns).min() > 0


def test_a_window_says_which_sessions_it_cut(read):
    trace = read(HEADER + "0,9,1,a,\n1,9,1,b,\n5,9,1,a,2\n6,9,1,a,1\n7,9,1,c,\n20,9,1,c,9\n")
    part = reshape(trace, Shape(window="4s:10s"))
    assert part.sessions.previous.tolist() == [-1, 0, -1]
    assert "1 began before it, and 1 go on after" in part.warnings[-1]


def test_made_up_sessions_follow_their_controls(pool):
    found = summarize(pool.whole(len(pool), 60))
    assert found["session_turns"]["mean"] == pytest.approx(6, rel=0.01)
    assert found["think_s"]["mean"] == pytest.approx(10, rel=0.03)
    assert made_up_sessions("rag", 10, 1, 0, seed=0).prompt_tokens.max() < 130_000


def test_generate_draws_from_a_file_and_inspect_shows_it(servecast, tmp_path):
    (log := tmp_path / "log.csv").write_text(HEADER + "0,160,1,a,\n9,320,1,a,8\n")
    out = tmp_path / "out.csv"
    made = servecast(
        "trace", "generate", "--from", log, "--sessions", 5, "--max-pause", "2s", "-o", out
    )
    assert "capped at 2 s" in made.err
    found = servecast("trace", "inspect", out, "--json").json
    assert (found["sessions"], found["synthesized"], found["synthetic"]) == (5, True, False)
    assert (found["think_s"]["max"], found["session_span_s"]["p50"]) == (2, 3)
    assert found["lru_cache"]["hit_rate"] == [pytest.approx(1 / 3)]
    shown = servecast("trace", "inspect", out).out
    assert "pause, s" in shown and "33.3%" in shown and "sessions' growth" in shown


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--turns 5", "one of --active-sessions"),
        ("--sessions 5 --rate 3", "one of --active-sessions"),
        ("--sessions 0", "--sessions is 0"),
        ("--sessions 5 --preset code", "--turns"),
        ("--sessions 5 --arrivals daily", "Leave out --arrivals"),
        ("--sessions 5 --from x.csv --think 1s", "Leave out --preset"),
        ("--active-sessions 1000000 --duration 30d", "Use fewer"),
    ],
)
def test_generate_refuses_what_it_cannot_make(servecast, flags, remedy):
    assert remedy in " ".join(servecast("trace", "generate", *flags.split(), status=2).err.split())
