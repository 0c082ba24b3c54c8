"""The search for a scaling rule, against a grid of rules and against arithmetic."""

import shlex
from itertools import product

import numpy as np
import pandas as pd
import pytest

import planner
from planner.cost.profile import Cost
from planner.cost.step import StepCost
from planner.deployment import Autoscale
from planner.engines import deploy
from planner.engines.servers import read_server
from planner.errors import InputError
from planner.replay import replay
from planner.report import autoscaling, document
from planner.sizing import shortlist
from planner.sizing.billing import Tariff
from planner.sizing.question import Question
from planner.trace.read import read_trace

SLO = "ttft.p99=3s"
LIMITS = {"max_num_seqs": 8, "max_num_batched_tokens": 4096, "router": "least-loaded"}
FLEET = LIMITS | {"step_cost": "base_ms=100,token_ms=0.1"}
QUICK = "startup=30s,cooldown=60s"


@pytest.fixture(scope="module")
def hill(tmp_path_factory):
    """Fifty minutes that rise from 0.3 requests a second to 3, and fall again."""
    rng, times = np.random.default_rng(0), np.arange(3000.0)
    arrived = np.cumsum(0.3 + 2.7 * np.sin(times / 3000 * np.pi) ** 4)
    arrival = np.interp(np.sort(rng.uniform(0, arrived[-1], int(arrived[-1]))), arrived, times)
    path = tmp_path_factory.mktemp("hill") / "hill.csv"
    frame = {"arrival_s": arrival.round(3), "prompt_tokens": 100, "output_tokens": 100}
    pd.DataFrame(frame).to_csv(path, index=False)
    return path


def planned(hill, **asked):
    return planner.plan(hill, SLO, **FLEET | asked)


@pytest.fixture(scope="module")
def searched(hill):
    return planned(hill, search="autoscale", autoscale=QUICK, price=4, reserved_price=2)


def test_its_command_repeats_it_and_meets_the_slo_in_every_window(searched, servecast):
    found = searched.data["autoscaling"]
    replayed = servecast(*shlex.split(found["replay_command"])[1:], "--json").json
    assert replayed["gpu_hours"] == found["gpu_hours"] < 0.8 * found["fixed_gpu_hours"]
    assert [(row["window_s"], row["met"]) for row in replayed["slo"]] == [(300, True)]
    assert found["met"] and Autoscale.parse(found["rule"]).startup_s == 30
    assert searched.data["schedule"] and "autoscale" not in searched.data["recommended"]["settings"]
    asked = {"--search", "autoscale", QUICK, "--reserved-price"}
    assert asked <= set(shlex.split(searched.data["reproduce"]["command"]))


def test_a_check_replays_the_rule(searched, hill, servecast):
    planned, same = searched.data["autoscaling"], searched.check(hill)
    assert same["autoscaling"]["gpu_hours"] == planned["gpu_hours"]
    assert same["met"] and same["next_step"]["action"] == "keep"
    # The peak comes at once: a fixed fleet has room for it, and the rule is too late.
    frame = pd.read_csv(hill)
    sudden = frame[(frame.arrival_s < 500) | (frame.arrival_s > 1400)]
    found = searched.check(sudden)
    assert found["fleet"]["met"] and found["missed"] == ["predicted"]
    assert found["next_step"]["action"] == "plan again"
    searched.save("scaled")
    sudden.to_csv(path := hill.with_name("sudden.csv"), index=False)
    assert "under its scaling rule" in servecast("plans", "check", "scaled", path, status=3).out


def test_a_check_raises_a_ceiling_that_binds(hill):
    plan = planned(hill, autoscale=f"min=2,max=6,target=4,{QUICK}")
    found = plan.check(hill, copies=2)
    step = found["next_step"]
    assert (found["missed"], step["action"]) == (["predicted"], "add replicas")
    rule = f"min=2,max={step['replicas']},target=4,{QUICK}"
    assert planner.predict(hill, SLO, slo_window="300s", autoscale=rule, copies=2, **FLEET).met


def test_a_rule_is_not_taken_for_slower_steps(hill):
    cost = {"step_cost": "base_ms=50,token_ms=3"}
    plan = planned(hill, autoscale=f"min=1,max=12,target=3,{QUICK}", **cost)
    found = plan.data["autoscaling"]
    ran = {"autoscale": found["rule"], "replicas": found["start_replicas"]}
    served = planner.predict(hill, **FLEET | cost | ran).requests
    checked = plan.check(pd.read_csv(hill).assign(ttft_ms=served.ttft_ms, e2e_ms=served.e2e_ms))
    assert checked["step_costs"]["factor"] == pytest.approx(1, abs=0.01) and checked["met"]


def test_manifests_start_at_the_size_that_was_replayed(hill, tmp_path):
    fleet = {"model": "qwen3-8b", "gpu": "h100", "tp": 1, "kv_offloading_size": 0}
    plan = planned(hill, autoscale=f"min=1,max=12,target=2,{QUICK}", **fleet)
    found = plan.data["autoscaling"]
    assert found["replica_count"]["peak"] > found["fixed_replicas"]
    plan.manifests(tmp_path)
    assert read_server(tmp_path).settings["replicas"] == found["fixed_replicas"]


def test_no_rule_on_a_grid_is_much_cheaper(hill):
    found = planned(hill, search="autoscale", autoscale=QUICK).data["autoscaling"]
    size, passing, trace = found["fixed_replicas"], [], read_trace(hill)
    windows = (trace.arrival_ns - trace.arrival_ns[0]) // (300 * 10**9)
    for floor, ceiling, target in product((1, 2, 3), (size - 1, size, size + 2), (3, 4, 5, 6, 8)):
        rule = f"min={floor},max={ceiling},target={target},{QUICK}"
        fleet = deploy(LIMITS | {"autoscale": rule, "replicas": min(size, ceiling)})
        result = replay(trace, fleet, Cost.given(StepCost.parse(FLEET["step_cost"])))
        ttft, end = pd.Series(result.latency_ms("ttft")), result.requests["last_token"].max()
        if ttft.groupby(windows).quantile(0.99).max() <= 3000:
            passing.append((result.lives.gone.clip(0, end) - result.lives.asked).sum() / 3600e9)
    assert found["gpu_hours"] <= 1.05 * min(passing)
    assert found["cost_per_month"] is None and found["reserved_replicas"] is None


def test_no_other_reservation_costs_less(searched):
    found = searched.data["autoscaling"]
    paid = searched.autoscaling["replicas"]
    costs = [730 * (2 * kept + 4 * (paid - kept).clip(0).mean()) for kept in range(9)]
    assert found["reserved_replicas"] == np.argmin(costs) > 0
    assert found["cost_per_month"] == pytest.approx(min(costs), rel=0.01)
    assert found["fixed_cost_per_month"] == 730 * 2 * found["fixed_replicas"]
    assert found["saving_per_month"] == pytest.approx(
        found["fixed_cost_per_month"] - found["cost_per_month"]
    )


def test_a_replica_is_reserved_if_it_runs_for_longer_than_its_discount():
    # One replica always, a second for 70% of the time, and a third for 20%.
    paid_s = (0, 30, 50, 20)
    tariff = Tariff(on_demand=10, reserved=6, prefill=5, priced=True)
    assert (tariff.to_reserve(paid_s), tariff.hourly(paid_s)) == (2, 5 + 2 * 6 + 0.2 * 10)
    dearer = Tariff(on_demand=10, reserved=11, prefill=0, priced=True)
    assert (dearer.to_reserve(paid_s), dearer.hourly(paid_s), dearer.fixed_hourly(3)) == (0, 19, 30)


def test_the_report_says_what_to_reserve_and_what_that_saves(searched):
    found, page = searched.data["autoscaling"], document.as_markdown(searched.data)
    assert f"{found['saving_per_month']:,.0f}" in page and "rent the rest on demand" in page


def test_the_rule_also_holds_with_the_headroom(hill, searched):
    asked = {"search": "autoscale", "autoscale": f"min=2,{QUICK}", "headroom": 0.5}
    found = planned(hill, **asked).data["autoscaling"]
    assert Autoscale.parse(found["rule"]).min >= 2
    assert found["gpu_hours"] > searched.data["autoscaling"]["gpu_hours"]
    fleet = FLEET | {"autoscale": found["rule"], "replicas": found["fixed_replicas"]}
    assert planner.predict(hill, SLO, slo_window="5m", rate_scale=1.5, **fleet).met


@pytest.mark.parametrize(
    ("asked", "remedy"),
    [
        ({"autoscale": "max=9,target=50"}, "--search autoscale looks"),
        ({"autoscale": "max=2", "search": "autoscale"}, "Raise its max"),
    ],
)
def test_a_rule_that_misses_is_said_to(hill, asked, remedy):
    plan = planned(hill, **asked)
    assert not plan.data["autoscaling"]["met"] and remedy in plan.data["warnings"][0]
    assert "does not meet the SLO" in document.as_markdown(plan.data)


def test_a_fleet_that_should_not_scale_is_given_its_reserved_cost(hill):
    plan = planned(hill, search="autoscale", autoscale=QUICK, price=40, reserved_price=1)
    monthly = 730 * plan.data["autoscaling"]["fixed_replicas"]
    text = document.as_markdown(plan.data).replace("\\", "")
    assert autoscaling.sizes(Autoscale(min=4, max=4, target=1)) == "4 replicas"
    assert "does not pay" in text and f"Reserved, those cost ${monthly:,} a month" in text


def test_todays_fleet_may_be_autoscaled(hill):
    today = planned(hill, current="autoscale=max=9;target=4", price=1).data["current"]
    size = today["predicted"]["replica_count"]
    assert today["gpus"] == size["peak"] > size["mean"]
    assert today["cost_per_month"] == pytest.approx(730 * size["mean"])


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"search": ["autoscale"], "spare": 1}, "--headroom instead"),
        ({"search": ["autoscale=max=3"]}, "takes no values"),
        ({"reserved_price": ["2"]}, "Add --search autoscale"),
        ({"search": ["autoscale"], "reserved_price": ["-2"]}, "--reserved-price is -2"),
        ({"settings": {"autoscale": "startup=9s"}}, "needs max and target"),
    ],
)
def test_a_question_that_cannot_be_answered_is_refused(asked, cause):
    with pytest.raises(InputError, match=cause):
        Question(slo=[SLO], **asked)


def test_a_reserved_price_needs_a_price_on_demand(hill):
    with pytest.raises(InputError, match="two prices"):
        planned(hill, search="autoscale", reserved_price=2, gpu="h100")


def test_a_long_traces_design_is_chosen_at_its_peak(hill, searched, monkeypatch):
    monkeypatch.setattr(shortlist, "LONG", 1000)
    monkeypatch.setattr(shortlist, "STRETCH", 500)
    asked = {"search": ["autoscale", "max-num-seqs=2,8"], "max_num_seqs": None}
    plan = planned(hill, autoscale=QUICK, price=4, reserved_price=2, **asked).data
    assert plan["recommended"]["max_num_seqs"] == 8
    assert plan["autoscaling"]["rule"] == searched.data["autoscaling"]["rule"]
    assert any("busiest 500 requests" in warning for warning in plan["warnings"])
    asked = {"search": ["autoscale", "block-size=16,32"]}
    rivals = planned(hill, autoscale=QUICK, price=4, **asked).data["alternatives"]
    assert [bool(rival["recommended"]) for rival in rivals] == [True, True]
