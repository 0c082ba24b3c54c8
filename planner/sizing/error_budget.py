"""How much lateness an objective forgives, so that a replay can stop once that is spent."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import numpy as np

from planner.metrics.buckets import Buckets, rank
from planner.replay.inputs import NS_PER_MS
from planner.simulator.jit import Array
from planner.simulator.request import COMPLETED
from planner.simulator.run import SoFar

CLEARLY = 1.1  # times a limit: a miss by less may be chance, and says nothing of other fleets


class ErrorBudget:
    def __init__(self, buckets: Buckets) -> None:
        self.buckets, objective = buckets, buckets.objective
        sizes = buckets.total()
        mean = objective.percentile is None
        self.allowed = sizes if mean else sizes - 1 - np.floor(rank(objective, sizes))
        self.can_stop = objective.metric != "itl" and not objective.of_sessions

    def of_rows(self, rows: slice) -> "ErrorBudget":
        """For these requests alone, which may spend all of it."""
        part = copy(self)
        part.buckets = replace(self.buckets, of_request=self.buckets.of_request[rows])
        return part

    def spent_by_waiting(self, so_far: SoFar) -> bool:
        """Whether waits for a first token alone prove a clear miss."""
        limits = [ms for metric, ms in self.buckets.objective.limits_ms if metric != "tpot"]
        if not (self.can_stop and limits):
            return False
        use = _so_far_ms(so_far.requests, so_far.sent, "ttft") / (CLEARLY * min(limits))
        return bool((self.buckets.total(self._charge(use)) > self.allowed).any())

    def charges(self, requests: Array, sent: Array) -> Array:
        """What each request has spent of it, at least."""
        limits = self.buckets.objective.limits_ms
        use = np.maximum.reduce(
            [_so_far_ms(requests, sent, m) / (CLEARLY * ms) for m, ms in limits]
        )
        use[requests["status"] > COMPLETED] = np.inf
        return self._charge(use)

    def _charge(self, use: Array) -> Array:
        return use if self.buckets.objective.percentile is None else use > 1


class Spending:
    """Of one replay. The leading requests that have ended are charged once, and not read again."""

    def __init__(self, budgets: Sequence[ErrorBudget]) -> None:
        self.budgets = [budget for budget in budgets if budget.can_stop]
        self.left = [budget.allowed.astype(float) for budget in self.budgets]
        self.settled = 0

    def proves_miss(self, so_far: SoFar) -> bool:
        """Whether the requests so far prove a clear one."""
        rows = slice(self.settled, None)
        requests, sent = so_far.requests[rows], so_far.sent[rows]
        ended = int(np.append(requests["status"] >= COMPLETED, False).argmin())
        for budget, left in zip(self.budgets, self.left, strict=True):
            charges, buckets = budget.charges(requests, sent), budget.of_rows(rows).buckets
            if (buckets.total(charges) > left).any():
                return True
            left -= buckets.total(charges[:ended])
        self.settled += ended
        return False


def _so_far_ms(requests: Array, sent: Array, metric: str) -> Array:
    """A floor under each request's latency, from the tokens that it has had."""
    if metric == "tpot":
        gaps = np.maximum(requests["length"] - requests["prompt"] - 1, 1)
        ns = (requests["last_token"] - requests["first_token"]) / gaps
    else:
        ns = requests["first_token" if metric == "ttft" else "last_token"] - sent
    return np.where(requests["num_tokens"] > requests["prompt"], ns / NS_PER_MS, 0)
