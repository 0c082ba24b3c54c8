"""Runners-up are what plans of their own would recommend, and CI's command guards the margins."""

import shlex

import pytest

import planner
from tests.sizing.workloads import STEP, chat, written

LIMITS = {"max_num_seqs": 64, "max_num_batched_tokens": 2048}
LLAMA = {"model": "llama-3.1-8b", **LIMITS}
SLO = ["ttft.p95=250ms", "tpot.p95=18ms"]
MARGINS = {"headroom": "20%", "spare": 1}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return written(chat(200, 150), tmp_path_factory.mktemp("alternatives"))


@pytest.fixture(scope="module")
def plan(log):
    search = {"gpu": ["h100", "a100", "l40s"], "tp": [1, 3]}
    return planner.plan(log, SLO, **LLAMA, **MARGINS, search=search)


def run(servecast, command, *more, status=0):
    return servecast(*shlex.split(command)[1:], *more, status=status)


def test_each_gpu_has_the_fleet_of_its_own_plan_or_a_reason(log, plan, tmp_path):
    rows = {row["value"]: row for row in plan.data["alternatives"]}
    assert list(rows) == ["h100", "a100", "l40s", 1, 3]
    for gpu in ("h100", "a100"):
        own = planner.plan(log, SLO, **LLAMA, **MARGINS, gpu=gpu, tp=1).data
        assert rows[gpu]["recommended"]["settings"] == own["recommended"]["settings"]
        assert rows[gpu]["recommended"]["check_command"].endswith("--headroom 20% --spare 1")
        assert rows[gpu]["chosen"] == (gpu == plan.data["recommended"]["gpu"])
    with pytest.raises(planner.Unattainable):
        planner.plan(log, SLO, **LLAMA, gpu="l40s", tp=1)
    assert rows["l40s"]["recommended"] is rows[3]["recommended"] is None
    assert "for tpot.p95=18ms" in rows["l40s"]["reason"] and "heads" in rows[3]["reason"]
    assert list(plan.alternatives.gpus.isna()) == [False, False, True, False, True]
    plan.report(tmp_path / "plan.md")
    assert "| gpu l40s | None |" in (tmp_path / "plan.md").read_text()


def test_one_pool_and_two_are_compared(log):
    found = planner.plan(log, SLO, **LLAMA, tp=1, step_cost=STEP, search="split").alternatives
    assert list(found.value) == [1, 2] and list(found.prefill_replicas > 0) == [False, True]
    assert found.gpus[found.chosen].item() == found.gpus.min()


def test_the_command_for_ci_fails_a_fleet_that_has_lost_a_margin(plan, servecast):
    command, fleet = plan.data["check_command"], plan.data["recommended"]
    cases = run(servecast, command, "--json").json["margins"]
    slower = pytest.approx(plan.data["margins"]["slowdown"])
    hardest = {"replicas": fleet["replicas"] - 1, "load": 1.2, "slowdown": slower, "met": True}
    assert len(cases) == 8 and hardest in [{key: case[key] for key in hardest} for case in cases]
    fewer = ("--replicas", fleet["replicas"] - 1)
    run(servecast, fleet["replay_command"], *fewer)
    assert "slower misses (" in " ".join(run(servecast, command, *fewer, status=3).out.split())


def test_slower_steps_are_a_slower_step_cost(log):
    fleet = {"replicas": 4, **LIMITS}
    found = planner.predict(log, SLO, **fleet, step_cost=STEP, slower_steps=1)
    doubled = planner.predict(
        log, SLO, **fleet, step_cost="base_ms=10,token_ms=0.1,context_ms=2e-4"
    )
    slow, central = ([row["value_ms"] for row in case["slo"]] for case in found.data["margins"])
    assert slow == [pytest.approx(row["value_ms"]) for row in doubled.data["slo"][:2]]
    assert central == [row["value_ms"] for row in found.data["slo"]] and not found.met


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--spare 1", "needs an objective"),
        ("--slo ttft.p99=1s --replicas 2 --spare 2", "--spare"),
        ("--slo ttft.p99=1s --slower-steps 15", "--slower-steps is 15"),
        ("--slo ttft.p99=1s --spare 1 --autoscale min=2,max=4,target=8", "fixed fleet"),
    ],
)
def test_a_margin_that_cannot_be_checked_is_refused(servecast, log, words, named):
    assert named in servecast("replay", log, "--step-cost", STEP, *words.split(), status=2).err
