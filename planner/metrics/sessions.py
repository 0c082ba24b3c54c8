"""How long sessions took, and how much of that the fleet's load added."""

from collections.abc import Iterator, Sequence

import numpy as np

from planner.deployment.slo import Objective
from planner.metrics.groups import served_statistics
from planner.metrics.notices import Code, Notice
from planner.metrics.results import SessionSummary
from planner.replay import Replay
from planner.replay.clients import follows_sessions, has_pauses
from planner.replay.inputs import NS_PER_MS
from planner.simulator.jit import Array
from planner.trace.trace import NS
from planner.trace.turns import added_up

MUCH_GIVEN_UP = 0.1


def session_summary(replay: Replay) -> SessionSummary | None:
    if not (sessions := replay.trace.sessions) or not sessions.count:
        return None
    took = _durations_ns(replay, replay.requests["last_token"])
    served = np.isfinite(took)
    summary = SessionSummary(
        count=sessions.count,
        completed=int(served.sum()),
        duration_s=served_statistics(took / NS),
        slowdown=None,
        throughput_given_up=None,
    )
    if follows_sessions(replay.trace, replay.deployment) and served.any():
        took, idle = took[served], _idle_durations_ns(replay)[served]
        summary["slowdown"] = served_statistics(took / idle)
        summary["throughput_given_up"] = max(0.0, float(1 - idle.sum() / took.sum()))
    return summary


def session_values(replay: Replay, metric: str) -> Array:
    """Each session's milliseconds or slowdown, in the place of its first request. Others are NaN.

    A session with a turn that was not served is infinitely slow.
    """
    values = _durations_ns(replay, replay.requests["last_token"])
    served = np.isfinite(values)
    values[served] /= NS_PER_MS if metric == "session" else _idle_durations_ns(replay)[served]
    return values


def _durations_ns(replay: Replay, ends: Array) -> Array:
    """From a session's first request being sent to the last of these ends."""
    assert replay.trace.sessions
    ids, firsts, session = np.unique(
        replay.trace.sessions.id, return_index=True, return_inverse=True
    )
    spans = ends - replay.requests["arrival"][firsts][session]
    durations = np.full(len(ends), np.nan)
    np.fmax.at(durations, firsts[session], np.where(replay.completed, spans, np.inf))
    durations[firsts[ids < 0]] = np.nan
    return durations


def _idle_durations_ns(replay: Replay) -> Array:
    """Had every request been served as on an idle fleet, with the same pauses."""
    sessions, sent = replay.trace.sessions, replay.requests["arrival"]
    assert sessions
    if not follows_sessions(replay.trace, replay.deployment):
        return _durations_ns(replay, sent + replay.idle_ns)
    waits = np.where(sessions.previous >= 0, sessions.think_ns, sent)
    return _durations_ns(replay, added_up(sessions.previous, waits + replay.idle_ns))


def loop_notices(
    replay: Replay, summary: SessionSummary | None, objectives: Sequence[Objective]
) -> Iterator[Notice]:
    deployment, paused = replay.deployment, has_pauses(replay.trace)
    guarded = any(objective.of_sessions for objective in objectives)
    if deployment.concurrency:
        lost = "arrival times and pauses are" if paused else "arrival times are"
        text = (
            f"With --concurrency the trace's {lost} not used. A slow fleet is sent less, so it "
            "can meet a latency objective and still fall short of your traffic."
        )
        yield Notice(Code.LOOP, text, "Compare its throughput with the rate that you need.")
        if deployment.concurrency > (sent := len(replay.trace)):
            text = (
                f"The trace has too few requests for {deployment.concurrency:,} clients, so these "
                f"figures are those of {sent:,}."
            )
            guess = f"only {sent:,} of the clients sending, as the trace has no more requests"
            yield Notice(Code.LOOP, text, "Use a longer trace, or --copies.", "idle clients", guess)
    elif deployment.closed_loop and not paused:
        text = (
            "--closed-loop has no effect: no turn of this trace has both a session_id and a "
            "think_s, so every request is sent at its arrival time."
        )
        remedy = "Name those columns with --columns, or use --concurrency N."
        yield Notice(Code.LOOP, text, remedy)
    elif not deployment.closed_loop and replay.trace.sessions and replay.trace.sessions.later_turns:
        text = (
            "The trace has sessions, and is replayed open loop: each turn is sent at its arrival "
            "time, even if the one before is unanswered."
        )
        if guarded:
            text += " A session's duration then says little about the fleet."
        remedy = "Add --closed-loop for clients that wait."
        yield Notice(Code.LOOP, text, remedy if paused else "--closed-loop needs think_s too.")
    given_up = summary["throughput_given_up"] if summary else None
    if given_up and given_up >= MUCH_GIVEN_UP and not guarded:
        text = (
            f"The fleet slows its clients, who give up {given_up:.0%} of the throughput that an "
            "idle one would allow. Latencies are those of that lighter load."
        )
        remedy = "Limit it with an objective such as --slo session.p90=1.2x."
        yield Notice(Code.CLIENTS_SLOWED, text, remedy)
