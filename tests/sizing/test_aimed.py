"""Aiming finds the headroom that bisection does, however latency grows with load."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from planner.sizing import aimed
from planner.sizing.search import Search
from planner.sizing.trial import Outcome, Trial

# The share of its limit that a fleet uses, by the share that it has of the most load it holds.
CURVES = {
    "a knee": lambda share: 0.25 + 0.75 * share**5,
    "a cliff": lambda share: 0.999 if share <= 1 else math.inf,
    "nearly flat": lambda share: share**0.01,
}


def searching(curve, most, replayed):
    def run(trial):
        use = curve(trial.conditions.load / most)
        if use > 1.1:
            return Outcome()  # stopped early
        replayed.append(trial.conditions.load)
        return Outcome((SimpleNamespace(use=use),))

    evaluator = SimpleNamespace(trace=SimpleNamespace(sessions=None))
    return Search(evaluator, [], lambda trials: map(run, trials))


@pytest.mark.parametrize("name", CURVES)
def test_it_agrees_with_bisection(name):
    fleet, by_aim, by_halves = Trial(None, 1), [], []
    for most in [*np.geomspace(0.02, 200, 60).tolist(), 0.999, 1.0, 0.0625, 64]:
        before = len(by_aim)
        found = aimed.load_limits(searching(CURVES[name], most, by_aim), fleet, most >= 1)
        assert found == searching(CURVES[name], most, by_halves).load_limits(fleet), most
        assert len(by_aim) - before < 20
    assert name != "a knee" or len(by_aim) < 0.7 * len(by_halves)
