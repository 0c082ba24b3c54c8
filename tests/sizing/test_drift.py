"""`plans check` finds the change that was made, and plans from metrics say what they rest on."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import planner
from benchmarks.exporter import Served, of_pod, reply, vllm
from planner.cost.profile import Cost
from planner.cost.step import StepCost
from planner.deployment.slo import Objective
from planner.engines import deploy
from planner.metrics.measured import judge_measured
from planner.replay import replay
from planner.trace.options import Shape
from planner.trace.read import read_trace
from planner.trace.shape import reshape
from planner.trace.synthesis import resample

SLO = ["ttft.p99=250ms", "tpot.p99=25ms"]
LIMITS = {"max_num_seqs": 64, "max_num_batched_tokens": 2048}
SCRAPES = np.arange(0.0, 165, 15)


def cost(times=1):
    return f"base_ms={8 * times},token_ms={0.08 * times},context_ms={0.0001 * times:f}"


def log(rate=20, prompt=500, output=60, seed=0):
    random, count = np.random.default_rng(seed), int(rate * 120)
    return pd.DataFrame(
        {
            "arrival_s": np.sort(random.uniform(0, 120, count)).round(6),
            "prompt_tokens": (prompt * random.uniform(0.5, 1.5, count)).astype(int),
            "output_tokens": (output * random.uniform(0.5, 1.5, count)).astype(int),
        }
    )


@pytest.fixture(scope="module")
def plan():
    return planner.plan(log(), SLO, step_cost=cost(), headroom=0.2, **LIMITS)


def timed(plan, times=1, rate=20, **changed):
    """The plan's traffic, with the latencies of a fleet whose steps take so many times as long."""
    settings = plan.data["recommended"]["settings"] | changed
    served = planner.predict(log(rate), step_cost=cost(times), **settings).requests
    return log(rate).assign(ttft_ms=served.ttft_ms, e2e_ms=served.e2e_ms)


def metrics(frame, pods):
    ends = (frame.arrival_s + frame[name] / 1000 for name in ("ttft_ms", "e2e_ms"))
    columns = (frame.arrival_s, *ends, frame.prompt_tokens, frame.output_tokens, frame.e2e_ms * 0)
    served = Served(*(column.to_numpy(float) for column in columns))
    each = (of_pod(vllm(served.take(slice(n, None, pods)), SCRAPES), f"p{n}") for n in range(pods))
    return json.dumps(reply([series for pod in each for series in pod], SCRAPES)).encode()


def effects(found):
    return {change["factor"]: change["effect"] for change in found["changes"]}


def replicas(plan):
    return plan.data["recommended"]["replicas"]


def test_the_plans_own_traffic_shows_no_change(plan):
    found = plan.check(log())
    assert found["met"] and found["holds_to_load"] == plan.data["holds_to_load"]
    assert set(effects(found).values()) == {1}
    assert (found["next_step"]["action"], found["step_costs"]) == ("keep", None)
    assert {row["verdict"] for row in found["measured"]} == {"not measured"}


def clumped():
    frame = log()
    return frame.assign(arrival_s=frame.arrival_s // 2 * 2 + frame.arrival_s % 2 / 4)


@pytest.mark.parametrize(
    ("factor", "newer", "options"),
    [
        ("rate", log, {"rate_scale": 2}),
        ("prompt length", lambda: log(prompt=900), {}),
        ("output length", lambda: log(output=400), {}),
        ("bursts", clumped, {}),
    ],
)
def test_the_one_change_is_blamed_and_the_advice_mends_it(plan, factor, newer, options):
    found = plan.check(newer(), **options)
    others = effects(found)
    assert others.pop(factor) < 0.75 and all(abs(effect - 1) < 0.06 for effect in others.values())
    assert (found["missed"], found["next_step"]["action"]) == (["predicted"], "add replicas")
    fleet = plan.data["recommended"]["settings"] | {"step_cost": cost()}
    fleet["rate_scale"], needed = 1.2 * options.get("rate_scale", 1), found["next_step"]["replicas"]
    met = [
        planner.predict(newer(), SLO, **fleet | {"replicas": n}).met for n in (needed - 1, needed)
    ]
    assert met == [False, True]


def test_more_hits_and_less_traffic_free_replicas(plan):
    found = plan.check(log(), prefix_hit_rate=0.7)
    assert effects(found)["hit rate"] > 1.3 and effects(found)["bursts"] == pytest.approx(
        1, abs=0.05
    )
    assert plan.check(log(rate=5))["next_step"]["action"] == "remove replicas"


@pytest.mark.parametrize("as_metrics", [False, True])
@pytest.mark.parametrize("times", [1, 1.6])
def test_step_costs_are_told_from_traffic(plan, times, as_metrics):
    frame = timed(plan, times)
    found = plan.check(metrics(frame, replicas(plan)) if as_metrics else frame)
    assert found["step_costs"]["factor"] == pytest.approx(times, rel=0.03)
    assert all(abs(effect - 1) < 0.15 for effect in effects(found).values())
    assert found["fleet"]["met"]
    assert found["missed"] == (["measured", "predicted"] if times > 1 else [])
    assert ("calibrate" in found["next_step"]["sentence"]) == (times > 1)


def test_a_smaller_fleet_is_not_taken_for_slower_steps(plan):
    fewer = replicas(plan) - 1
    frame = timed(plan, rate=23, replicas=fewer)
    for found in (plan.check(metrics(frame, fewer)), plan.check(frame, served_by=fewer)):
        assert found["step_costs"]["within_band"] and found["missed"] == ["measured"]
        assert f"Only {fewer} of the plan's" in found["next_step"]["sentence"]


def test_a_larger_fleet_is_not_taken_for_faster_steps(plan):
    frame = timed(plan, rate=40, replicas=4 * replicas(plan))
    found = plan.check(frame)
    assert found["step_costs"]["factor"] < 0.9 and found["missed"] == ["predicted"]
    assert "more replicas would give them too" in str(found["warnings"])
    assert plan.check(timed(plan, 0.5, rate=40), served_by=replicas(plan))["met"]


def test_the_command_exits_with_3_on_a_miss_that_only_was_measured(plan, servecast, tmp_path):
    plan.save("chat")
    frame = timed(plan)
    frame.to_csv(path := tmp_path / "log.csv", index=False)
    assert "Plan chat holds" in servecast("plans", "check", "chat", path).out
    frame.loc[::20, ["ttft_ms", "e2e_ms"]] += 900
    frame.to_csv(path, index=False)
    found = servecast("plans", "check", "chat", path, "--json", status=3).json
    assert (found["missed"], found["next_step"]["action"]) == (["measured"], "investigate")
    assert found["measured"][0]["range_ms"] == pytest.approx([frame.ttft_ms.quantile(0.99)] * 2)
    assert "other" in servecast("plans", "check", "other", path, status=2).err


@pytest.fixture(scope="module")
def two_speeds():
    """TTFT is 30 ms, but 300 ms for the last tenth of the time. TPOT is 20 ms."""
    frame = log()
    frame["ttft_ms"] = np.where(frame.arrival_s > 108, 300, 30)
    frame["e2e_ms"] = frame.ttft_ms + 20 * (frame.output_tokens - 1)
    return read_trace(frame), read_trace(metrics(frame, 2))


@pytest.mark.parametrize(
    ("slo", "window_s", "of_log", "of_metrics"),
    [
        ("ttft.p99=500ms", None, "met", "met"),
        ("ttft.p99=400ms", None, "met", "unclear"),  # vLLM's edges are 250 and 500 ms
        ("ttft.p99=250ms", None, "missed", "missed"),
        ("ttft.p50=40ms", None, "met", "met"),
        ("ttft.p50=40ms", 15, "missed", "missed"),
        ("ttft.mean=50ms", None, "missed", "missed"),
        ("ttft.mean=65ms", None, "met", "met"),
        ("95%:ttft=100ms,tpot=25ms", None, "missed", "missed"),
        ("85%:ttft=100ms,tpot=25ms", None, "met", "unclear"),
        ("70%:ttft=100ms,tpot=25ms", None, "met", "met"),
        ("itl.p99=50ms", None, "not measured", "not measured"),
    ],
)
def test_measured_verdicts(two_speeds, slo, window_s, of_log, of_metrics):
    objective = Objective.parse(slo, window_s)
    assert [judge_measured(t, objective)["verdict"] for t in two_speeds] == [of_log, of_metrics]


def test_histograms_follow_a_window_and_not_a_scale(two_speeds):
    objective = Objective.parse("ttft.p99=250ms")
    for shape, verdict in ((Shape(window=":90s"), "met"), (Shape(copies=2), "not measured")):
        assert judge_measured(reshape(two_speeds[1], shape), objective)["verdict"] == verdict


def test_every_result_says_that_requests_were_synthesized(plan, servecast, tmp_path):
    (path := tmp_path / "metrics.json").write_bytes(metrics(timed(plan, 1.2), replicas(plan)))
    made = planner.plan(path, SLO, step_cost=cost(), **LIMITS)
    least, bursts = made.data["minimum"]["gpus"], made.data["unseen_bursts"]
    assert abs(least - plan.data["minimum"]["gpus"]) <= 1 and least < bursts["gpus"]
    made.report(tmp_path / "plan.html")
    made.save("m")
    for text in ((tmp_path / "plan.html").read_text(), servecast("plans", "show", "m").out):
        assert "synthesized" in text and "the range allows for strong ones" in text
    assert made.data["gpus_range_traffic"][1] >= bursts["gpus"]
    replayed = servecast("replay", path, "--step-cost", cost(0.2), "--replicas", 9).out
    assert "requests synthesized" in replayed and "latencies contradict" in replayed
    assert plan.data["unseen_bursts"] is None


def test_counted_hits_do_not_crowd_one_replica_and_their_memory_is_named():
    minutes = "".join(f"{1790000040 + 60 * m},600,1200000,960000,60000\n" for m in range(2))
    usage = f"start_time,requests,input_tokens,cached_tokens,output_tokens\n{minutes}".encode()
    fleet = {"step_cost": cost(), "replicas": 3, "enable_prefix_caching": True}
    routed, plain = (
        planner.predict(usage, router=router, kv_cache_tokens=tokens, **fleet).data
        for router, tokens in (("approximate-prefix", 30_000), ("least-loaded", 10**6))
    )
    assert routed["ttft_ms"]["p50"] == pytest.approx(plain["ttft_ms"]["p50"], rel=0.1)
    assert plain["prefix_hit_rate"] == pytest.approx(0.8, abs=0.02)
    assert ["KV memory" in str(each["guesses"]) for each in (routed, plain)] == [True, False]


def test_the_stress_holds_as_many_requests_as_unshared_histories_would():
    usage = b"start_time,end_time,requests,input_tokens,cached_tokens,output_tokens\n"
    trace = read_trace(usage + b"1790000040,1790000100,600,1200000,960000,60000\n")
    fleet = deploy({"enable_prefix_caching": True, "kv_cache_tokens": 100_000})
    slow, stressed = Cost.given(StepCost.parse("base_ms=500")), resample(trace, burstiness=1.01)
    shared, own, none = (
        replay(each, fleet, slow).requests["batch_size_at_first_token"].mean()
        for each in (trace, stressed, replace(trace, prefixes=None))
    )
    assert shared > 2 * none and own == pytest.approx(none, rel=0.2)


def test_what_the_new_trace_cannot_show_is_named():
    tenants = log(rate=5).assign(tenant="a")
    grown = planner.plan(tenants, f"{SLO[0]}@tenant=a", step_cost=cost(), rate_scale=6, **LIMITS)
    found = grown.check(log(rate=5))
    assert [row["slo"] for row in found["measured"]] == SLO[:1]
    assert "over all requests" in found["guesses"][0] and "--rate-scale 6" in str(found["warnings"])
    assert found["next_step"]["action"] == "keep" and found["next_step"]["replicas"] < replicas(
        grown
    )
