"""A result says, in its first lines, what it rests on; and is quiet when that cannot matter."""

import pandas as pd
import pytest

import planner
from planner.report import document
from planner.trace.generate import generate
from tests.sizing.workloads import STEP, chat, steady, written

LIMITS = {"max_num_seqs": 256, "max_num_batched_tokens": 2048}
LLAMA = {"model": "llama-3.1-8b", "gpu": "h100", "tp": 1, **LIMITS}
SLO = "ttft.p90=2s"
BOTH = ("ttft_ms", "e2e_ms")


def said(result, words):
    return any(words in guess for guess in result.data["guesses"])


@pytest.mark.parametrize("gpu", ["h100", "h200", "b200", "a100", "l40s"])
def test_only_some_gpus_were_checked_against_a_server(gpu):
    result = planner.predict(chat(60), **LLAMA | {"gpu": gpu})
    assert said(result, "never checked") == (gpu not in ("h100", "h200", "b200"))


def test_guesses_head_every_kind_of_result(servecast, tmp_path):
    log = written(chat(100, synthetic=1), tmp_path)
    flags = ("--model", "llama-3.1-8b", "--gpu", "a100", "--tp", 1, "--slo", SLO)
    reports = ("--report", tmp_path / "plan.md", "--search", "max-num-seqs=64")
    scenario = tmp_path / "scenario.yaml"
    scenario.write_text(
        f"trace: {log}\nmodel: llama-3.1-8b\n"
        "configurations:\n  old: {gpu: a100}\n  new: {gpu: h100}\n"
    )
    for command in (
        ("replay", log, *flags),
        ("plan", log, *flags, *reports),
        ("compare", scenario),
    ):
        shown = servecast(*command)
        top = " ".join(shown.out.splitlines()[:2])
        assert "synthetic traffic" in top and "a100 that were never checked" in top
        assert "calibrate" in shown.err and "your own requests" in shown.err
    assert "synthetic traffic" in (tmp_path / "plan.md").read_text().split("\n\n")[2]


def test_the_terminal_shows_the_first_five_warnings(servecast, tmp_path):
    log = written(chat(30, synthetic=1), tmp_path)
    flags = "--model llama-3.1-8b --gpu a100 --max-model-len 300 --scheduling-policy priority"
    flags += " --router prefix-aware --slo ttft.p99=1s --slo e2e.p99=9s --json"
    shown = servecast("replay", log, *flags.split(), status=3)
    found = shown.json["warnings"]
    assert "rejected" in found[0] and sum("samples" in text for text in found) == 1
    assert [text in shown.err for text in found] == [True] * 5 + [False] * (len(found) - 5)
    assert f"{len(found) - 5} lesser warnings" in shown.err


def test_unknown_reuse_is_given_with_the_count_that_it_could_reach():
    agent = generate("agent", rate=20, duration_s=10)
    log = pd.DataFrame({name: getattr(agent, name) for name in ("prompt_tokens", "output_tokens")})
    log["arrival_s"] = agent.arrival_ns / 1e9
    plan = planner.plan(log, SLO, **LLAMA)
    [guess], gpus = plan.data["guesses"], plan.data["minimum"]["gpus"]
    assert f"from {gpus} GPUs to" in guess and int(guess.split()[-1]) <= gpus / 2
    assert guess in document.as_markdown(plan.data)
    assert said(planner.predict(log, **LLAMA), "prefix reuse")
    for stated in ({"prefix_hit_rate": 0}, {"shared_prefix": 9}, {"enable_prefix_caching": False}):
        assert not said(planner.predict(log, **LLAMA, **stated), "prefix reuse")


def test_reuse_that_cannot_change_the_count_is_not_mentioned(reference_data):
    azure = reference_data / "traces" / "azure2023_conv.csv"
    assert not planner.predict(azure, **LLAMA).data["guesses"]
    assert not planner.plan(steady(60, 5, prompt=8000), SLO, **LLAMA).data["warnings"][1:]


def served(replicas, slower=1.0, columns=BOTH):
    """A log as a fleet of that size would write it, if its steps cost what is predicted."""
    log = chat(300, rate=120)
    requests = planner.predict(log, replicas=replicas, **LLAMA).requests
    return log.assign(**{name: requests[name] * slower for name in columns})


@pytest.mark.parametrize(
    ("slower", "columns"), [(0.4, BOTH), (1, BOTH), (2, BOTH), (2, ["ttft_ms"]), (2, ["e2e_ms"])]
)
def test_a_logs_latencies_are_held_against_the_prediction(slower, columns):
    log = served(3, slower, columns)
    results = [
        planner.predict(log, replicas=3, **LLAMA),
        planner.predict(log, replicas=6, copies=2, **LLAMA),
        planner.plan(log, "tpot.p90=9ms", **LLAMA),
        planner.plan(log, "tpot.p90=9ms", current="replicas=3", **LLAMA),
    ]
    for result in results:
        assert said(result, "contradict") == (slower != 1)
        assert sum("calibrate refine" in text for text in result.data["warnings"]) == (slower != 1)


def test_a_few_quick_requests_do_not_hide_a_slow_log():
    log = served(6, slower=2)
    log.loc[::20, BOTH] /= 3
    [warning] = planner.plan(log, "tpot.p90=9ms", **LLAMA).data["warnings"]
    assert "measured latencies" in warning and "--current" in warning


@pytest.mark.parametrize("replicas", [1, 40])
def test_a_log_from_a_fleet_of_another_size_contradicts_no_plan(replicas):
    assert not said(planner.plan(served(replicas), "tpot.p90=9ms", **LLAMA), "contradict")


@pytest.mark.parametrize(
    ("slo", "binding", "words"),
    [
        ("ttft.p99=50ms", "sequence_limit", "1%'s TTFT"),
        ("tpot.p99=6ms", "batch_size", "1%'s TPOT"),
        ("tpot.mean=6ms", "batch_size", "50%'s TPOT"),
        ("90%:ttft=1h,tpot=6ms", "batch_size", "10%'s TPOT"),
        ("itl.p50=6ms", "batch_size", "50%'s TPOT"),
    ],
)
def test_the_cause_is_that_of_the_latency_that_was_missed(slo, binding, words):
    """A queue for 48 slots is most of end-to-end time, but more slots would only slow decoding."""
    log = steady(200, 0.001, prompt=1, output=50)
    found = planner.predict(log, slo, step_cost=STEP, max_num_seqs=48).data["attribution"]
    assert found["e2e"]["binding"] == "sequence_limit"
    assert found["binding"] == binding and words in found["sentence"]
    assert found["tpot"]["slowest"]["batch_size"] == pytest.approx(47 * 0.0525, rel=0.05)


def test_a_stall_is_blamed_on_the_prefill_behind_it():
    log = pd.concat([steady(40, 0, output=400), steady(1, 0, prompt=4000).assign(arrival_s=1)])
    found = planner.predict(log, "itl.max=50ms", step_cost=STEP).data["attribution"]
    assert (found["binding"], found["tpot"]["binding"]) == ("other_prefills", "batch_size")


@pytest.mark.parametrize(
    ("flags", "warned"),
    [("--tp 4", True), ("--tp 8", False), ("--tp 4 --kv-cache-tokens 9000", False)],
)
def test_a_model_that_barely_fits_is_a_guess(serve, flags, warned):
    limits = "--max-num-batched-tokens 8192 --max-model-len 8192"
    found = serve([(0, 5, 3)], f"--model deepseek-r1 --gpu b200 {limits} {flags}")
    assert found.warns("barely fits, leaving 0.8 GiB") == found.warns("barely fits") == warned
