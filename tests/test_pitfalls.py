"""Inputs that made other simulators and sizers hang, crash or mislead, run through the command.

Nested and hybrid configs are in `catalog/`, and the timing of real servers in `serving/` and
`endpoint/`.
"""

import json

import pytest

from tests.sizing.workloads import steady, written

LLAMA = ("--model", "llama-3.1-8b", "--gpu", "h100")
SCHEDULERS = ("vllm", "sglang", "trtllm", "tgi", "sarathi", "orca", "dynamic", "static")


@pytest.fixture
def replay(servecast, tmp_path):
    """Steps are synchronous, and take 10 ms."""

    def run(frame, *flags, status=0):
        fixed = ("--step-cost", "base_ms=10", "--no-async-scheduling", "--json")
        return servecast("replay", written(frame, tmp_path), *fixed, *flags, status=status).json

    return run


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_request_larger_than_the_cache_is_a_miss_and_blocks_nobody(replay, scheduler):
    frame = steady(4, 0.001, prompt=[10, 2000, 10, 10], output=3)
    flags = ("--scheduler", scheduler, "--kv-cache-tokens", 1024, "--slo", "ttft.max=1h")
    found = replay(frame, *flags, status=3)
    assert found["requests"] == {"offered": 4, "completed": 3, "rejected": 1}
    assert any("(id 1)" in warning and "KV cache" in warning for warning in found["warnings"])


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("mode", ["recompute", "swap"])
def test_growing_turns_with_long_outputs_all_finish(replay, scheduler, mode):
    frame = steady(20, 0.01, prompt=range(20, 420, 20), output=500)
    memory = ("--kv-cache-tokens", 1024, "--kv-allocation", "paged", "--preemption-mode", mode)
    found = replay(frame, *LLAMA, "--scheduler", scheduler, *memory, "--max-tokens", 1)
    assert found["requests"]["completed"] == 20 and found["preemptions"]


@pytest.mark.parametrize("policy", ["fcfs", "priority", "shortest-prompt", "fair-share"])
def test_a_prompt_evicted_in_mid_prefill_finishes(replay, policy):
    frame = steady(4, 0.001, prompt=[100, 900, 900, 100], output=[600, 5, 5, 600])
    chunks = ("--max-num-batched-tokens", 64, "--long-prefill-token-threshold", 16)
    memory = ("--kv-cache-tokens", 1024, "--no-scheduler-reserve-full-isl")
    found = replay(frame, *chunks, *memory, "--scheduling-policy", policy)
    assert found["requests"]["completed"] == 4 and found["preemptions"]


def test_epoch_and_relative_times_in_one_log_are_refused(servecast, tmp_path):
    rows = "".join(f"{time},10,2\n" for time in (0, 500_000, 1_719_835_200_000_000))
    (path := tmp_path / "log.csv").write_text(f"time_us,prompt_tokens,output_tokens\n{rows}")
    servecast("replay", path, "--step-cost", "base_ms=1", status=2)


def test_no_completions_is_an_error(servecast, replay, tmp_path):
    assert not replay(steady(2, 1, 100), "--max-model-len", 50, status=2)["requests"]["completed"]
    text = "{trace: trace.csv, step-cost: base_ms=1, configurations: {a: {max-model-len: 50}}}"
    (tmp_path / "s.yaml").write_text(text)
    assert "No request" in servecast("compare", tmp_path / "s.yaml", status=2).err


def test_slow_requests_are_timed_from_arrival_and_stay_in_the_throughput(replay):
    # One at a time, 100 s each: the last waits 900 s.
    found = replay(steady(10, 0, output=10_000), "--max-num-seqs", 1)
    assert found["requests"]["completed"] == 10
    assert found["output_tokens_per_s"] == pytest.approx(100)
    assert found["ttft_ms"]["mean"] == pytest.approx(450_010)


def test_requests_with_no_gap_add_no_itl_sample(replay):
    found = replay(steady(9, 1, output=[0] * 4 + [1] * 4 + [2]))
    assert set(found["itl_ms"].values()) == set(found["tpot_ms"].values()) == {10}


def test_failures_are_outside_the_latencies_and_inside_the_slo(replay):
    frame = steady(4, 1, prompt=[10, 99, 99, 99], output=3)
    found = replay(frame, "--max-model-len", 50, "--slo", "50%:e2e=1s", status=3)
    assert (set(found["ttft_ms"].values()), set(found["e2e_ms"].values())) == ({10}, {30})
    assert found["slo"][0]["attained"] == 0.25


def test_an_fp8_cache_holds_twice_the_tokens_and_is_named(servecast, replay, tmp_path):
    fp8 = (*LLAMA, "--kv-cache-dtype", "fp8")
    full, half = (replay(steady(1, 0), *flags)["kv_capacity_tokens"] for flags in (LLAMA, fp8))
    assert half == pytest.approx(2 * full, abs=32)
    assert "16-bit, fp8 KV cache" in servecast("replay", tmp_path / "trace.csv", *fp8).out


def test_a_windowed_model_holds_only_its_windows(replay):
    # Half of gpt-oss's layers keep 128 tokens, so in the end 4,096 take about 4,224 of 8,192.
    flags = ("--model", "gpt-oss-120b", "--gpu", "h200", "--max-num-batched-tokens", 1024)
    found = replay(steady(1, 0, prompt=4096, output=2000), *flags)
    held = found["kv_use"]["mean"] * found["kv_capacity_tokens"]
    assert held == pytest.approx((4096 + 1000 + 128) / 2, rel=0.02)


def test_lengths_are_checked_against_the_model_and_the_engine_is_named(servecast, tmp_path):
    path = written(steady(2, 1, prompt=[10, 131_072]), tmp_path)
    found = servecast("replay", path, *LLAMA, "--json").json
    assert found["requests"]["rejected"] == 1 and "131,072" in found["warnings"][0]
    assert found["profile"]["engine"].startswith("vLLM 0.")


def test_pipeline_stages_count_as_gpus(servecast, tmp_path):
    command = ("replay", written(steady(1, 0), tmp_path), *LLAMA, "--json")
    assert servecast(*command, "--pipeline-parallel-size", 8).json["gpus"] == 8
    assert servecast(*command, "--from-vllm", "vllm serve m -pp 8").json["gpus"] == 8


def test_a_plan_never_picks_a_tp_that_splits_a_head(servecast, tmp_path):
    # Two H100s cannot hold such a prompt. Three could, but do not divide 64 heads.
    path = written(steady(1, 0, prompt=100_000), tmp_path)
    flags = ("--model", "llama-3.1-70b", "--gpu", "h100", "--search", "tp=2,3,4", "--json")
    assert servecast("plan", path, *flags, "--slo", "ttft.max=1h").json["minimum"]["tp"] == 4


@pytest.mark.parametrize(("second", "hits"), [(7 + 2**32, False), (7 + 2**63, False), (7, True)])
def test_hash_ids_that_share_their_low_bits_are_not_hits(replay, second, hits):
    frame = steady(2, 1, prompt=100, hash_ids=[json.dumps([first]) for first in (7, second)])
    assert bool(replay(frame, "--tokens-per-hash", 64)["prefix_hit_rate"]) == hits
