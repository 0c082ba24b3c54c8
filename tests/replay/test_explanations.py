"""Attribution, time series and the Perfetto trace."""

import csv
import json

import numpy as np
import pytest

from planner.cost.select import Costs
from planner.engines import deploy
from planner.metrics.attribution import PARTS, attribution, parts_ns
from planner.metrics.series import series
from planner.replay import replay
from planner.trace.generate import generate
from planner.trace.trace import Trace
from tests.simulator.workloads import COST


def slowest(found, metric="e2e"):
    return {k: ms for k, ms in found.summary["attribution"][metric]["slowest"].items() if ms}


def test_a_decode_is_slowed_by_its_batch_and_by_another_prefill(serve):
    found = serve([(0, 5, 4), (16, 20, 2)], cost="base_ms=10,token_ms=1")
    # Steps of 15, 11, 31 and 12 ms. Alone, each of the last three would take 11.
    assert slowest(found) == {"prefill": 15, "decode": 33, "other_prefills": 20, "batch_size": 1}
    assert slowest(found, "ttft") == {"step_under_way": 10, "prefill": 30, "batch_size": 1}


@pytest.mark.parametrize(
    ("flags", "part", "words"),
    [
        ("--max-num-seqs 1", "sequence_limit", "--max-num-seqs 1"),
        ("--num-gpu-blocks-override 4", "kv_cache", "KV memory"),
        ("--scheduler dynamic --batch-window-ms 300", "batching", "whole requests"),
        ("--model llama-3.1-8b --prefill-replicas 1 --kv-link-gb-s 0.1", "kv_transfer", "link"),
        ("", None, "No limit binds"),
    ],
)
def test_the_binding_limit_is_named(serve, flags, part, words):
    found = serve([(0, 31, 2)] * 6 + [(9000, 1, 1)], flags).summary["attribution"]
    assert found["binding"] == part and words in found["sentence"]


@pytest.mark.parametrize(
    ("cost", "helps"), [("base_ms=10,token_ms=0.01", True), ("base_ms=0.1,token_ms=1", False)]
)
def test_the_token_budget_is_blamed_only_if_a_larger_one_helps(serve, cost, helps):
    small, large = (
        serve([(0, 31, 2)] * 6, f"--max-num-batched-tokens {budget} --max-num-seqs 9", cost=cost)
        for budget in (32, 128)
    )
    found = small.summary["attribution"]
    assert found["binding"] == "token_budget"
    assert ("--max-num-batched-tokens 32" in found["sentence"]) == helps
    assert (large.summary["ttft_ms"]["p99"] < 0.8 * small.summary["ttft_ms"]["p99"]) == helps


def test_preemption_covers_the_wait_and_the_recompute(serve):
    flags = "--block-size 1 --no-enable-prefix-caching --num-gpu-blocks-override 21"
    assert slowest(serve([(0, 8, 6)] * 2, flags, cost="token_ms=1"))["preemption"] == 3 + 11


def test_parts_sum_to_the_latency_on_a_real_profile():
    deployment = deploy({"model": "llama-3.1-8b", "gpu": "h100", "kv_cache_tokens": 60_000})
    result = replay(
        generate(rate=30, duration_s=40), deployment, Costs().of(deployment), explain=True
    )
    for metric in ("ttft", "e2e"):
        parts = parts_ns(result, metric)
        assert parts.sum(axis=1) / 1e6 == pytest.approx(result.latency_ms(metric), abs=1e-6)
        median = sum(attribution(result)[metric]["median"].values())
        assert median == pytest.approx(np.median(result.latency_ms(metric)), rel=0.1)
    used = dict(zip(PARTS, parts.any(axis=0), strict=True))
    assert used["overhead"] and used["preemption"] and used["kv_cache"]


def test_series_of_a_queue_that_drains(serve, tmp_path):
    flags = f"--max-num-seqs 2 --num-gpu-blocks-override 11 --series-out {tmp_path / 's.csv'}"
    serve([(5000, 1, 10)] * 7, flags)
    rows = list(csv.DictReader((tmp_path / "s.csv").read_text().splitlines()))
    middles = [
        [float(row[name]) for name in ("time_s", "queue", "batch_size", "kv_use")]
        for row in rows[25::50]
    ]
    expected = [[0.05, 5, 2, 0.2], [0.15, 3, 2, 0.2], [0.25, 1, 2, 0.2], [0.35, 0, 1, 0.1]]
    assert np.allclose(middles, expected)
    assert (rows[0]["e2e_p50_ms"], rows[1]["e2e_p50_ms"]) == ("200.0", "")


def test_the_queue_obeys_littles_law_and_the_series_stays_small():
    trace = generate(rate=20, duration_s=200)
    trace = Trace(trace.arrival_ns + 10**15, trace.prompt_tokens, trace.output_tokens)
    result = replay(trace, deploy({"max_num_seqs": 24}), COST, explain=True)
    found = series(result, points=50)
    assert {len(column) for column in found.values()} == {50}
    waited_s = parts_ns(result, "ttft")[:, :4].sum() / 1e9
    assert sum(found["queue"]) * found["time_s"][1] == pytest.approx(waited_s)


def test_perfetto_gets_the_steps_of_its_window(serve, tmp_path):
    flags = f"--perfetto-out {tmp_path / 'p.json'} --perfetto-window 10ms:60ms"
    serve([(1000, 5, 9), (1016, 20, 2)], flags, cost="base_ms=10,token_ms=1")
    events = json.loads((tmp_path / "p.json").read_text())["traceEvents"]
    steps = [(e["name"], e["ts"], e["dur"], e["args"]["prefilling"]) for e in events if "dur" in e]
    assert steps == [
        ("decode", 15_000, 11_000, []),
        ("prefill + decode", 26_000, 31_000, ["1"]),
        ("decode", 57_000, 12_000, []),
    ]


def test_perfetto_keeps_a_pipelines_steps_apart(serve, tmp_path):
    flags = f"--perfetto-out {tmp_path / 'p.json'} --pipeline-parallel-size 2"
    serve([(0, 5, 9), (6, 5, 9)], flags, cost="base_ms=10")
    events = json.loads((tmp_path / "p.json").read_text())["traceEvents"]
    free_at = {e["tid"]: 0 for e in events if e["name"] == "thread_name"}
    for step in (event for event in events if "dur" in event):
        assert step["ts"] >= free_at[step["tid"]]
        free_at[step["tid"]] = step["ts"] + step["dur"]
    assert all(free_at.values())


def test_the_terminal_shows_the_split_and_the_tenants(servecast, log):
    trace = log([(0, 5, 5)] * 4, tenant=["[red]x", "y", "y", "y"])
    shown = servecast("replay", trace, "--step-cost", "base_ms=10", "--max-num-seqs", 1).out
    for words in ("waiting for a sequence slot", "The sequence limit binds", "[red]x", "stall"):
        assert words in shown
