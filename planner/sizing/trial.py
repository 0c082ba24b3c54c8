"""One replay of one fleet, judged against the SLO and stopped as soon as it cannot pass."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from planner.deployment import Deployment
from planner.deployment.setting import MAX_COUNT
from planner.deployment.slo import Objective
from planner.metrics import backlog
from planner.metrics.buckets import buckets_of, split_into_buckets
from planner.metrics.scaling import paid_seconds
from planner.metrics.verdict import SloCheck, worst
from planner.replay import replay
from planner.simulator.jit import Array
from planner.sizing.bounds import ErrorBudget, clients_wait
from planner.sizing.design import Design
from planner.trace.active import ActiveSessions
from planner.trace.reuse import with_most_reuse
from planner.trace.shape import scale_rate, window
from planner.trace.trace import Trace

FASTEST = 0.1  # of the central step cost, however wide the band
KEPT_TRACES = 4


def multiplied(clients: int, load: float) -> int:
    return max(1, math.ceil(round(clients * load, 3)))


@dataclass(frozen=True)
class Conditions:
    load: float = 1.0  # the multiple of the trace's arrival rate, its sessions or its clients
    band_position: float = 0.0  # in the step cost's error band: -1 is the fast end, 1 the slow
    period_s: tuple[float, float] | None = None  # a stretch of the trace, replayed alone
    most_reuse: bool = False  # with as many cache hits as the prompts' lengths make plausible

    def slowdown(self, design: Design) -> float:
        return max(1 + self.band_position * design.cost.band, FASTEST)

    def traffic(self, trace: Trace) -> Trace:
        if not isinstance(trace, ActiveSessions):
            trace = scale_rate(window(trace, *self.period_s) if self.period_s else trace, self.load)
        elif self.load != 1:
            trace = trace.draw.active(multiplied(trace.active, self.load))
        return with_most_reuse(trace) if self.most_reuse else trace


@dataclass(frozen=True)
class Trial:
    design: Design
    replicas: int
    conditions: Conditions = Conditions()
    stop_early: bool = True

    @property
    def deployment(self) -> Deployment:
        deployment = self.design.at(self.replicas)
        if clients := deployment.concurrency:
            clients = min(multiplied(clients, self.conditions.load), MAX_COUNT)
            return replace(deployment, concurrency=clients)
        return deployment

    @property
    def of_trace(self) -> Conditions:
        """Those that change the trace. More clients share the same requests."""
        load = 1.0 if self.design.deployment.concurrency else self.conditions.load
        return replace(self.conditions, load=load, band_position=0)

    @property
    def gpus(self) -> int:
        return self.design.gpus(self.replicas)

    @property
    def hourly(self) -> float | None:
        return self.design.hourly(self.replicas)

    def to_completion(self) -> "Trial":
        return replace(self, stop_early=False)

    def loaded(self, multiple: float) -> "Trial":
        load = round(self.conditions.load * multiple, 9)
        return replace(self, conditions=replace(self.conditions, load=load))


@dataclass(frozen=True)
class Outcome:
    checks: tuple[SloCheck, ...] = ()  # none if the replay was stopped
    growth_per_s: float = 0.0  # of the backlog; looked for only where every check is met
    hit_rate: float = 0.0  # the share of prompt tokens
    paid_s: tuple[float, ...] = ()  # with an autoscaler, the time with 0, 1, 2… replicas

    @property
    def use(self) -> float:
        return max((check.use for check in self.checks), default=math.inf)

    @property
    def met(self) -> bool:
        return self.use <= 1 and not self.growth_per_s


Workers = Callable[[Sequence[Trial]], Iterable[Outcome]]


class _StoppedEarly(Exception):
    pass


class Evaluator:
    """Holds the trace, so that a trial is small enough to send to another machine."""

    def __init__(self, trace: Trace, objectives: Sequence[Objective]) -> None:
        self.trace, self.objectives = trace, objectives
        self.abandoned = False
        self._prepared: dict[Conditions, tuple[Trace, list[ErrorBudget]]] = {}

    def run(self, trial: Trial) -> Outcome:
        trace, budgets = self._prepare(trial.of_trace)
        buckets = [budget.buckets for budget in budgets]
        if clients_wait(trace, trial.design.deployment):  # a request's window is not known ahead
            budgets = [budget for budget in budgets if not budget.buckets.objective.window_s]
        known = (budget.buckets for budget in budgets)
        divided = [c for c in known if c.objective.metric == "itl" and c.of_request.any()]

        # A request that is retried starts its stream again, so its pace so far proves nothing.
        stoppable = trial.stop_early and trial.design.deployment.fail_replica_at_s is None

        def watch(requests: Array) -> None:
            if self.abandoned or (stoppable and any(b.spent(requests) for b in budgets)):
                raise _StoppedEarly

        cost = trial.design.cost.scaled(trial.conditions.slowdown(trial.design))
        groups = divided[0].groups() if divided else None
        try:
            result = replay(trace, trial.deployment, cost, groups=groups, watch=watch)
        except _StoppedEarly:
            return Outcome()
        if not np.array_equal(result.requests["arrival"], trace.arrival_ns):
            buckets = [buckets_of(result, objective) for objective in self.objectives]
        hit_rate = int(result.requests["cached"].sum()) / int(result.requests["prompt"].sum())
        outcome = Outcome(tuple(worst(result, each) for each in buckets), hit_rate=hit_rate)
        if result.lives:
            outcome = replace(outcome, paid_s=tuple(paid_seconds(result).tolist()))
        return (
            replace(outcome, growth_per_s=backlog.growth_per_s(result)) if outcome.met else outcome
        )

    def traffic(self, conditions: Conditions) -> Trace:
        return self._prepare(conditions)[0]

    def _prepare(self, conditions: Conditions) -> tuple[Trace, list[ErrorBudget]]:
        if not (prepared := self._prepared.get(conditions)):
            trace = conditions.traffic(self.trace)
            prepared = (
                trace,
                [
                    ErrorBudget(split_into_buckets(trace, o, trace.arrival_ns))
                    for o in self.objectives
                ],
            )
            # Replaced, not changed, since other threads are reading it.
            self._prepared = dict([*self._prepared.items(), (conditions, prepared)][-KEPT_TRACES:])
        return prepared
