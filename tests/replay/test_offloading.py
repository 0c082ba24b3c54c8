"""Offloading to host memory, on cases worked out on paper."""

import numpy as np
import pytest

from planner.cost.profile import Cost
from planner.cost.step import StepCost
from planner.engines import deploy, launch_command
from planner.engines.host_pool import host_pool
from planner.engines.servers import read_server
from planner.errors import InputError
from planner.metrics.attribution import PARTS, parts_ns
from planner.metrics.summary import summarize
from planner.replay import replay
from planner.trace.trace import Prefixes, Trace

BLOCK = 2**21  # bytes, of 16 tokens of Llama-3.1-8B
FLEET = {"model": "llama-3.1-8b", "block_size": 16, "async_scheduling": False}
FLEET |= {"kv_cache_tokens": 24 * 16, "kv_offloading_size": 1, "swap_gb_s": BLOCK / 3e6}
# A prompt is 10 blocks of one text, and 5 tokens more. C fills the GPU, and evicts all others.
A, B, C = (0, 165), (1, 165), (2, 355)
EVICTED = [(0, *A), (1000, *B), (2000, *C)]


def run(requests, **settings):
    arrival_ms, texts, prompts = np.int32(requests).T.copy()
    prefixes = Prefixes(np.arange(len(texts) + 1), texts.astype(np.int64), 160)
    trace = Trace(arrival_ms * np.int64(10**6), prompts, np.ones_like(prompts), prefixes=prefixes)
    cost = Cost.given(StepCost.parse("base_ms=10,token_ms=1"))
    return replay(trace, deploy(FLEET | settings), cost, explain=True)


def parts_ms(result, request):
    times = parts_ns(result, "ttft")[request] / 1e6
    return {name: ms for name, ms in zip(PARTS, times, strict=True) if ms}


def test_an_evicted_prefix_is_loaded_and_not_computed():
    requests = [*EVICTED, (3000, *A)]
    result = run(requests)
    assert parts_ms(result, 3) == {"kv_load": 10 * 3, "prefill": 10 + 5}
    summary = summarize(result)
    assert summary["offload_hit_rate"] == summary["prefix_hit_rate"] == 160 / (3 * 165 + 355)
    assert parts_ms(run(requests, kv_offloading_size=0), 3) == {"prefill": 10 + 165}


def test_loads_share_the_link_and_one_text_is_loaded_once():
    result = run([*EVICTED, (3000, *A), (3000, *B), (3000, *A)])
    # The two As run together when theirs is in, and B's load takes its turn on the link.
    assert result.latency_ms("ttft")[3:].tolist() == [30 + 20, 60 + 15, 30 + 20]
    assert result.measured.loaded[3:].tolist() == [160, 160, 0]
    assert result.requests["cached"][3:].tolist() == [160] * 3
    assert [parts_ms(result, each)["kv_load"] for each in (3, 4, 5)] == [30, 60, 30]


def test_a_load_holds_its_blocks_and_lets_others_run():
    result = run([*EVICTED, (3000, *A), (3001, 3, 9), (3002, *C)])
    assert parts_ms(result, 4) == {"prefill": 10 + 9}
    # C's text is still on the GPU, but the rest of it fits only once A has left.
    assert parts_ms(result, 5) == {
        "kv_load": 10,
        "kv_cache": 15,
        "step_under_way": 18,
        "prefill": 10 + 195,
    }


@pytest.mark.parametrize(("blocks", "loaded"), [(42, 10), (38, 6), (32, 0)])
def test_the_host_evicts_the_oldest_prompt_from_its_end(blocks, loaded):
    result = run([*EVICTED, (3000, *A)], kv_offloading_size=blocks * BLOCK / 2**30)
    assert result.measured.loaded[3] == 16 * loaded


@pytest.mark.parametrize(
    ("scheduler", "waited"), [("sglang", 30 - 15), ("trtllm", 30)], ids=["by layer", "before"]
)
def test_other_engines_load_inside_the_step(scheduler, waited):
    requests = [*EVICTED, (2500, 3, 300), (3000, *A)]
    result = run(requests, scheduler=scheduler)
    assert parts_ms(result, 4) == {"kv_load": waited, "prefill": 15}
    assert any("host cache is replayed as vLLM's" in each for each in summarize(result)["warnings"])


def test_a_timeout_frees_a_loads_blocks_and_a_lost_replica_its_host():
    slow = run([*EVICTED, (3000, *A), (3600, 3, 355)], swap_gb_s=0.001, timeout_s=0.5)
    assert slow.completed.tolist() == [True, True, True, False, True]
    twice = [each for each in (*EVICTED, (3000, *A)) for _ in range(2)]
    lost = run(twice, replicas=2, fail_replica_at_s=3.01)
    # The retry finds its text on its way for the other, and they run together.
    assert lost.latency_ms("ttft")[6:].tolist() == [30 + 20] * 2
    assert lost.measured.loaded[6:].tolist() == [160, 0]


def test_only_the_prefill_pool_offloads():
    result = run([*EVICTED, (3000, *A)], prefill_replicas=1)
    assert parts_ms(result, 3) == {"kv_load": 30, "prefill": 15}
    assert summarize(result)["offload_hit_rate"] == 160 / 850 and not result.kv.host_blocks


@pytest.mark.parametrize(
    ("settings", "token_bytes", "on_a_link"),
    [
        ({"model": "llama-3.1-70b", "tp": 4}, 80 * 4096, 80 * 1024),
        ({"model": "llama-3.1-70b", "tp": 2, "pipeline_parallel_size": 2}, 80 * 4096, 80 * 1024),
        ({"model": "llama-3.1-70b", "tp": 16}, 2 * 80 * 4096, 80 * 512),  # two GPUs to a head
        ({"model": "deepseek-v3", "tp": 8}, 61 * 1152, 61 * 1152),
        ({"model": "deepseek-v3", "tp": 16}, 16 * 61 * 1152, 61 * 1152),
        ({"model": "deepseek-v3", "tp": 8, "scheduler": "sglang"}, 8 * 61 * 1152, 61 * 1152),
    ],
)
def test_the_size_is_summed_over_a_ranks_gpus(settings, token_bytes, on_a_link):
    host = host_pool(deploy(settings | {"block_size": 16, "kv_offloading_size": 100}))
    assert (host.blocks, host.load_bytes) == (100 * 2**30 // (16 * token_bytes), 16 * on_a_link)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"replicas": 8, "kv_offloading_size": 300}, "2,400 GiB of host memory on a node"),
        ({"kv_offloading_size": 12 * BLOCK / 2**30}, "50% of the GPU's"),
        ({"replicas": 2, "kv_offloading_size": 300}, None),
        ({"replicas": 8, "tp": 2, "kv_offloading_size": 300}, None),
    ],
)
def test_an_unlikely_size_draws_a_warning(settings, words):
    found = [each for each in summarize(run(EVICTED, **settings))["warnings"] if "host" in each]
    assert [words in each for each in found] == ([True] if words else [])


@pytest.mark.parametrize(("requests", "warned"), [([*EVICTED, (3000, *A)], True), (EVICTED, False)])
def test_a_result_that_rests_on_loads_says_how_little_checks_them(requests, warned):
    warnings = summarize(run(requests))["warnings"]
    assert any("Offloading may gain less" in each for each in warnings) == warned


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model": None}, "Give --model"),
        ({"scheduler": "tgi"}, "needs --scheduler vllm or sglang or trtllm"),
        ({"enable_prefix_caching": False}, "extends the prefix cache"),
        ({"preemption_mode": "swap"}, "not both"),
        ({"kv_offloading_size": 1e-6}, "holds no block"),
        ({"model": "qwen3.5-27b", "scheduler": "sglang"}, "recurrent state"),
    ],
)
def test_what_is_not_modelled_is_refused(settings, words):
    with pytest.raises(InputError, match=words):
        run(EVICTED, **settings)


CONNECTOR = """vllm serve m --kv-transfer-config '{"kv_connector":"OffloadingConnector",
"kv_role":"kv_both","kv_connector_extra_config":{"cpu_bytes_to_use":1.073741824e+11%s}}'"""
HICACHE = "sglang serve --model-path m --tp-size 4 --enable-hierarchical-cache"


@pytest.mark.parametrize(
    ("line", "gib", "warned"),
    [
        ("vllm serve m --kv-offloading-size 80 --kv-offloading-backend native", 80, None),
        ("vllm serve m --kv-offloading-size 80 --kv-offloading-backend lmcache", 80, "backend"),
        (CONNECTOR % "", 100, None),
        (CONNECTOR % ',"eviction_policy":"arc"', 100, "--kv-transfer-config"),
        (f"{HICACHE} --hicache-size 50", 186.265, None),
        (f"{HICACHE} --hicache-size 50 --attn-dp-size 4 --enable-dp-lm-head", 46.566, "MLPs"),
        (HICACHE, None, "--hicache-ratio"),
    ],
)
def test_a_servers_host_cache_is_read(line, gib, warned):
    config = read_server(line.replace("\n", ""))
    assert config.settings.get("kv_offloading_size") == gib
    assert [warned in each for each in config.warnings] == ([True] if warned else [])


def test_launch_lines_give_the_host_cache_to_the_prefill_pool():
    fleet = {"model": "llama-3.1-8b", "gpu": "h100", "tp": 2, "kv_offloading_size": 64}
    lines = launch_command(deploy(fleet | {"prefill_replicas": 1}))
    assert ["Offloading" in line for line in lines.splitlines()] == [True, False]
    assert "--kv-offloading-size" not in lines
    assert read_server(lines).settings["kv_offloading_size"] == 64
    assert f'"host_cache_size":{32 * 2**30}' in launch_command(
        deploy(fleet | {"scheduler": "trtllm"})
    ).replace(": ", ":")
