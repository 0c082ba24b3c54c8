"""Routers, a lost replica, and separate pools for prefill and decode."""

import numpy as np
import pytest

from planner.cost.select import Costs
from planner.engines import deploy
from planner.replay import replay
from planner.trace.generate import generate
from tests.simulator.workloads import COST

# 131,072 bytes a token, so each takes a millisecond on the link.
APART = "--model llama-3.1-8b --prefill-replicas 1 --kv-link-gb-s 0.131072"
CHAT = generate("chat", rate=40, duration_s=50)


def routed(router, **settings):
    result = replay(
        CHAT, deploy({"replicas": 4, "router": router, **settings}), COST, keep_steps=True
    )
    rows, homes = result.measured.step_rows, np.zeros(len(CHAT), int)
    homes[rows["request"]] = rows["replica"]
    ends = result.requests["last_token"]
    loads = [
        np.bincount(homes[:i][ends[:i] > t], minlength=4) for i, t in enumerate(CHAT.arrival_ns)
    ]
    return result, homes, np.array(loads)


def test_the_random_router_is_uniform_and_follows_the_seed():
    first, again, other = (routed("random", seed=seed)[1] for seed in (0, 0, 1))
    assert (first == again).all() and 0.2 < (first == other).mean() < 0.3
    assert np.bincount(first) == pytest.approx([500] * 4, rel=0.15)


def test_power_of_two_takes_the_lighter_of_two_different_replicas():
    _, homes, loads = zip(*(routed("power-of-two", seed=seed) for seed in range(5)), strict=True)
    homes, loads = np.concatenate(homes), np.concatenate(loads)
    distinct = np.array([len(set(row)) == 4 for row in loads])
    place = (loads < loads[np.arange(len(homes)), homes, None]).sum(axis=1)[distinct]
    # Of the six pairs, the lightest replica wins three, the next two, and the heaviest none.
    shares = np.bincount(place, minlength=4) / len(place)
    assert shares == pytest.approx([3 / 6, 2 / 6, 1 / 6, 0], abs=0.07) and not shares[3]


def test_prefix_aware_routing_finds_hits_within_a_bound_on_load():
    (aware, homes, loads), (blind, *_) = routed("prefix-aware"), routed("least-loaded")
    assert aware.requests["cached"].sum() > 1.3 * blind.requests["cached"].sum()
    assert (loads[np.arange(len(homes)), homes] <= 1.5 * loads.min(axis=1) + 4).all()


def test_a_lost_replicas_requests_resume_elsewhere(serve):
    requests = [(0, 10, 1), (0, 10, 6), (0, 10, 1), (0, 10, 1), (200, 10, 1), (200, 10, 1)]
    flags = "--replicas 2 --max-num-seqs 1 --fail-replica-at-s 0.0425"
    found = serve(requests, flags, cost="base_ms=10,token_ms=0.5")
    # The second has three tokens by 36 ms. It computes 13 again from 42.5 ms, then decodes two.
    assert found.ms("finish_s") == [15, 42.5 + 16.5 + 21, 30, 80 + 15, 215, 230]
    assert found.ms("first_token_s")[1] == 15
    assert (found.summary["retries"], found.summary["longest_stall_ms"]) == (2, 59 - 36)


def test_losing_the_only_replica_fails_the_rest(serve):
    found = serve([(0, 1, 1), (0, 1, 9), (99, 1, 1)], "--fail-replica-at-s 0.05")
    assert found.column("status") == ["completed", "no_replica_left", "no_replica_left"]


def test_kv_crosses_the_link_one_request_at_a_time(serve):
    found = serve([(0, 30, 3), (0, 50, 2), (0, 70, 1)], APART)
    assert found.ms("first_token_s") == [10, 10, 10]
    assert found.ms("finish_s") == [10 + 30 + 20, 10 + 30 + 50 + 10, 10]
    assert found.summary["prefill_pool"] == {"busy_share": 0.1, "link_use": 0.8}
    assert (found.summary["gpus"], found.summary["longest_stall_ms"]) == (2, 90)


def test_a_timeout_reaches_a_request_on_the_link(serve):
    found = serve([(0, 5, 2), (0, 500, 2)], f"{APART} --timeout-s 0.1")
    assert found.column("status") == ["completed", "timed_out"]


def test_a_slow_link_holds_kv_in_the_prefill_pool(serve):
    # Two prompts fit. Each takes 400 ms to send, and only then makes room for the next.
    flags = f"{APART} --max-model-len 999 --no-enable-prefix-caching --kv-cache-tokens"
    tight, roomy = (serve([(0, 400, 2)] * 4, f"{flags} {tokens}") for tokens in (1000, 9000))
    assert roomy.ms("first_token_s") == [10] * 4
    assert tight.ms("first_token_s") == [10, 10, 410 + 10, 810 + 10]
    assert tight.summary["attribution"]["ttft"]["binding"] == "kv_transfer"


def test_a_full_decode_pool_holds_kv_in_the_prefill_pool(serve):
    # Each pool holds two of these. The link takes 400 ns, and a decode 99 steps of 10 ms.
    flags = "--model llama-3.1-8b --prefill-replicas 1 --kv-link-gb-s 131072 --max-model-len 999"
    flags += " --no-enable-prefix-caching --kv-cache-tokens 1100"
    slow, quick = (serve([(0, 400, output)] * 6, flags) for output in (100, 2))
    # The third and fourth wait for the decode pool, so the last two wait for their memory.
    assert slow.ms("first_token_s") == pytest.approx([10, 10, 20, 30, 1010, 1020], abs=0.01)
    assert max(quick.ms("first_token_s")) < 60
    assert "until the decode pool admits it" in slow.summary["attribution"]["sentence"]


def test_each_pool_has_its_own_hardware():
    decode = {"model": "llama-3.1-8b", "gpu": "a100", "replicas": 3, "max_num_batched_tokens": 2048}
    apart = deploy(decode | {"prefill_replicas": 2, "prefill_gpu": "h100", "prefill_tp": 2})
    alone = deploy(decode | {"gpu": "h100", "tp": 2, "replicas": 2, "max_num_seqs": 256})
    cost, trace = Costs().of(apart), generate("rag", rate=0.01, duration_s=2000)
    assert apart.gpus == 7
    assert cost.scaled(2).prefill.step == Costs().of(alone).step.scaled(2)

    both, slow, fast = (
        replay(trace, each, Costs().of(each)) for each in (apart, deploy(decode), alone)
    )
    assert both.latency_ms("ttft") == pytest.approx(fast.latency_ms("ttft"), rel=0.15)
    assert both.latency_ms("tpot") == pytest.approx(slow.latency_ms("tpot"), rel=0.05)
