"""Layouts: their names in each engine, their nodes, and which of them an engine would start."""

import json
import re
import subprocess

import pytest

from planner.catalog.split import Split
from planner.engines import capacity, deploy, launch_command
from planner.engines.servers import read_server
from planner.errors import InputError

DEEPSEEK = {"model": "deepseek-v3", "gpu": "b200"}
QWEN = {"model": "qwen3-30b-a3b", "gpu": "h200"}
WIDE = DEEPSEEK | {"data_parallel_size": 16, "enable_expert_parallel": True, "max_num_seqs": 64}
NGRAM = {"num_speculative_tokens": 2, "acceptance_length": 2, "speculative_method": "ngram"}


@pytest.mark.parametrize(
    ("settings", "gpus", "nodes"),
    [
        ({"replicas": 5, "tp": 2}, 10, 2),
        ({"replicas": 3, "pipeline_parallel_size": 3}, 9, 2),
        ({"replicas": 5, "pipeline_parallel_size": 3}, 15, 3),  # two on a node
        ({"replicas": 3, "tp": 4, "data_parallel_size": 2, "gpu": "gb200"}, 24, 6),
        ({"tp": 4, "prefill_replicas": 2, "prefill_tp": 2}, 8, 1),
        ({"tp": 4, "prefill_replicas": 1, "prefill_gpu": "h100"}, 8, 2),
    ],
)
def test_a_fleet_is_counted_in_nodes(settings, gpus, nodes):
    fleet = deploy(QWEN | settings)
    assert (fleet.gpus, fleet.nodes) == (gpus, nodes)


def test_a_dense_models_ranks_are_replicas():
    pools = {"model": "qwen3-8b", "replicas": 3, "prefill_replicas": 1}
    as_replicas = deploy(pools | {"replicas": 6, "prefill_replicas": 2})
    assert deploy(pools | {"data_parallel_size": 2}) == as_replicas


@pytest.mark.parametrize(
    ("flags", "split"),
    [
        ("-tp 2 -dp 4 --enable-expert-parallel", "2 4 8"),
        ("--tp 2 --dp-size 4 --ep-size 8", "2 4 8"),
        ("--scheduler sglang --tp-size 8 --attn-dp-size 4 --ep-size 2", "2 4 2"),
        ("--scheduler sglang --tp-size 8 --dp-size 8 --enable-dp-attention", "1 8 1"),
        ("--scheduler trtllm --tp_size 4 --ep_size 4 --enable_attention_dp", "1 4 4"),
    ],
)
def test_each_engines_own_flags_give_its_own_gpus(servecast, trace, flags, split):
    common = ("replay", trace, "--model", QWEN["model"], "--step-cost", "base_ms=5", "--json")
    tp, dp, ep = split.split()
    engine = flags.split()[:2] if "--scheduler" in flags else []
    ours = ("--tp", tp, "--data-parallel-size", dp, "--expert-parallel-size", ep)
    theirs = servecast(*common, *flags.split()).json
    assert theirs["gpus"] == int(tp) * int(dp)
    assert theirs["launch_command"] == servecast(*common, *engine, *ours).json["launch_command"]


@pytest.mark.parametrize(
    ("settings", "split"),
    [
        ({"prefill_data_parallel_size": 4}, Split(1, 4, 4)),
        ({"prefill_expert_parallel_size": 1}, Split(1, 8, 1)),
        ({"expert_parallel_size": 2, "prefill_enable_expert_parallel": False}, Split(1, 8, 1)),
        ({"expert_parallel_size": 2, "prefill_expert_parallel_size": 8}, Split(1, 8, 8)),
    ],
)
def test_the_prefill_pool_has_its_own_experts(settings, split):
    fleet = {"scheduler": "sglang", "data_parallel_size": 8, "expert_parallel_size": 8}
    assert deploy(QWEN | fleet | {"prefill_replicas": 1} | settings).prefill_pool.split == split


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tp": 4, "expert_parallel_size": 2}, "vLLM deals experts to all 4 GPUs"),
        ({"tp": 4, "expert_parallel_size": 3}, "must divide the 4 GPUs"),
        ({"tp": 4, "expert_parallel_size": 1, "enable_expert_parallel": True}, "contradicts"),
        ({"scheduler": "trtllm", "tp": 2, "data_parallel_size": 2}, "each GPU is a rank"),
        ({"scheduler": "trtllm", "gpu": "mi300x"}, "NVIDIA's GPUs only"),
        ({"scheduler": "tgi", "data_parallel_size": 2}, "vllm or sglang or trtllm"),
        ({"scheduler": "sglang", "dp_size": 0}, "--data-parallel-size is 0"),
        ({"tp_size": 6, "attn_dp_size": 4}, "a multiple of 4"),
        ({"tp": 8, "dp_size": 8, "enable_dp_attention": True}, "Write --tp-size"),
        ({"tp_size": 8, "enable_dp_attention": True}, "needs a number of ranks"),
    ],
)
def test_what_an_engine_cannot_be_told_is_refused(settings, words):
    with pytest.raises(InputError, match=words):
        deploy(QWEN | settings)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"data_parallel_size": 12}, "12 GPUs are not whole nodes of 8"),
        (WIDE | {"data_parallel_size": 24}, "256 experts do not divide among 24"),
        (WIDE | {"scheduler": "sglang", "max_num_seqs": 1025}, "DeepEP sends at most"),
        (NGRAM | {"scheduler": "sglang", "data_parallel_size": 2}, "n-gram speculation with DP"),
        (WIDE | {"scheduler": "trtllm", "data_parallel_size": 32, "enable_expert_parallel": False},
         "not whole fp8 blocks"),
        ({"scheduler": "trtllm", "quantization": "nvfp4"}, "need Blackwell"),
        ({"scheduler": "trtllm", "quantization": "fp8", "gpu": "a100"}, "cannot compute in fp8"),
        ({"scheduler": "trtllm", "model": "gpt-oss-20b", "gpu": "l40s"}, "need Hopper"),
        ({"model": "glm-5-fp8", "gpu": "a100", "tp": 8, "pipeline_parallel_size": 2}, "Hopper"),
        ({"quantization": "nvfp4", "gpu": "mi355x"}, "no NVFP4 kernels"),
        (DEEPSEEK | {"scheduler": "tgi", "tp": 16}, "one node only"),
        (DEEPSEEK | {"scheduler": "tgi", "tp": 8, "model": "deepseek-v3.2"}, "sparse attention"),
    ],
)  # fmt: skip
def test_what_an_engine_would_not_start_is_named(settings, words):
    deployment = deploy(QWEN | {"max_model_len": 8192} | settings)
    (refusal,) = capacity(deployment).refusals
    assert words in refusal and words in launch_command(deployment)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "reserve up to 52 GiB more"),  # 15 × 16,384 tokens × 8 experts × 28 KiB
        ({"data_parallel_size": 8, "pipeline_parallel_size": 2}, "a rank's stages together"),
    ],
)
def test_where_vllms_ranks_may_do_worse_than_replayed(settings, words):
    assert words in " ".join(deploy(WIDE | settings).model.approximations)


def test_each_of_vllms_nodes_has_its_own_ranks():
    lines = launch_command(deploy(WIDE | {"gpu": "gb200"})).splitlines()
    starts = [re.findall(r"--data-parallel-start-rank (\d+)", line) for line in lines]
    assert starts == [[], ["4"], ["8"], ["12"]]
    assert ["--headless" in line for line in lines] == [False, True, True, True]
    assert all("--all2all-backend flashinfer_nvlink_one_sided" in line for line in lines)


def test_sglang_before_its_first_release_has_other_flags():
    lines = launch_command(deploy(WIDE | {"scheduler": "sglang", "engine_version": "0.5.9"}))
    assert re.findall(r"--node-rank (\d)", lines) == ["0", "1"]
    assert "--tp-size 16 --dp-size 16 " in lines and "--enable-dp-attention" in lines
    assert deploy(read_server(lines).settings).split == Split(1, 16, 16)


def test_tensorrt_llm_has_a_task_for_each_gpu(tmp_path):
    script = 'srun() { echo "$@"; cat "${!#}"; }\n'
    script += launch_command(deploy(WIDE | {"scheduler": "trtllm", "gpu": "gb200"}))
    words, file = subprocess.check_output(["bash", "-c", script], text=True, cwd=tmp_path).split(
        "\n", 1
    )
    assert words.startswith("--nodes 4 --ntasks 16 --ntasks-per-node 4 ")
    assert re.search("trtllm-llmapi-launch trtllm-serve .*--tp_size 16 .*--ep_size 16", words)
    assert json.loads(file)["enable_attention_dp"] is True


@pytest.mark.parametrize("scheduler", ["vllm", "sglang"])
def test_two_pools_are_read_back(scheduler):
    prefill = {"prefill_replicas": 1, "prefill_tp": 8, "prefill_data_parallel_size": 1}
    fleet = deploy(WIDE | prefill | {"scheduler": scheduler, "prefill_expert_parallel_size": 1})
    lines = launch_command(fleet).splitlines()
    started = deploy(
        read_server("\n".join(lines[:1] * 3 + lines[1:] * 2), {"gpu": "b200"}).settings
    )
    assert (started.prefill_replicas, started.replicas, started.gpus) == (3, 2, 56)
    assert (started.split, started.prefill_pool.split) == (Split(1, 16, 16), Split(8))
    assert started.max_num_batched_tokens == fleet.max_num_batched_tokens
    assert capacity(started).tokens == capacity(fleet).tokens


def test_sglangs_log_has_divided_its_chunks_and_not_its_requests(read):
    log = (
        "server_args=ServerArgs(model_path='deepseek-v3', tp_size=8, dp_size=4, ep_size=1, "
        "enable_dp_attention=True, enable_dp_lm_head=True, moe_a2a_backend='deepep', "
        "chunked_prefill_size=2048, max_running_requests=256, moe_runner_backend='auto')"
    )
    config = read(log)
    fleet = deploy(config.settings)
    assert (fleet.split, fleet.max_num_seqs) == (Split(2, 4, 8), 64)
    assert fleet.max_num_batched_tokens == 2048 and not config.warnings


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("sglang serve --model qwen3-8b --tp 2 --attn-dp-size 2 --enable-dp-lm-head", "MLPs"),
        ("sglang serve --model deepseek-v3 --tp 8 --attn-dp-size 8", "--enable-dp-lm-head"),
        ("vllm serve deepseek-v3 -dp 16 -dpl 8 -ep --all2all-backend naive", "--all2all-backend"),
        (
            "vllm serve deepseek-v3 -dp 8 -ep --enable-eplb --enable-dbo",
            "--enable-eplb, --enable-dbo",
        ),
    ],
)
def test_what_the_replay_does_otherwise_is_warned_of(command, words):
    (warning,) = read_server(command).warnings
    assert words in warning
