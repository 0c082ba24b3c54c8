"""Closed loops, and what is reported and required of sessions."""

import numpy as np
import pytest

from planner.deployment.slo import Objective
from planner.engines import deploy
from planner.errors import InputError
from planner.replay import replay
from planner.trace.trace import NS, Sessions, Trace
from tests.simulator.workloads import COST

# Two sessions of two turns, each of which takes 100 ms alone, and a request that is in neither.
TURNS = [(0, 5, 10), (0, 5, 10), (10, 5, 10), (10, 5, 10), (5000, 5, 1)]
TALK = {"session_id": ["a", "b", "a", "b", ""], "think_s": ["", "", 0.05, 0.02, ""]}
QUEUED = "--closed-loop --max-num-seqs 1"


def test_a_turn_is_sent_its_pause_after_the_last_one_ends(serve):
    found = serve(TURNS, QUEUED, **TALK)
    assert found.ms("arrival_s") == [0, 0, 150, 220, 5000]
    assert found.ms("finish_s") == [100, 200, 300, 400, 5010]
    sessions = found.summary["sessions"]
    assert (sessions["count"], sessions["completed"]) == (2, 2)
    assert sessions["duration_s"] == pytest.approx(
        {"mean": 0.35, "p50": 0.35, "p90": 0.39, "p99": 0.399}
    )
    assert sessions["slowdown"]["mean"] == pytest.approx((300 / 250 + 400 / 220) / 2)
    assert sessions["throughput_given_up"] == pytest.approx(1 - (250 + 220) / (300 + 400))
    assert found.warns("give up 33% of the throughput")


def test_a_fleet_that_keeps_nobody_waiting_slows_no_session(serve):
    found = serve(TURNS, "--closed-loop --slo session.max=1x", **TALK)
    assert found.summary["sessions"]["throughput_given_up"] == 0
    assert found.summary["slo"][0]["slowdown"] == 1


def test_an_idle_fleet_has_the_sessions_history_cached(serve):
    turns, columns = [(0, 64, 1), (1, 96, 1)], {"session_id": "aa", "think_s": ["", 0]}
    columns["hash_ids"] = ["[1,2]", "[1,2,3]"]
    flags = "--closed-loop --replicas 2 --tokens-per-hash 32"  # in turn, so the second misses
    found = serve(turns, flags, cost="base_ms=10,token_ms=1", **columns)
    assert found.summary["sessions"]["slowdown"]["p50"] == pytest.approx((74 + 106) / (74 + 42))


@pytest.mark.parametrize(
    ("limit", "status"), [("400ms", 0), ("399ms", 3), ("1.82x", 0), ("1.81x", 3)]
)
def test_a_session_objective_fails_a_fleet_that_slowed_its_clients(serve, limit, status):
    slo = f"--slo e2e.max=200ms --slo session.max={limit}"
    found = serve(TURNS, f"{QUEUED} {slo}", status=status, **TALK)
    assert [row["met"] for row in found.summary["slo"]] == [True, not status]
    assert not found.warns("give up")


def test_the_terminal_shows_sessions(servecast, log):
    flags = f"{QUEUED} --step-cost base_ms=10 --no-async-scheduling --slo session.max=2x"
    shown = servecast("replay", log(TURNS, **TALK), *flags.split()).out
    assert all(text in shown for text in ("2 sessions", "0.35 s", "1.82×", "gave up 32.9%"))


@pytest.mark.parametrize(
    ("flags", "status", "sent"),
    [
        ("--max-num-seqs 1 --timeout-s 0.15", "timed_out", 170),
        ("--max-concurrent-requests 1", "shed", 20),
    ],
)
def test_a_session_goes_on_after_a_failed_turn_and_misses_its_objective(serve, flags, status, sent):
    found = serve(TURNS, f"--closed-loop {flags} --slo session.max=1h", status=3, **TALK)
    assert (found.column("status")[1], found.ms("arrival_s")[3]) == (status, sent)
    assert (found.summary["sessions"]["count"], found.summary["sessions"]["completed"]) == (2, 1)


def test_a_loop_that_is_not_what_the_trace_describes_is_named(serve):
    opened = serve(TURNS, **TALK)
    assert opened.warns("replayed open loop") and opened.ms("arrival_s")[2:4] == [10, 10]
    assert opened.summary["sessions"]["duration_s"]["p50"] == pytest.approx(0.11)
    assert opened.summary["sessions"]["throughput_given_up"] is None
    plain = serve(TURNS, "--closed-loop")
    assert plain.warns("--closed-loop has no effect") and plain.summary["sessions"] is None


def test_clients_start_together_and_take_requests_in_order(serve):
    found = serve([(0, 5, 3), (700, 5, 1), (800, 5, 5), (900, 5, 1)], "--concurrency 2")
    assert found.ms("arrival_s") == [0, 0, 10, 30]
    assert found.warns("arrival times are not used") and not found.warns("too few requests")


def test_clients_that_never_send_are_named(serve):
    assert serve([(0, 5, 3), (700, 5, 1)], "--concurrency 3").warns("figures are those of 2")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--closed-loop --concurrency 2", "Leave one out"),
        ("--concurrency 0", "--concurrency"),
        ("--concurrency 2 --parallel-samples 2", "does not go with"),
        ("--slo session.p90=1m", "needs sessions"),
        ("--slo session.p90=0.5x", "slowdown"),
    ],
)
def test_what_cannot_be_replayed_is_refused(servecast, log, flags, words):
    refused = servecast("replay", log(TURNS), "--step-cost", "base_ms=10", *flags.split(), status=2)
    assert words in refused.err


def test_a_session_objective_reads_back_as_it_is_written():
    for text in ("session.p90=20m", "session.mean=1.25x@tenant=a"):
        assert Objective.parse(str(Objective.parse(text))) == Objective.parse(text)
    with pytest.raises(InputError):
        Objective.parse("ttft.p90=2x")


@pytest.mark.parametrize("users", [4, 60])
def test_the_interactive_response_time_law_holds(users):
    """Users = throughput × (response time + pause), on a light fleet and a saturated one."""
    rng, count, pause_s = np.random.default_rng(0), users * 400, 0.2
    previous = np.maximum(np.arange(count) - users, -1)
    pauses = (rng.exponential(pause_s * NS, count) * (previous >= 0)).astype(np.int64)
    sessions = Sessions(np.arange(count, dtype=np.int32) % users, previous, pauses)
    lengths = rng.integers(1, 40, (2, count), np.int32)
    trace = Trace(np.zeros(count, np.int64), *lengths, sessions=sessions)
    result = replay(trace, deploy({"closed_loop": True, "replicas": 2, "max_num_seqs": 4}), COST)
    ends = result.requests["last_token"]
    all_active = ends[-users:].min()
    counted = ends <= all_active
    response_s = result.latency_ms("e2e")[counted].mean() / 1000
    assert counted.sum() / all_active * NS * (response_s + pause_s) == pytest.approx(
        users, rel=0.04
    )


@pytest.mark.parametrize("router", ["session-affinity", "approximate-prefix", "weighted-prefix"])
def test_a_session_whose_replica_is_lost_moves_once(serve, router):
    turns = [(0, 64, 9), (1, 64, 1), (1000, 96, 1), (2000, 128, 1)]
    flags = f"--replicas 2 --router {router} --tokens-per-hash 32"
    columns = {"session_id": "abbb", "hash_ids": ["[7,8]", "[1,2]", "[1,2,3]", "[1,2,3,4]"]}
    kept = serve(turns, flags, **columns)
    moved = serve(turns, f"{flags} --fail-replica-at-s 0.5", **columns)
    assert kept.column("cached_tokens") == ["0", "0", "64", "96"]
    assert moved.column("cached_tokens") == ["0", "0", "0", "96"]


def test_results_say_what_a_router_rests_on(serve):
    def routed(router, **columns):
        return serve(TURNS, f"--replicas 2 --tokens-per-hash 5 --router {router}", **columns)

    assert routed("prefix-aware", hash_ids=["[1]"] * 5).warns("is an ideal")
    assert routed("session-affinity").warns("has no sessions")
    assert not routed("session-affinity", **TALK).warns("has no sessions")
    assert routed("approximate-prefix").warns("Without hash_ids")
