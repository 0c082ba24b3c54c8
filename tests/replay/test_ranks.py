"""Data-parallel ranks, on cases worked out on paper."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest

from planner.cost.profile import Cost
from planner.cost.step import StepCost
from planner.deployment.setting import MAX_REPLICAS
from planner.engines import deploy
from planner.errors import InputError
from planner.metrics.attribution import PARTS, parts_ns
from planner.replay import replay
from planner.trace.trace import Trace

RANKS = "--model mixtral-8x7b --data-parallel-size 2"
BY_TOKEN = "base_ms=10,token_ms=1"
TOKEN_BYTES = 2 * 2 * 32 * 8 * 128  # of that model's KV


def run(requests, shared_ms=(), **settings):
    arrival_ms, prompts, outputs = np.int32(requests).T.copy()
    trace = Trace(arrival_ms * np.int64(10**6), prompts, outputs)
    cost = Cost.given(replace(StepCost.parse(BY_TOKEN), shared_ms=shared_ms))
    given = {"model": "mixtral-8x7b", "data_parallel_size": 2, "async_scheduling": False}
    return replay(trace, deploy(given | settings), cost, keep_steps=True, explain=True)


def parts_ms(result, request):
    times = parts_ns(result, "e2e")[request] / 1e6
    return {name: ms for name, ms in zip(PARTS, times, strict=True) if ms}


def ranks_of(result):
    rows = result.measured.step_rows
    return [rank for _, rank in sorted(set(rows[["request", "rank"]].tolist()))]


def test_a_step_is_the_slowest_ranks_and_what_all_share():
    result = run([(0, 30, 2), (0, 5, 3)], shared_ms=(2, 2.5))
    first = 10 + 30 + 2 + 0.5 * 35
    both, alone = 10 + 1 + 2 + 0.5 * 2, 10 + 1 + 2 + 0.5
    assert result.latency_ms("ttft").tolist() == [first, first]
    assert result.latency_ms("e2e").tolist() == [first + both, first + both + alone]


def test_an_idle_rank_waits_for_the_step_under_way_and_its_prefill_stalls_the_other():
    result = run([(0, 5, 3), (16, 100, 1)])
    assert parts_ms(result, 1) == {"step_under_way": 15 + 11 - 16, "prefill": 110}
    assert parts_ms(result, 0) == {"prefill": 15, "decode": 22, "other_prefills": 110 - 11}


def test_waiting_for_a_fuller_rank_is_its_own_cause():
    result = run([(0, 2, 6), (0, 4, 6), (0, 2, 6)])
    assert parts_ms(result, 1) == {"prefill": 14, "decode": 5 * 11, "other_ranks": 5}
    assert parts_ms(result, 0)["batch_size"] == 5


@pytest.mark.parametrize(
    ("scheduler", "ranks"), [("vllm", [0, 1, 1]), ("trtllm", [0, 1, 1]), ("sglang", [0, 1, 0])]
)
def test_each_engine_chooses_the_rank_in_its_own_way(scheduler, ranks):
    assert ranks_of(run([(0, 5, 50), (0, 5, 1), (100, 5, 1)], scheduler=scheduler)) == ranks


@pytest.mark.parametrize(("scheduler", "last"), [("vllm", 1), ("trtllm", 0)])
def test_only_vllm_shuns_a_queue_that_waits_for_memory(scheduler, last):
    # Each rank has two requests. On the first, one of them nearly fills the pool.
    requests = [(0, 140, 9), (0, 5, 9), (0, 140, 9), (0, 5, 9), (20, 5, 1)]
    result = run(requests, scheduler=scheduler, kv_cache_tokens=192, max_model_len=160)
    assert ranks_of(result) == [0, 1, 0, 1, last]


@pytest.mark.parametrize(("scheduler", "after"), [("vllm", 0), ("sglang", 12)])
def test_with_speculation_sglang_does_not_decode_beside_a_prefill(scheduler, after):
    drafts = {"num_speculative_tokens": 1, "acceptance_length": 2}
    result = run([(0, 5, 3), (1, 50, 1)], scheduler=scheduler, **drafts)
    assert result.latency_ms("e2e")[0] == 15 + 60 + after


def test_a_prefix_aware_router_finds_the_rank_that_has_the_prefix(serve):
    def hits(router):
        flags = f"{RANKS} --router {router} --tokens-per-hash 32"
        found = serve([(0, 64, 1), (100, 64, 1)], flags, hash_ids=["[1]"] * 2)
        return found.summary["prefix_hit_rate"], found.warns("choosing the data-parallel rank")

    assert (hits("round-robin"), hits("prefix-aware")) == ((0, False), (32 / 128, True))


@pytest.mark.parametrize(("ranks", "finishes"), [(1, [30, 40]), (2, [30, 30])])
def test_each_prefill_rank_has_its_own_link(serve, ranks, finishes):
    link = 100 * TOKEN_BYTES / 10**7  # a prompt takes 10 ms
    flags = f"{RANKS} --prefill-replicas 1 --prefill-dp {ranks} --kv-link-gb-s {link}"
    found = serve([(0, 100, 2)] * 2, flags)
    assert found.ms("finish_s") == finishes
    use = found.summary["prefill_pool"]["link_use"]
    assert use == pytest.approx(20 / ranks / finishes[-1])


def test_a_drafters_kv_crosses_the_link_too(serve):
    flags = f"{RANKS} --prefill-replicas 1 --kv-link-gb-s {100 * TOKEN_BYTES / 32e6}"
    flags += " --spec-tokens 1 --acceptance-length 1 --speculative-method"
    ngram, eagle = (serve([(0, 100, 2)], f"{flags} {method}") for method in ("ngram", "eagle"))
    assert (ngram.ms("finish_s"), eagle.ms("finish_s")) == ([20 + 32], [20 + 33])


def test_a_lost_replica_takes_all_its_ranks(serve):
    found = serve([(0, 5, 9)] * 4, f"{RANKS} --replicas 2 --fail-replica-at-s 0.025")
    assert (found.summary["retries"], found.ms("finish_s")) == (2, [90, 100, 90, 100])


def test_the_limit_on_requests_is_the_replicas_and_that_on_a_queue_the_ranks(serve):
    def served(flag):
        return serve([(0, 5, 2)] * 6, f"{RANKS} {flag} 2").summary["requests"]["completed"]

    assert (served("--max-concurrent-requests"), served("--max-queued-requests")) == (2, 4)


def test_memory_and_batches_are_those_of_one_rank(serve):
    flags = "--model mixtral-8x7b --kv-cache-tokens 1600 --max-model-len 900"
    one = serve([(0, 500, 9)], flags).summary
    two = serve([(0, 500, 9)] * 2, f"{flags} --dp 2").summary
    for name in ("kv_capacity_tokens", "kv_use", "mean_batch_size", "slot_use"):
        assert two[name] == pytest.approx(one[name], rel=0.02)


def test_the_result_gives_both_layouts_and_the_hardware(serve, servecast, log):
    flags = "--model mixtral-8x7b --dp 4 --tp 2 --enable-expert-parallel --replicas 2"
    flags += " --prefill-replicas 1 --prefill-dp 1 --prefill-pipeline-parallel-size 2"
    summary = serve([(0, 5, 1)], flags).summary
    names = ("replicas", "tp", "dp", "ep", "pp", "gpus", "nodes")
    assert summary["layout"] == dict(zip(names, (2, 2, 4, 8, 1, 16, 2), strict=True))
    assert summary["prefill_layout"] == dict(zip(names, (1, 2, 1, 2, 2, 4, 1), strict=True))
    assert (summary["nodes"], summary["gpu_hours"]) == (3, pytest.approx(20 * 0.01 / 3600))
    # 45.1 billion parameters of experts over eight GPUs, and the other 1.6 over two.
    assert summary["weights_gib"] == pytest.approx(2e9 * (45.1 / 8 + 1.6 / 2) / 2**30, rel=0.02)
    shown = servecast("replay", log([(0, 5, 1)]), "--step-cost", BY_TOKEN, *flags.split()).out
    assert "2 replicas at TP 2, DP 4, EP 8, 1 stage, in 2 nodes" in shown
    assert "1 replica at TP 2, DP 1, EP 2, 2 stages, in 1 node" in shown


def test_more_ranks_than_a_pool_may_have_replicas_are_refused():
    with pytest.raises(InputError, match="ranks in all"):
        run([(0, 5, 1)], replicas=MAX_REPLICAS // 2 + 1)


def test_whole_batches_have_no_ranks(servecast, log):
    flags = f"{RANKS} --scheduler static --step-cost {BY_TOKEN}".split()
    assert "data-parallel" in servecast("replay", log([(0, 5, 1)]), *flags, status=2).err


def test_the_step_log_and_perfetto_show_each_rank(serve, tmp_path):
    steps, trace = tmp_path / "steps.csv", tmp_path / "steps.json"
    serve([(0, 5, 2), (0, 7, 1)], f"{RANKS} --steps-out {steps} --perfetto-out {trace}")
    rows = csv.DictReader(steps.read_text().splitlines())
    found = [(row["step"], row["rank"], row["scheduled_tokens"]) for row in rows]
    assert found == [("0", "0", "5"), ("0", "1", "7"), ("1", "0", "1")]
    events = json.loads(trace.read_text())["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    slices = [(names[e["tid"]], e["args"]["prefill_tokens"]) for e in events if e["ph"] == "X"]
    assert slices == [("rank 0: steps", 5), ("rank 0: steps", 0), ("rank 1: steps", 7)]
