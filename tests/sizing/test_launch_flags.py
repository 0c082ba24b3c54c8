"""Launch lines against the arguments of `vllm serve`."""

import json
import shlex

import pytest

from planner.engines import deploy, launch_command

# Read from the argument parser of vLLM 0.33.0: what each flag takes.
SWITCH = None
VLLM_FLAGS = {
    "--tensor-parallel-size": int,
    "--pipeline-parallel-size": int,
    "--speculative-config": json.loads,
    "--max-num-seqs": int,
    "--max-num-batched-tokens": int,
    "--max-model-len": int,
    "--num-gpu-blocks-override": int,
    "--block-size": int,
    "--long-prefill-token-threshold": int,
    "--gpu-memory-utilization": float,
    "--watermark": float,
    "--kv-transfer-config": str,
    "--quantization": str,
    "--kv-cache-dtype": {"auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2"},
    "--scheduling-policy": {"fcfs", "priority"},
    "--enable-expert-parallel": SWITCH,
    "--no-enable-chunked-prefill": SWITCH,
    "--no-enable-prefix-caching": SWITCH,
    "--no-async-scheduling": SWITCH,
    "--no-scheduler-reserve-full-isl": SWITCH,
}
SETTINGS = [
    {},
    {"tp": 2, "max_num_seqs": 32, "max_num_batched_tokens": 512, "max_model_len": 4096},
    {"quantization": "fp8", "kv_cache_dtype": "fp8", "gpu_memory_utilization": 0.85},
    {"num_gpu_blocks_override": 9000, "block_size": 32, "watermark": 0.01},
    {"long_prefill_token_threshold": 256, "scheduling_policy": "priority"},
    {"enable_chunked_prefill": False, "enable_prefix_caching": False, "max_model_len": 8192},
    {"async_scheduling": False, "scheduler_reserve_full_isl": False},
    {"model": "mixtral-8x7b", "tp": 4, "enable_expert_parallel": True},
    {"prefill_replicas": 2},
    {"pipeline_parallel_size": 2, "num_speculative_tokens": 3, "acceptance_length": 2.5},
    {"scheduling_policy": "fair-share", "preemption_mode": "swap", "max_queued_requests": 5},
    {"replicas": 3, "router": "least-loaded", "kv_cache_tokens": 200_000, "timeout_s": 30},
]


def lines(settings):
    deployment = deploy({"model": "llama-3.1-8b", "gpu": "h100"} | settings)
    return launch_command(deployment).splitlines()


def parsed(line):
    program, command, _, *rest = shlex.split(line, comments=True)
    assert (program, command) == ("vllm", "serve")
    words, found = iter(rest), {}
    for flag in words:
        takes = VLLM_FLAGS[flag]
        value = None if takes is SWITCH else next(words)
        assert not isinstance(takes, set) or value in takes
        found[flag] = takes(value) if callable(takes) else value
    return found


def test_every_flag_is_one_that_vllm_takes():
    used = {flag for settings in SETTINGS for line in lines(settings) for flag in parsed(line)}
    assert used == set(VLLM_FLAGS)


@pytest.mark.parametrize("settings", SETTINGS[1:5])
def test_values_arrive_unchanged(settings):
    (flags,) = map(parsed, lines(settings))
    for name, value in settings.items():
        flag = "--tensor-parallel-size" if name == "tp" else "--" + name.replace("_", "-")
        assert flags[flag] == value
