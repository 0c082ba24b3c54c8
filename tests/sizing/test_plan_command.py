import json
import shlex

import pytest

from tests.sizing.workloads import STEP, chat, profile, steady, written

SLO = ("--slo", "ttft.p99=150ms", "--slo", "tpot.p99=15ms")
FIXED = ("--max-num-seqs", 64, "--max-num-batched-tokens", 512)
LLAMA = ("--model", "llama-3.1-8b", "--gpu", "h100")
KEYS = {"gpus", "gpu", "scheduler", "replicas", "tp", "max_num_seqs", "max_num_batched_tokens"}


@pytest.fixture
def trace(tmp_path):
    return written(chat(300, 90), tmp_path)


@pytest.fixture
def plan(servecast, trace):
    def run(*flags, status=0):
        return servecast("plan", trace, "--step-cost", STEP, *flags, status=status)

    return run


def again(servecast, command, *flags, status=0):
    return servecast(*shlex.split(command)[1:], *flags, "--json", status=status).json


def test_the_default_search_can_be_checked_by_replay(servecast, trace):
    found = servecast("plan", trace, *LLAMA, "--rate-scale", 2, *SLO, "--json").json
    low, high = found["gpus_range"]
    assert low <= found["minimum"]["gpus"] <= high <= found["recommended"]["gpus"]
    for fleet in (found["minimum"], found["recommended"]):
        assert KEYS | {"router"} <= set(fleet)
        assert again(servecast, fleet["replay_command"]) == fleet["predicted"]
        assert f"--max-num-seqs {fleet['max_num_seqs']} " in fleet["launch_command"]
    fewer = ("--replicas", found["minimum"]["replicas"] - 1)
    again(servecast, found["minimum"]["replay_command"], *fewer, status=3)
    loss = found["replica_loss"]
    status = 0 if loss["met"] else 3
    assert again(servecast, loss["replay_command"], status=status)["slo"] == loss["slo"]


def test_its_own_command_gives_the_same_plan(servecast, plan):
    flags = ("--no-async-scheduling", "--headroom", "10%", "--price", 2, "--slo-window", "2s")
    more = ("--router", "random", "--seed", 3, "--rate-scale", 0.7)
    first = plan(*SLO, *FIXED, *flags, *more, "--json").json
    second = again(servecast, first["reproduce"]["command"])
    assert first | {"created": ""} == second | {"created": ""}
    fleet = first["minimum"]
    assert again(servecast, fleet["replay_command"]) == fleet["predicted"]


def test_given_settings_are_held(plan):
    found = plan(*SLO, *LLAMA, *FIXED, "--tp", 2, "--replicas", 9, "--json").json
    held = {"tp": 2, "replicas": 9, "max_num_seqs": 64, "max_num_batched_tokens": 512, "gpus": 18}
    assert found["recommended"] | held == found["recommended"]
    assert "of 1 replica " in plan(*SLO, "--replicas", 1, status=3).err


def test_cost_is_gpus_times_price(servecast, tmp_path):
    path = written(steady(3601, 1, prompt=90, output=10), tmp_path)
    command = ("plan", path, "--step-cost", STEP, *SLO, *FIXED, "--spare", 1, "--gpu", "h100")
    fleet = servecast(*command, "--price", "h100=2.5", "--json").json["recommended"]
    assert (fleet["cost_per_month"], fleet["price_is_example"]) == (2 * 2.5 * 730, False)
    assert fleet["cost_per_million_tokens"] == pytest.approx(5 / 0.3601)
    assert fleet["cost_per_million_output_tokens"] == pytest.approx(5 / 0.03601)
    assert "example" in servecast(*command).out


def test_the_length_is_cut_to_what_the_cache_holds(servecast, plan):
    small = (*SLO, *LLAMA, *FIXED, "--tp", 1, "--gpu-memory-utilization", 0.3)
    found = plan(*small, "--json").json
    fleet = found["recommended"]
    length = fleet["settings"]["max_model_len"]
    assert length <= fleet["predicted"]["kv_capacity_tokens"] < 131_072
    assert f"--max-model-len {length}" in fleet["launch_command"]
    assert not any("refuse to start" in warning for warning in found["warnings"])
    assert "refuse to start" in plan(*small, "--max-model-len", 131_072, status=2).err


def test_a_tp_that_cannot_hold_the_longest_request_is_left_out(servecast, tmp_path):
    path = written(steady(300, 1, prompt=[100_000] + [10] * 299), tmp_path)
    flags = ("--step-cost", STEP, *LLAMA, *FIXED, "--gpu-memory-utilization", 0.3, "--json")
    found = servecast("plan", path, "--slo", "ttft.p50=1s", *flags).json
    assert found["minimum"]["tp"] == 2 and "TP 1" in found["search"]["left_out"][0]


def test_requests_that_can_never_be_served_are_misses(servecast, tmp_path):
    frame = steady(
        300, 1, prompt=[10] * 294 + [200_000] * 6, request_id=[f"r{i}" for i in range(300)]
    )
    command = ("plan", written(frame, tmp_path), "--step-cost", STEP, *LLAMA, *FIXED, "--json")
    lenient = servecast(*command, "--slo", "ttft.p95=1s")
    assert "r294" in lenient.err and lenient.json["minimum"]["gpus"] == 1
    strict = servecast(*command, "--slo", "ttft.p99=1s", status=3)
    assert "r294" in strict.err and "never served" in strict.json["reason"]
    assert "at best 98% complete" in strict.json["reason"]


def test_an_impossible_slo_gives_the_best_attainable(servecast, tmp_path):
    command = ("plan", written(steady(200, 0.01, 1000, 5), tmp_path), "--step-cost", STEP)
    outcome = servecast(
        *command, "--slo", "ttft.p99=20ms", "--slo", "tpot.p99=1s", "--json", status=3
    )
    ttft, tpot = outcome.json["best_attainable"]
    assert (ttft["value_ms"], ttft["met"], tpot["met"]) == (5 + 1000 * 0.05, False, True)
    assert "55.00 ms" in outcome.err and outcome.json["recommended"] is None
    servecast(*command, "--slo", "ttft.p99=55ms")


def test_static_batches_are_not_judged_by_the_largest_fleet(servecast, tmp_path):
    # One replica fills a batch of 8 in 0.7 s. More replicas, or more slots, fill later.
    path = written(steady(320, 0.1, 1, 20), tmp_path)
    command = ("plan", path, "--step-cost", "base_ms=10", "--scheduler", "static", "--json")
    least = servecast(*command, "--slo", "ttft.max=1s").json["minimum"]
    assert (least["replicas"], least["max_num_seqs"]) == (1, 8)
    (best,) = servecast(*command, "--slo", "ttft.max=500ms", status=3).json["best_attainable"]
    assert best["value_ms"] == pytest.approx(710)


def test_a_band_that_no_fleet_covers_is_admitted(servecast, tmp_path):
    (tmp_path / "p.json").write_text(profile(band=0.2).to_json())
    command = ("plan", written(steady(200, 0.1, 1000), tmp_path), "--profile", tmp_path / "p.json")
    outcome = servecast(*command, "--slo", "ttft.p99=62ms", "--json")
    assert outcome.json["margins"]["slowdown"] == pytest.approx(0.1)
    assert "20% slower" in outcome.err


def test_todays_fleet_holds_or_is_fixed_by_flags_or_is_too_small(servecast, plan):
    search = ("--search", "max-num-seqs=2,64", "--max-num-batched-tokens", 512, "--json")
    needed = plan(*SLO, *search).json["minimum"]["replicas"]

    def today(text):
        return plan(*SLO, *search, "--current", text).json["current"]

    assert today(str(needed + 2))["met"]
    strangled = today(f"replicas={needed},max-num-seqs=2")
    assert not strangled["met"] and strangled["fix"]["gpus"] == needed
    again(servecast, strangled["fix"]["replay_command"])
    small = today(f"replicas={needed - 1}")
    assert (small["met"], small["fix"]) == (False, None)


def test_what_binds_is_named(plan):
    found = plan("--slo", "ttft.p99=300ms", "--max-num-seqs", 2, *FIXED[2:], "--json").json
    assert found["breaks"]["binding"] == "sequence_limit"


def test_schedulers_are_searched_on_request(plan):
    found = plan(*SLO, *FIXED[:2], "--search", "scheduler=static,sglang", "--json").json
    assert {fleet["scheduler"] for fleet in found["candidates"]} == {"static", "sglang"}
    assert found["minimum"]["scheduler"] == "sglang"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "--slo ttft.p99"),
        ((*SLO, "--model", "llama-3.1-70b", "--gpu", "l40s", "--search", "tp=1,2"), "not fit"),
        ((*SLO, *LLAMA, "--tp", 3), "TP 3"),
        ((*SLO, "--max-num-seqs", 64, "--max-num-batched-tokens", 8), "refuse to start"),
        ((*SLO, "--max-num-seqs", 0), "--max-num-seqs"),
        ((*SLO, "--replicas", 0), "--replicas"),
        ((*SLO, "--gpu", "h1000"), "h100"),
        ((*SLO, "--headroom", 20), "20%"),
        ((*SLO, "--spare", -1), "--spare"),
        ((*SLO, "--price", "h100=cheap"), "--price"),
        ((*SLO, "--price", "h1oo=2"), "h1oo"),
        ((*SLO, "--minimize", "cost"), "--price"),
        ((*SLO, "--search", "ruoter"), "router"),
        ((*SLO, "--search", "block-size"), "List the values"),
        ((*SLO, "--search", "split"), "--model"),
        ((*SLO, "--current", "big"), "replicas=6"),
        ((*SLO, "--current", "9" * 5000), "--replicas"),
        ((*SLO, "--search", "gpu", "--current", 6), "gpu=h100"),
        (("--slo", f"ttft.p99=0.{'0' * 320}1ms"), "above zero"),
        ((*SLO, "--slo-window", "5"), "unit"),
        ((*SLO, "--report", "plan.pdf"), ".html"),
        ((*SLO, "--report", "no/such/plan.html"), "folder"),
        ((*SLO, "--name", ""), "name"),
    ],
)
def test_bad_input(plan, flags, message):
    assert message in plan(*flags, status=2).err


@pytest.mark.parametrize("frame", [steady(1, 0), steady(40, 0, 100, 5)], ids=["one", "burst"])
def test_a_trace_without_a_span(servecast, tmp_path, frame):
    path, report = written(frame, tmp_path), tmp_path / "plan.html"
    command = ("plan", path, "--step-cost", STEP, *SLO, *FIXED)
    shown = " ".join(servecast(*command, "--report", report).out.split())
    for text in (shown, report.read_text()):
        assert "no rate" in text and "64×" not in text and "at 4×" not in text
    assert "--copies" in servecast(*command, "--headroom", "20%", status=2).err


def test_more_traffic_never_needs_fewer_gpus(servecast, tmp_path):
    # At 4× these three seconds are a burst, which one replica survives within so loose a limit.
    path = written(steady(300, 0.01, 1000, 200), tmp_path)
    flags = ("--step-cost", STEP, *FIXED, "--slo", "e2e.p99=5m", "--json")
    found = servecast("plan", path, *flags).json
    counts = [found["recommended"]["gpus"], *(row["gpus"] for row in found["growth"])]
    assert counts == sorted(counts) and counts[0] > 1
    assert any("optimistic" in warning for warning in found["warnings"])


def test_an_objective_without_samples_is_not_shown_as_instant(servecast, tmp_path):
    path = written(steady(100, 1, output=1), tmp_path)
    outcome = servecast("plan", path, "--step-cost", STEP, *FIXED, "--slo", "tpot.p99=1ms")
    assert "tests nothing" in outcome.err
    assert "no samples" in outcome.out and "0.0 ms" not in outcome.out


def test_the_gpu_that_lost_is_shown(plan):
    gpus = ("--search", "gpu=h100", "--search", "gpu=h200", "--price", "h100=3,h200=2")
    needed = plan(*SLO, *FIXED, "--json").json["minimum"]["gpus"]
    shown = " ".join(plan(*SLO, *FIXED, *gpus).out.split())
    assert f"Recommended: {needed} × H200" in shown and f"Runner-up {needed} × H100" in shown
    assert f"${needed * 3 * 730:,} a month against ${needed * 2 * 730:,}" in shown


def test_a_failed_search_says_that_the_report_is_not_new(plan, tmp_path):
    (report := tmp_path / "plan.md").write_text("earlier")
    assert "No report" in plan("--slo", "ttft.p99=1ms", "--report", report, status=3).err
    assert report.read_text() == "earlier"


def test_a_searched_value_that_cannot_run_is_warned_of(plan):
    search = ("--search", "tp=1,3", "--search", "max-num-batched-tokens=8,512")
    found = plan(*SLO, *LLAMA, *FIXED[:2], *search, "--json").json["warnings"]
    tp, budget = (warning for warning in found if "left out" in warning)
    assert tp.startswith("--tp 3") and "heads" in tp
    assert budget.startswith("--max-num-batched-tokens 8 ")


def test_plans_are_saved_listed_reopened_compared_and_deleted(servecast, plan, tmp_path):
    db = ("--db", tmp_path / "new" / "folder" / "plans.db")
    assert "No plans" in servecast("plans", "list", *db).out
    first = plan(*SLO, *FIXED, *db, "--name", "now", "--json").json
    shown = plan(*SLO, *FIXED, *db, "--name", "later", "--rate-scale", 3).out
    listed = servecast("plans", "list", *db, "--json").json["plans"]
    assert [each["name"] for each in listed] == ["later", "now"]
    assert servecast("plans", "show", "later", *db).out == shown
    servecast("plans", "show", "now", *db, "--report", tmp_path / "now.json")
    assert json.loads((tmp_path / "now.json").read_text()) == first
    compared = servecast("plans", "compare", "now", "later", *db).out
    (row,) = (line for line in compared.splitlines() if line.startswith("Recommended"))
    assert row.split()[1::3] == [str(each["recommended"]["gpus"]) for each in reversed(listed)]
    servecast("plans", "delete", "now", *db)
    assert "later" in servecast("plans", "show", "now", *db, status=2).err
    assert str(tmp_path / "new") not in json.dumps(first)
