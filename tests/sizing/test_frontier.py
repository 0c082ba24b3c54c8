"""Against a step cost so plain that each point can be worked out without a simulator."""

import pandas as pd
import pytest

from planner.cost.select import Costs
from planner.cost.step import StepCost
from planner.errors import InputError
from planner.sizing.frontier import efficient, frontier
from planner.sizing.question import Question
from planner.trace.read import read_trace

RATE, OUTPUT, BASE_MS, TOKEN_MS = 50, 100, 2, 0.5
COSTS = Costs(step=StepCost.parse(f"base_ms={BASE_MS},token_ms={TOKEN_MS}"))
FLEET = {"tp": 1, "max_num_seqs": 1024, "max_num_batched_tokens": 8192}


@pytest.fixture(scope="module")
def steady():
    arrivals = [n / RATE for n in range(40 * RATE)]
    return read_trace(
        pd.DataFrame({"arrival_s": arrivals, "prompt_tokens": 1, "output_tokens": OUTPUT})
    )


def test_points_follow_littles_law_and_the_price(steady):
    points = frontier(steady, Question(FLEET, ["tpot.p99=4ms"], price=["3"]), COSTS)["points"]
    busy = RATE * OUTPUT * TOKEN_MS / 1000  # replicas, were steps to have no fixed part
    assert points[0]["fleet"]["replicas"] == 3 > busy
    for point in points:
        replicas = point["fleet"]["replicas"]
        step_ms = BASE_MS / (1 - busy / replicas)
        assert point["tokens_per_s_per_user"] == pytest.approx(1000 / step_ms, rel=0.1)
        tokens_an_hour = 3600 * RATE * (OUTPUT + 1)
        cost = 3 * replicas / tokens_an_hour * 1e6
        assert point["cost_per_million_tokens"] == pytest.approx(cost, rel=0.01)
    assert {point["fleet"]["met"] for point in points} == {True, False}
    dearer = {**points[0], "cost_per_million_tokens": 1e3}
    assert efficient([dearer, *reversed(points)]) == points


def test_a_gpu_without_a_price_has_no_curve(steady):
    with pytest.raises(InputError, match="no price"):
        frontier(steady, Question(FLEET, ["tpot.p99=4ms"]), COSTS)
