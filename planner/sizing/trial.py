"""One replay of one fleet, judged against the SLO and stopped as soon as it clearly misses."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from planner.deployment import Deployment
from planner.deployment.setting import MAX_COUNT
from planner.deployment.slo import Objective
from planner.engines import capacity
from planner.metrics import backlog
from planner.metrics.buckets import buckets_of, split_into_buckets
from planner.metrics.scaling import paid_seconds
from planner.metrics.verdict import SloCheck, worst
from planner.replay import Replay, replay
from planner.simulator.jit import Array
from planner.simulator.request import COMPLETED
from planner.simulator.run import SoFar
from planner.sizing.bounds import clients_wait, heaviest_rows, starts_easier_empty
from planner.sizing.design import Design
from planner.sizing.error_budget import CLEARLY, ErrorBudget, Spending
from planner.trace.active import ActiveSessions
from planner.trace.bootstrap import bootstrap
from planner.trace.reuse import with_most_reuse
from planner.trace.shape import scale_rate, window
from planner.trace.trace import Trace

FASTEST = 0.1  # of the central step cost, however wide the band
KEPT_TRACES = 4
PEAKS, SHORTEST_PEAK = 8, 500  # the heaviest eighth is replayed first, if it has so many requests
LOOK_AGAIN = 1.12  # times the work done: each look reads every request that has yet to end


def multiplied(clients: int, load: float) -> int:
    return max(1, math.ceil(round(clients * load, 3)))


@dataclass(frozen=True)
class Conditions:
    load: float = 1.0  # the multiple of the trace's arrival rate, its sessions or its clients
    band_position: float = 0.0  # in the step cost's error band: -1 is the fast end, 1 the slow
    period_s: tuple[float, float] | None = None  # a stretch of the trace, replayed alone
    most_reuse: bool = False  # with as many cache hits as the prompts' lengths make plausible
    sample: int | None = None  # the seed of another sample of the same traffic

    def slowdown(self, design: Design) -> float:
        return max(1 + self.band_position * design.cost.band, FASTEST)

    def traffic(self, trace: Trace) -> Trace:
        if self.sample is not None:
            trace = bootstrap(trace, self.sample)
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


class ClearMiss(NamedTuple):
    """What a fleet had done by the time that it was certain to miss by a tenth."""

    ended: int  # requests
    peak_running: int  # on any rank
    filled_memory: bool  # so far that some request might not have fitted
    queued: bool  # waiting alone made it miss, and nobody was preempted


@dataclass(frozen=True)
class Outcome:
    checks: tuple[SloCheck, ...] = ()  # none if the replay was stopped
    growth_per_s: float = 0.0  # of the backlog; looked for only where every check is met
    hit_rate: float = 0.0  # the share of prompt tokens
    paid_s: tuple[float, ...] = ()  # with an autoscaler, the time with 0, 1, 2… replicas
    clear_miss: ClearMiss | None = None

    @property
    def use(self) -> float:
        return max((check.use for check in self.checks), default=math.inf)

    @property
    def met(self) -> bool:
        return self.use <= 1 and not self.growth_per_s


Workers = Callable[[Sequence[Trial]], Iterable[Outcome]]


class _StoppedEarly(Exception):
    pass


class _Peak(NamedTuple):
    trace: Trace
    budgets: list[ErrorBudget]


class _Prepared(NamedTuple):
    trace: Trace
    budgets: list[ErrorBudget]
    idle_times: dict[Hashable, Array]
    peak: _Peak | None


class Evaluator:
    """Holds the trace, so that a trial is small enough to send to another machine."""

    def __init__(self, trace: Trace, objectives: Sequence[Objective]) -> None:
        self.trace, self.objectives = trace, objectives
        self.abandoned = False
        self._prepared: dict[Conditions, _Prepared] = {}

    def run(self, trial: Trial) -> Outcome:
        trace, budgets, idle_times, peak = self._prepare(trial.of_trace)
        buckets, deployment = [budget.buckets for budget in budgets], trial.deployment
        if clients_wait(trace, deployment):  # a request's window is not known ahead
            budgets = [budget for budget in budgets if not budget.buckets.objective.window_s]
        known = (budget.buckets for budget in budgets)
        divided = [c for c in known if c.objective.metric == "itl" and c.of_request.any()]
        groups = divided[0].groups() if divided else None
        cost = trial.design.cost.scaled(trial.conditions.slowdown(trial.design))
        # A request that is retried starts its stream again, so its pace so far proves nothing.
        stoppable = trial.stop_early and deployment.fail_replica_at_s is None
        try:
            if peak and stoppable and starts_easier_empty(trace, deployment):
                watch = self._watch(trial.design, peak.budgets)
                alone = replay(peak.trace, deployment, cost, watch=watch)
                _stop_if_spent(trial.design, _whole(alone), Spending(peak.budgets))
            watch = self._watch(trial.design, budgets if stoppable else ())
            result = replay(trace, deployment, cost, groups=groups, watch=watch)
        except _StoppedEarly as stopped:
            return Outcome(clear_miss=stopped.args[0])
        result = replace(result, idle_times=idle_times)
        if not np.array_equal(result.requests["arrival"], trace.arrival_ns):
            buckets = [buckets_of(result, objective) for objective in self.objectives]
        hit_rate = int(result.requests["cached"].sum()) / int(result.requests["prompt"].sum())
        outcome = Outcome(tuple(worst(result, each) for each in buckets), hit_rate=hit_rate)
        if result.lives:
            outcome = replace(outcome, paid_s=tuple(paid_seconds(result).tolist()))
        if outcome.met:
            outcome = replace(outcome, growth_per_s=backlog.growth_per_s(result))
        behind = outcome.growth_per_s * trace.span_s > (CLEARLY - 1) * len(trace)
        if outcome.use <= CLEARLY and not behind:
            return outcome
        miss = _clear_miss(trial.design, _whole(result), budgets, behind)
        return replace(outcome, clear_miss=miss)

    def _watch(self, design: Design, budgets: Sequence[ErrorBudget]) -> Callable[[SoFar], None]:
        next_look, spending = 0.0, Spending(budgets)

        def watch(so_far: SoFar) -> None:
            nonlocal next_look
            if self.abandoned:
                raise _StoppedEarly(None)
            if (work := sum(totals.request_steps for totals in so_far.totals)) >= next_look:
                next_look = LOOK_AGAIN * work
                _stop_if_spent(design, so_far, spending)

        return watch

    def traffic(self, conditions: Conditions) -> Trace:
        return self._prepare(conditions).trace

    def _prepare(self, conditions: Conditions) -> _Prepared:
        if not (prepared := self._prepared.get(conditions)):
            trace = conditions.traffic(self.trace)
            buckets = (split_into_buckets(trace, o, trace.arrival_ns) for o in self.objectives)
            budgets = list(map(ErrorBudget, buckets))
            prepared = _Prepared(trace, budgets, {}, _peak(trace, budgets))
            # Replaced, not changed, since other threads are reading it.
            self._prepared = dict([*self._prepared.items(), (conditions, prepared)][-KEPT_TRACES:])
        return prepared


def _peak(trace: Trace, budgets: Sequence[ErrorBudget]) -> _Peak | None:
    """Most fleets that miss do so there, long after the trace has started."""
    count = len(trace) // PEAKS
    if count < SHORTEST_PEAK or trace.prefixes or not any(budget.can_stop for budget in budgets):
        return None
    rows = heaviest_rows(trace, count)
    peak = trace.take(np.arange(rows.start, rows.stop))
    return _Peak(peak, [budget.of_rows(rows) for budget in budgets])


def _whole(result: Replay) -> SoFar:
    totals = tuple(pool.measured.totals for pool in (result, result.prefill) if pool)
    return SoFar(result.requests, result.requests["arrival"], totals)


def _stop_if_spent(design: Design, so_far: SoFar, spending: Spending) -> None:
    if spending.proves_miss(so_far):
        raise _StoppedEarly(_clear_miss(design, so_far, spending.budgets))


def _clear_miss(
    design: Design, so_far: SoFar, budgets: Sequence[ErrorBudget], behind: bool = False
) -> ClearMiss:
    requests, filled = so_far.requests, False
    for pool, totals in zip(design.pools, so_far.totals, strict=True):
        room = capacity(pool)
        longest = room.plan.blocks_for(int(requests["length"].max()))
        filled |= bool(room.blocks and totals.peak_blocks + longest >= room.blocks)
    waited = behind or any(budget.spent_by_waiting(so_far) for budget in budgets)
    return ClearMiss(
        ended=int(np.count_nonzero(requests["status"] >= COMPLETED)),
        peak_running=max(int(totals.peak_running) for totals in so_far.totals),
        filled_memory=filled,
        queued=waited and not requests["preemptions"].any(),
    )
