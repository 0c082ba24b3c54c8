"""What a plan promises is true of a replay, and its first line admits what it does not."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import planner
from planner.report import decision, findings
from planner.sizing.plan import make_plan
from planner.sizing.question import Question
from planner.sizing.warnings import _shortened
from tests.sizing.workloads import STEP, chat, costs, steady, trace_of

LOGS = Path(__file__).parents[1] / "cases" / "logs"
LIMITS = {"max_num_seqs": 256, "max_num_batched_tokens": 2048}
LLAMA = {"model": "llama-3.1-8b", "gpu": "h100", "tp": 1, **LIMITS}
FLAGS = [word for name, value in LLAMA.items() for word in (f"--{name.replace('_', '-')}", value)]


@pytest.mark.parametrize(("spare", "headroom"), [(1, 0), (2, 0.2)])
def test_the_fleet_holds_with_any_of_its_spares_lost(spare, headroom):
    """Long and short prompts alternate, so round-robin is worse with 6 replicas than with 5."""
    log, slo = LOGS / "period2.csv", "ttft.p99=400ms"
    plan = planner.plan(log, slo, spare=spare, headroom=headroom, **LLAMA).data

    def holds(replicas, load):
        return planner.predict(log, slo, replicas=replicas, rate_scale=load, **LLAMA).met

    assert holds(5, 1) and not holds(6, 1)
    for lost in range(spare + 1):
        assert all(holds(plan["recommended"]["replicas"] - lost, x) for x in {1, 1 + headroom})
        assert all(holds(row["replicas"] - lost, row["load"]) for row in plan["growth"])


def test_spares_count_towards_the_cheapest_fleet():
    """Of two fleets of as many GPUs, the one of smaller replicas has the cheaper spare."""
    trace, slo, free = chat(100, rate=100), "tpot.p90=8ms", LLAMA | {"tp": None}
    gpus = {
        tp: planner.plan(trace, slo, spare=20, **LLAMA | {"tp": tp}).data["recommended"]["gpus"]
        for tp in (1, 2)
    }
    plan = planner.plan(trace, slo, spare=20, **free).data
    assert plan["minimum"]["tp"] != plan["recommended"]["tp"]
    assert plan["recommended"]["gpus"] == min(gpus.values())


def test_a_looser_slo_gets_more_gpus_only_after_a_first_line_without_margin(servecast):
    lines = [
        servecast("plan", LOGS / "w3.csv", *FLAGS, "--slo", f"tpot.p99={ms}ms").out.splitlines()[0]
        for ms in (6.7, 7.2, 9)
    ]
    gpus = [int(line.split()[1]) for line in lines]
    assert gpus != sorted(gpus, reverse=True) and "no margin" not in lines[-1]
    for tighter, line in enumerate(lines):
        assert "no margin" in line or gpus[tighter] == max(gpus[tighter:])


def test_a_range_does_not_claim_a_slow_end_at_which_nothing_holds():
    question = Question(LIMITS, ["ttft.max=10.2ms"])
    plan = make_plan(trace_of(steady(60, 0.1, prompt=100)), question, costs(band=0.1))
    assert plan["range_slowdown"] == 0  # a step takes 10 ms


def test_the_busiest_stretch_is_priced_over_the_whole_log():
    arrivals = np.concatenate([np.arange(0, 60, 0.4), np.arange(60, 80, 0.1)])
    log = pd.DataFrame({"arrival_s": arrivals, "prompt_tokens": 300, "output_tokens": 20})
    options = {"step_cost": STEP, "price": 3, "rate_scale": 2, **LIMITS}
    fleet = planner.plan(log, "ttft.p90=1s", busiest="20s", **options).data["recommended"]
    dollars = fleet["gpus"] * 3 * arrivals[-1] / 2 / 3600
    assert fleet["cost_per_million_tokens"] == pytest.approx(dollars / (len(log) * 320e-6))
    assert fleet["cost_per_million_output_tokens"] == pytest.approx(dollars / (len(log) * 20e-6))


def test_a_search_tries_plain_decoding_beside_drafts():
    options = {"step_cost": STEP, "acceptance_length": 2.5, **LIMITS}
    plan = planner.plan(chat(100), "e2e.p90=1s", search="spec-tokens=0,3", **options).data
    assert {fleet["settings"]["num_speculative_tokens"] for fleet in plan["candidates"]} == {0, 3}


def test_no_fleet_is_promised_for_more_clients_than_requests(servecast, tmp_path):
    trace = tmp_path / "three.csv"
    trace.write_text("arrival_s,prompt_tokens,output_tokens\n" + "0,10,2\n" * 3)
    question = ("plan", trace, "--step-cost", "base_ms=5", "--slo", "e2e.p90=1s", "--concurrency")
    assert "4 clients cannot all be busy" in servecast(*question, 4, status=2).err
    assert "clients cannot" in servecast(*question, 3, "--headroom", "50%", status=2).err
    assert servecast(*question, 3, "--json").json["minimum"]["replicas"] == 1


def test_spares_are_not_promised_to_a_prefill_pool():
    plan = planner.plan(chat(100, 10), "ttft.p90=1s", prefill_replicas=1, spare=1, **LLAMA).data
    assert "1 decode replica out of service" in findings.margins(plan)
    assert any("covers the decode pool only" in warning for warning in plan["warnings"])


def test_more_log_is_not_both_asked_for_and_called_useless():
    plan = planner.plan(chat(100, 10), "ttft.p90=1s", **LLAMA).data
    for covers in (True, False):
        plan["sampling"] |= {"log_multiple": 1, "recommended_covers": covers}
        assert ("More log" in dict(decision.sources(plan))) == covers
        assert ("add headroom" in dict(decision.sources(plan)).get("To settle it", "")) != covers


def test_only_the_length_in_the_launch_line_is_said_to_be_set():
    plan = planner.plan(chat(100, 10), "ttft.p90=1s", **LLAMA).data
    plan["minimum"] = {**plan["minimum"], "settings": {"max_model_len": 4096}}
    plan["recommended"]["settings"] = {"max_model_len": 8192}
    first, second = _shortened(plan, Question(LLAMA, ["ttft.p90=1s"]))
    assert "plan sets --max-model-len 8192" in first.text
    assert "minimum has --max-model-len 4096" in second.text
