"""How each stretch of a trace fares on a fleet of each size, from one replay for each size."""

from dataclasses import dataclass, replace

import numpy as np

from planner.metrics import backlog
from planner.metrics.buckets import OUTSIDE, Buckets, bucket_samples, buckets_of, by_bucket, rank
from planner.replay import Replay, replay
from planner.simulator.jit import Array
from planner.sizing.bounds import clients_wait
from planner.sizing.search import Search
from planner.sizing.trial import Trial
from planner.trace.bootstrap import stretch_edges
from planner.trace.trace import NS

FEWEST_WINDOWS = 6  # fewer are too few to draw from, so their stretches are drawn apart


@dataclass(frozen=True)
class Scores:
    """A column for each stretch. Any mix of stretches meets the SLO if no row's sum is positive."""

    excess: Array  # late samples beyond the share that is forgiven; a row for each bucket
    use: Array  # of a limit, were this stretch to spend all that the whole trace is forgiven
    capacity: float = 1.0  # the share of the requests that the fleet keeps up with


class Stretches:
    def __init__(self, search: Search, fleet: Trial) -> None:
        self.search, self.fleet = search, fleet
        self.trace = trace = search.evaluator.trace
        sent = trace.arrival_ns
        if clients_wait(trace, fleet.deployment):
            sent = replay(trace, fleet.deployment, fleet.design.cost).requests["arrival"]
        edges = stretch_edges(np.sort(sent))
        self.of_request = np.searchsorted(edges, sent, side="right") - 1
        self.edges_ns = edges - edges[0]
        self.scored: dict[int, Scores] = {}

    def __len__(self) -> int:
        return len(self.edges_ns) - 1

    def at(self, replicas: int) -> Scores:
        if replicas not in self.scored:
            self.scored[replicas] = self._score(replicas)
            self.search.tick()
        return self.scored[replicas]

    def _score(self, replicas: int) -> Scores:
        objectives = self.search.evaluator.objectives
        groups = self.of_request + 1 if any(o.metric == "itl" for o in objectives) else None
        deployment = replace(self.fleet, replicas=replicas).deployment
        result = replay(self.trace, deployment, self.fleet.design.cost, groups=groups)
        parts = [self._of_objective(result, buckets_of(result, o)) for o in objectives]
        excess, use = (np.concatenate(each) for each in zip(*parts, strict=True))
        scores = Scores(excess[(excess > 0).any(axis=1)], use.max(axis=0, initial=0))
        if replicas < self.fleet.replicas and (excess.sum(axis=1) <= 0).all():
            behind = backlog.growth_per_s(result) * self.edges_ns[-1] / 1e9 / len(self.trace)
            return replace(scores, capacity=max(1 - behind, 0.1))
        return scores

    def _of_objective(self, result: Replay, buckets: Buckets) -> tuple[Array, Array]:
        objective, stretch, shape = buckets.objective, self.of_request, (len(buckets), len(self))
        inside, size = buckets.of_request != OUTSIDE, len(buckets) * len(self)
        shown = np.arange(len(self))  # the column that stands for each stretch
        if objective.window_s and objective.window_s * NS * FEWEST_WINDOWS <= self.edges_ns[-1]:
            # A window is judged whole, with the stretch in which it begins and any that it covers.
            begins = np.full(len(buckets), len(self))
            np.minimum.at(begins, buckets.of_request[inside], stretch[inside])
            stretch = begins[buckets.of_request]
            shown[self.of_request[inside]] = 0
            np.maximum.at(shown, self.of_request[inside], stretch[inside])
        cells = np.where(inside, buckets.of_request * len(self) + stretch, OUTSIDE)
        values, counts, cell = bucket_samples(
            result, Buckets(objective, cells, np.zeros(size), np.zeros(size))
        )
        use = values if objective.attainment else values / objective.limit_ms
        samples = np.bincount(cell, counts, size).reshape(shape)
        total = samples.sum(axis=1, keepdims=True).clip(1)
        if objective.percentile is None:
            spent = np.bincount(cell, use.clip(max=1e12) * counts, size).reshape(shape)
            return (spent - samples)[:, shown], (spent / total)[:, shown]
        forgiven = total - 1 - np.floor(rank(objective, total))
        late = np.bincount(cell, (use > 1) * counts, size).reshape(shape)
        enough, worst = samples > forgiven, np.zeros(shape)
        places = np.cumsum(samples).reshape(shape) - 1 - forgiven
        worst[enough] = by_bucket(use, counts, cell, size)[0].at(places[enough])
        return (late - (forgiven + 1e-6) * samples / total)[:, shown], worst[:, shown]
