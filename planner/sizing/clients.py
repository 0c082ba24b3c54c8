"""Clients that wait for their answers: what a slow fleet costs them, and how many it carries."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from planner.deployment import Deployment
from planner.errors import InputError
from planner.metrics.notices import Code, Notice
from planner.replay import Replay, replay
from planner.replay.clients import has_pauses
from planner.replay.idle import one_replica
from planner.sizing.bounds import clients_wait
from planner.sizing.fleets import FleetDescriber
from planner.sizing.question import Question
from planner.sizing.results.agents import SessionCapacity, WaitingClients
from planner.sizing.search import Search
from planner.sizing.trial import Conditions, Evaluator, Trial, multiplied
from planner.trace.active import ActiveSessions, draw_of
from planner.trace.options import Shape
from planner.trace.trace import Trace

GUARD = "session.p90=1.5x"
FIRST_GUESS = 16  # active sessions, at least


def guarded(question: Question, trace: Trace) -> Question:
    """Limits on latency alone favour a fleet so slow that its clients send less."""
    follows = question.given().get("closed_loop") and has_pauses(trace)
    if not follows or any(objective.of_sessions for objective in question.objectives()):
        return question
    return replace(question, slo=[*question.slo, GUARD])


def waiting_clients(
    describer: FleetDescriber, fleet: Trial, asked: Question
) -> WaitingClients | None:
    deployment = fleet.deployment
    if not clients_wait(describer.trace, deployment):
        return None
    predicted = describer.describe(fleet)["predicted"]
    if deployment.concurrency:
        given_up = _given_up_by_clients(describer.replay(fleet))
    else:
        sessions = predicted.get("sessions")
        given_up = sessions["throughput_given_up"] if sessions else None
    return {
        "concurrency": deployment.concurrency,
        "requests_per_s": predicted["requests_per_s"],
        "throughput_given_up": given_up,
        "default_objective": None if describer.question is asked else GUARD,
    }


def _given_up_by_clients(result: Replay) -> float | None:
    """So many clients send at a rate that is inverse to their mean latency."""
    alone = replay(
        result.trace, replace(one_replica(result.deployment), concurrency=1), result.cost
    )
    if not (served := result.completed & alone.completed).any():
        return None
    idle, loaded = (each.latency_ms("e2e")[served].sum() for each in (alone, result))
    return max(0.0, float(1 - idle / loaded))


def unguarded(question: Question, clients: WaitingClients | None) -> Iterator[Notice]:
    limited = {metric for each in question.objectives() for metric, _ in each.limits_ms}
    paced = limited & {"e2e", "session", "slowdown"} or ("ttft" in limited and len(limited) > 1)
    if clients and clients["concurrency"] and not paced:
        yield Notice(
            Code.CLIENTS_SLOWED,
            "The SLO does not limit how long a whole answer takes, so a fleet can pass by "
            "slowing its clients.",
            "Add an objective on e2e.",
            guess="clients that do not mind being slowed, as the SLO does not limit whole answers",
        )


def session_capacity(
    search: Search, fleet: Trial, describer: FleetDescriber, slow_end: float = 1.0
) -> SessionCapacity | None:
    """The most sessions that can be kept active, where the plan is about sessions."""
    drawn = describer.trace
    if fleet.deployment.concurrency:  # its clients set the load
        return None
    if not isinstance(drawn, ActiveSessions):
        if not (guess := _about_as_busy(drawn, fleet.deployment)):
            return None
        drawn, evaluator = guess, Evaluator(guess, search.evaluator.objectives)
        search = Search(evaluator, [fleet.design], lambda trials: map(evaluator.run, trials))
    central, slow = (
        heaviest(search, Trial(fleet.design, fleet.replicas, Conditions(1.0, at)), drawn.active)
        for at in (0.0, slow_end)
    )
    most, at_slow_end = (
        multiplied(drawn.active, found.conditions.load) if found else 0 for found in (central, slow)
    )
    origin = describer.origin.with_flag("--active-sessions", str(max(most, 1)))
    return {
        "active_sessions": most,
        "at_slow_end": min(at_slow_end, most),
        "limit_found": not central or central.conditions.load < search.most_load,
        "replay_command": replace(describer, origin=origin).replay_command(fleet),
    }


def _about_as_busy(trace: Trace, deployment: Deployment) -> ActiveSessions | None:
    if deployment.closed_loop and has_pauses(trace):
        with suppress(InputError):  # sessions without a length cannot be kept active
            draw = draw_of(trace, Shape(seed=deployment.seed))
            active = len(draw.pool) * draw.pool.mean_duration_s / max(trace.span_s, draw.duration_s)
            return draw.active(max(FIRST_GUESS, round(active)))
    return None


def heaviest(search: Search, fleet: Trial, active: int) -> Trial | None:
    """The fleet under the most load found that it holds, below any at which it was seen to miss."""
    missed = None
    while not search.outcome(fleet).met:
        missed = fleet.conditions.load
        if multiplied(active, missed) == 1:
            return None
        fleet = fleet.loaded(0.5)
    heavier = fleet.loaded(search.breaking_load(fleet)[0])
    return fleet if missed and heavier.conditions.load >= missed else heavier
