"""The range for the traffic, against fleets that are sized on other samples."""

import numpy as np
import pandas as pd
import pytest

import planner
from benchmarks import traffic_range as benchmark
from planner.sizing.stretches import Stretches
from planner.sizing.trial import Trial
from tests.sizing.workloads import STEP, chat, costs, steady, trace_of

FIXED = {"tp": 1, "max_num_seqs": 64, "max_num_batched_tokens": 2048}
# One request at a time, 100 ms each.
SERIAL = {"tp": 1, "max_num_seqs": 1, "max_num_batched_tokens": 2048, "step_cost": "base_ms=100"}
MAY_MISS = "may miss the SLO on another sample"


def with_bursts(*bursts):
    """Two requests a second for two minutes, and so many more at each of these moments."""
    more = [steady(size, 0).assign(arrival_s=at_s) for at_s, size in bursts]
    return pd.concat([steady(241, 0.5), *more]).sort_values("arrival_s")


def test_one_burst_is_named_with_what_would_do_without_it():
    plan = planner.plan(with_bursts((65.2, 60)), "ttft.max=1050ms", **SERIAL)
    data, stretch = plan.data, plan.data["sampling"]["deciding_stretch"]
    assert data["minimum"]["gpus"] == 6  # ten requests each
    assert stretch["start_s"] < 65.2 < stretch["end_s"] < stretch["start_s"] + 16
    assert stretch["gpus_without"] == 1 == data["gpus_range_traffic"][0]
    assert data["gpus_range_traffic"][1] > 6 and data["sampling"]["log_multiple"] > 10
    assert sum(MAY_MISS in warning for warning in data["warnings"]) == 1


def test_even_traffic_has_no_range_and_no_warning():
    data = planner.plan(steady(3000, 0.04), "ttft.p99=300ms", **SERIAL).data
    assert data["gpus_range_traffic"] == data["gpus_range_overall"] == [3, 3]
    assert data["sampling"]["deciding_stretch"] is None and data["sampling"]["log_multiple"] == 1
    assert not any(MAY_MISS in warning for warning in data["warnings"])


def test_spares_that_cover_the_range_end_the_warning():
    frame, slo = with_bursts((65.2, 30)), "ttft.max=1050ms"
    high = planner.plan(frame, slo, **SERIAL).data["gpus_range_traffic"][1]
    for spare, warned in ((high - 4, True), (high - 3, False)):
        warnings = planner.plan(frame, slo, spare=spare, **SERIAL).data["warnings"]
        assert any(MAY_MISS in warning for warning in warnings) == warned


def test_a_limit_that_lengths_alone_nearly_miss_is_not_cured_by_replicas():
    frame = steady(1200, 0.1, prompt=100)
    frame.loc[[50, 51, 52, 350, 351, 352, 650, 651, 652, 950, 951], "prompt_tokens"] = 2000
    data = planner.plan(frame, "ttft.p99=90ms", step_cost=STEP, **FIXED).data
    assert not data["sampling"]["bounded"]
    assert any("more replicas would not help" in warning for warning in data["warnings"])


def test_where_only_keeping_up_decides_the_range_follows_the_work():
    """195 requests a second need 19.5 replicas, and this rate wanders by a tenth."""
    gaps = np.repeat(1 / np.resize([175, 215], 12), np.resize([875, 1075], 12))
    data = planner.plan(
        steady(len(gaps), 0).assign(arrival_s=gaps.cumsum()), "e2e.p99=1h", **SERIAL
    ).data
    low, high = data["gpus_range_traffic"]
    assert data["minimum"]["gpus"] == 20 and 17 <= low < 20 < high <= 23


def test_requests_that_all_come_at_once_are_not_measured():
    data = planner.plan(steady(40, 0), "ttft.max=1050ms", **SERIAL).data
    assert data["gpus_range_traffic"] == [4, 4] and not data["sampling"]["measured"]


@pytest.mark.parametrize(
    ("slo", "window"),
    [
        ("ttft.p99=150ms", None),
        ("ttft.p90=150ms", "3s"),
        ("ttft.mean=60ms", None),
        ("itl.p95=30ms", None),
        ("itl.p95=30ms", "3s"),
        ("98%:ttft=150ms,tpot=20ms", None),
        ("e2e.p95=900ms@tenant", None),
        ("ttft.p95=150ms@tenant=b", None),
    ],
)
def test_stretches_add_up_to_the_verdict_of_the_whole_trace(slo, window):
    trace = trace_of(chat(900, 90, tenant=np.resize(["a", "b", "a", "a", "c"], 900)))
    search = benchmark.search_for(
        trace, benchmark.Question(FIXED, [slo], slo_window=window), costs()
    )
    fleets = [Trial(search.designs[0], size).to_completion() for size in range(1, 7)]
    stretches = Stretches(search, fleets[0])
    verdicts = [search.outcome(fleet).use <= 1 for fleet in fleets]
    assert verdicts == [(stretches.at(n).excess.sum(axis=1) <= 0).all() for n in range(1, 7)]
    assert len(set(verdicts)) == 2


@pytest.mark.parametrize(("kind", "widest"), [("Poisson", 0.25), ("Cascades", 2.5)])
def test_a_sample_of_the_benchmark(kind, widest):
    found = benchmark.generated(kind, samples=10)
    assert found.covered >= 0.8 and found.width <= widest


@pytest.mark.parametrize("window", ["60s", "20s", "10s", "7s"])
def test_a_stretch_in_which_no_window_begins_is_not_taken_to_be_idle(window):
    """25 requests a second need three replicas in any window of any sample."""
    data = planner.plan(steady(1500, 0.04), "ttft.p99=300ms", slo_window=window, **SERIAL).data
    assert data["gpus_range_traffic"] == [3, 3]


@pytest.mark.parametrize("window", ["60s", "15s"])
def test_a_burst_decides_long_windows_too(window):
    plan = planner.plan(with_bursts((65.2, 60)), "ttft.max=1050ms", slo_window=window, **SERIAL)
    low, high = plan.data["gpus_range_traffic"]
    assert low == 1 and plan.data["minimum"]["gpus"] == 6 < high


@pytest.mark.parametrize(("burst", "longer"), [(8, False), (60, True)])
def test_a_longer_log_is_advised_only_where_it_would_settle_the_count(burst, longer):
    data = planner.plan(with_bursts((65.2, burst)), "ttft.max=1050ms", **SERIAL).data
    (warning,) = (each for each in data["warnings"] if MAY_MISS in each)
    assert ("longer log" in warning) == (data["sampling"]["log_multiple"] > 1) == longer
