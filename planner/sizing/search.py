"""Finds the cheapest fleet that meets the SLO.

Latency is nearly monotone in replicas, so a few likely designs find a first answer by bisection.
It is not monotone in a scheduler limit, so every design is then tried at the size that would beat
that, but for what `ladders.py` rules out. The order in which replays finish never matters.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from planner.deployment import NO_BUDGET
from planner.engines import engine_of
from planner.sizing import bounds
from planner.sizing.design import Design
from planner.sizing.error_budget import CLEARLY
from planner.sizing.ladders import ladders, rules_out
from planner.sizing.trial import Conditions, Evaluator, Outcome, Trial, Workers

# A router can deal a periodic trace better to fewer replicas, so look beyond the first failure.
LOOKBACK = 3
FIRST_LOAD, MAX_LOAD, LOAD_PRECISION = 1.25, 64.0, 1.02
MOST_COPIED = 50_000_000  # hashes; a request takes as much memory as `HASHES_A_REQUEST`
HASHES_A_REQUEST = 100
LIGHTER_LOADS = (0.5, 0.25, 0.125, 0.0625)
EPSILON = 1e-7  # between expenses that differ
SMALL_BUDGET = 1024  # a small token budget to start from, beside the engine's default


class Preference(NamedTuple):
    """What decides between fleets of equal expense, before their headroom. Less is better."""

    hourly: float  # infinite without a price
    complexity: tuple[bool, ...]
    band: float  # an expert model's layouts differ much in how well they are known


@dataclass(frozen=True)
class Search:
    """A copy made with `replace` searches other designs or sizes, and shares what was tried."""

    evaluator: Evaluator
    designs: Sequence[Design]
    workers: Workers
    by_cost: bool = False
    replicas: int | None = None  # held fixed
    at_least: float = 0  # smaller expenses, without spares, are known to fail
    spare: int = 0  # replicas that are paid for beside those that are replayed
    lookback: int = LOOKBACK  # how many sizes below the best each design is tried at
    thorough: bool = True  # or else only the likely designs are tried below the first of those
    tick: Callable[[], None] = lambda: None
    tried: dict[Trial, Outcome] = field(default_factory=dict)
    _max_useful: dict[tuple[int, str, float], int] = field(default_factory=dict)
    _demands: dict[tuple[float, int], list[bounds.Demand]] = field(default_factory=dict)
    _fewest: dict[tuple[Design, Conditions], int] = field(default_factory=dict)

    def run(self, trials: Iterable[Trial]) -> dict[Trial, Outcome]:
        trials = list(trials)
        new = [trial for trial in dict.fromkeys(trials) if trial not in self.tried]
        for trial, outcome in zip(new, self.workers(new), strict=True):
            self.tried[trial] = outcome
            if outcome.checks:  # it ran to the end, so it answers for both kinds of trial
                self.tried[trial.to_completion()] = self.tried[replace(trial, stop_early=True)] = (
                    outcome
                )
            self.tick()
        return {trial: self.tried[trial] for trial in trials}

    def outcome(self, trial: Trial) -> Outcome:
        return self.run([trial])[trial]

    def best_of(self, trials: Iterable[Trial]) -> Trial | None:
        """Of those that pass: the cheapest, the preferred, the furthest within its limits."""
        return next(iter(self.ranked(trials)), None)

    def first_passing(self, trials: Iterable[Trial]) -> Trial | None:
        """Some trial that passes. One that does costs most, so they go in growing batches."""
        for rung in self._rungs(trials):
            for power in range(len(rung).bit_length()):
                if passed := self.best_of(rung[2**power - 1 : 2 ** (power + 1) - 1]):
                    return passed
        return None

    def highest_passing(self, trials: Iterable[Trial]) -> list[Trial]:
        """All that pass on the first rung on which any does, ranked."""
        return next(filter(None, map(self.ranked, self._rungs(trials))), [])

    def _rungs(self, trials: Iterable[Trial]) -> Iterator[list[Trial]]:
        """Go down all ladders together. Each rung must have missed before the next is taken."""
        left = ladders(trials)
        while left:
            yield [top for top, *_ in left]
            below = (
                [t for t in rest if not rules_out(top.design, self.tried[top], t.design)]
                for top, *rest in left
            )
            left = list(filter(None, below))

    def ranked(self, trials: Iterable[Trial]) -> list[Trial]:
        outcomes = self.run(trials)
        passed = [trial for trial, outcome in outcomes.items() if outcome.met]
        passed.sort(key=lambda t: (self.expense(t), self.preference(t), outcomes[t].use))
        return [replace(trial, stop_early=True) for trial in passed]

    def expense(self, trial: Trial) -> float:
        """The figure being minimized."""
        design, bought = trial.design, trial.replicas + self.spare
        return (design.hourly(bought) or 0) if self.by_cost else design.gpus(bought)

    def preference(self, trial: Trial) -> Preference:
        design = trial.design
        band = round(design.cost.band, 2) if design.has_experts else 0
        return Preference(trial.hourly or math.inf, design.complexity, band)

    def affords(self, design: Design, budget: float) -> int:
        """The most replicas within a budget, which also pays for any prefill pool."""
        none, one = (self.expense(Trial(design, replicas)) for replicas in (0, 1))
        return math.floor((budget - none) / (one - none))

    def sizes(self, design: Design, conditions: Conditions) -> range:
        """The replica counts that bounds leave open."""
        if self.replicas:
            return range(self.replicas, self.replicas + 1)
        key = design.family, design.deployment.router, conditions.load
        if key not in self._max_useful:
            loaded = Trial(design, 1, Conditions(conditions.load))
            self._max_useful[key] = bounds.max_useful_replicas(
                self.evaluator.traffic(loaded.of_trace), loaded.deployment, design.cost.step
            )
        fewest = self._fewest_possible(design, conditions)
        failing = self.affords(design, self.at_least - EPSILON) + self.spare
        fewest = max(min(fewest, self._max_useful[key]), failing + 1)
        return range(fewest, max(fewest, self._max_useful[key]) + 1)

    def _fewest_possible(self, design: Design, conditions: Conditions) -> int:
        if conditions.period_s or conditions.most_reuse or conditions.sample is not None:
            return 1  # other traffic
        if (design, conditions) not in self._fewest:
            if bounds.clients_wait(self.evaluator.trace, design.deployment):
                return 1
            load, length = key = conditions.load, design.deployment.length_limit or NO_BUDGET
            if key not in self._demands:
                trace = self.evaluator.traffic(Conditions(load))
                self._demands[key] = bounds.demands(trace, self.evaluator.objectives, length)
            self._fewest[design, conditions] = bounds.fewest_replicas(
                design, self._demands[key], conditions.slowdown(design)
            )
        return self._fewest[design, conditions]

    def fewest(self, start: Trial) -> Trial | None:
        """The size at which a design passes and one replica fewer does not, from a first guess."""
        sizes = self.sizes(start.design, start.conditions)
        failing, passing, stride = sizes[0] - 1, sizes[-1] + 1, 1
        size = min(max(start.replicas, sizes[0]), sizes[-1])
        while passing - failing > 1:
            if self.outcome(replace(start, replicas=size)).met:
                passing, size = size, size - stride
            else:
                failing, size = size, size + stride
            stride *= 2
            if not failing < size < passing:
                size = (failing + passing) // 2
        return replace(start, replicas=passing) if passing in sizes else None

    def cheapest(self, conditions: Conditions, hint: Trial | None = None) -> Trial | None:
        """A fleet that passes at the least expense. `hint` passed under other conditions."""
        best = self.fewest(replace(hint, conditions=conditions)) if hint else None
        best = best or self._first(conditions)
        while best and (better := self._cheaper(best)):
            best = self.fewest(better)
        return best

    def _cheaper(self, best: Trial) -> Trial | None:
        conditions, budget = best.conditions, self.expense(best) - EPSILON
        likely = list(dict.fromkeys([*self.likely_designs(), *self.sharing_limits(best)]))
        for fewer in range(self.lookback):
            # A likely design that passes saves trying all the others at this size.
            scouts = self.within(likely, conditions, budget, fewer)
            if better := self.first_passing(scouts):
                return better
            if fewer and not self.thorough:
                continue
            trials = self.within(self.designs, conditions, budget, fewer)
            if fewer:
                hopeful = {scout.design.family for scout in scouts if self._holds_up(scout)}
                trials = [t for t in trials if t.design.family in hopeful or self._came_close(t)]
            if better := self.first_passing(trials):
                return better
        return None

    def _holds_up(self, trial: Trial) -> bool:
        """Whether a fleet comes close, or nearer than with one replica more."""
        own, more = self.outcome(trial), self.outcome(replace(trial, replicas=trial.replicas + 1))
        if not (own.clear_miss and more.clear_miss):
            return not own.clear_miss
        if own.checks and more.checks:
            return CLEARLY * own.use < more.use
        return own.clear_miss.ended > CLEARLY * more.clear_miss.ended

    def _came_close(self, trial: Trial) -> bool:
        """With one replica more."""
        outcome = self.tried.get(replace(trial, replicas=trial.replicas + 1))
        return bool(outcome and not outcome.clear_miss)

    @property
    def most_load(self) -> float:
        """That is tried. Sessions are copied, not played faster, so their load takes memory."""
        trace = self.evaluator.trace
        if not trace.sessions:
            return MAX_LOAD
        size = HASHES_A_REQUEST * len(trace) + (len(trace.prefixes.ids) if trace.prefixes else 0)
        return float(min(max(MOST_COPIED // size, 4), MAX_LOAD))

    def breaking_load(self, fleet: Trial) -> tuple[float, float | None]:
        """Close multiples of the traffic at which a fleet that passes still does, and does not."""
        holds, breaks = 1.0, FIRST_LOAD
        # More sessions are more requests to replay, so a step must not overshoot by far.
        stride, most = 2 if self.evaluator.trace.sessions else MAX_LOAD, self.most_load
        while self.outcome(fleet.loaded(breaks)).met:
            if breaks >= most:
                return breaks, None
            holds, breaks = breaks, min(round(breaks**2, 2), stride * breaks, most)
        while breaks / holds > LOAD_PRECISION:
            middle = round(math.sqrt(holds * breaks), 2)
            met = self.outcome(fleet.loaded(middle)).met
            holds, breaks = (middle, breaks) if met else (holds, middle)
        return holds, breaks

    def load_limits(self, fleet: Trial) -> tuple[float | None, float | None]:
        """The same for any fleet. The first is None if it misses under the lightest load tried."""
        if self.outcome(fleet).met:
            return self.breaking_load(fleet)
        for load in LIGHTER_LOADS:
            if self.outcome(fleet.loaded(load)).met:
                holds = round(load * self.breaking_load(fleet.loaded(load))[0], 2)
                return (holds if holds < 1 else load), 1.0  # it may pass again above a miss
        return None, 1.0

    def likely_designs(self) -> list[Design]:
        """In each family, the engine's defaults and a small token budget."""
        likely: dict[tuple[int, bool], Design] = {}
        for design in self.designs:
            small = design.deployment.max_num_batched_tokens <= SMALL_BUDGET
            likely.setdefault((design.family, small), design)
        return list(likely.values())

    def sharing_limits(self, fleet: Trial) -> list[Design]:
        return [design for design in self.designs if design.limits == fleet.design.limits]

    def best_attainable(self, conditions: Conditions) -> list[Trial]:
        """The fleets that come closest to any SLO, replayed to the end."""
        designs: dict[object, Design] = {}
        for design in self.designs:  # the sequence limit does not bind a request that is alone
            batched = self.replicas is not None or _batches_whole_requests(design)
            alike = design if batched else design.deployment.max_num_batched_tokens
            designs.setdefault((design.family, alike), design)
        trials = []
        for design in designs.values():
            sizes = self.sizes(design, conditions)
            # A smaller fleet can be faster, if its batches fill sooner or its caches hit more.
            shifts = range(sizes[-1].bit_length() + 1)
            if not _batches_whole_requests(design):
                shifts = shifts[::2] if self.evaluator.trace.prefixes else shifts[:1]
            counts = dict.fromkeys(max(sizes[-1] >> shift, sizes[0]) for shift in shifts)
            trials += [Trial(design, count, conditions).to_completion() for count in counts]
        return trials

    def _first(self, conditions: Conditions) -> Trial | None:
        largest = (replace(trial, stop_early=True) for trial in self.best_attainable(conditions))
        found = self.by_doubling(conditions) or self.first_passing(largest)
        return self.fewest(found) if found else None

    def by_doubling(self, conditions: Conditions, most: float = math.inf) -> Trial | None:
        """Some likely fleet that passes, found by doubling the expense up to about `most`."""
        likely = self.likely_designs()
        ends = [
            self.expense(Trial(d, self.sizes(d, conditions)[end]))
            for d in likely
            for end in (0, -1)
        ]
        budget, found = min(ends), None
        while likely and not found and budget < 2 * min(max(ends), most):
            trials = self.within(likely, conditions, budget + EPSILON)
            found, budget = self.first_passing(trials), 2 * budget
            hopeless = {trial.design for trial in trials if not found and self._alone(trial)}
            likely = [design for design in likely if design not in hopeless]
        return found

    def _alone(self, trial: Trial) -> bool:
        """Whether it missed with one request at a time, so that more replicas promise little."""
        miss = self.tried[trial].clear_miss
        return bool(miss and miss.peak_running == 1 < trial.design.limits[0])

    def within(
        self, designs: Iterable[Design], conditions: Conditions, budget: float, fewer: int = 0
    ) -> list[Trial]:
        """Each design at the largest size that the budget buys, less `fewer` replicas."""
        trials = []
        for design in designs:
            sizes = self.sizes(design, conditions)
            size = min(self.affords(design, budget), sizes[-1]) - fewer
            if size in sizes:
                trials.append(Trial(design, size, conditions))
        return trials


def _batches_whole_requests(design: Design) -> bool:
    return engine_of(design.deployment).whole_batches
