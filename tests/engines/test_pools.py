"""The KV pool and the context length that a server's own settings give."""

import json
import re

import pytest

from planner.engines import capacity, deploy
from planner.engines.servers import read_server

SGLANG_LOG = """\
[2026-09-14 09:00:00] server_args=ServerArgs(model_path='Qwen/Qwen3-8B', api_key='sk-secret', context_length=None, dtype='auto', mem_fraction_static=0.83, max_running_requests=None, chunked_prefill_size=4096, max_prefill_tokens=16384, schedule_policy='lpm', page_size=1, tp_size=2, dp_size=1, ep_size=1, enable_lora=None, cuda_graph_bs=[1, 2], disable_radix_cache=True, disable_overlap_schedule=False, json_model_override_args='{}', disaggregation_mode='null', cpu_offload_gb=0, attention_backend='fa3')
[2026-09-14 09:01:00 TP0] max_total_num_tokens=812345, chunked_prefill_size=4096, max_prefill_tokens=16384, max_running_requests=3072, context_len=40960, available_gpu_mem=9.10 GB
"""  # noqa: E501


def tokens(read, log, model, without=""):
    lines = [line for line in log.read_text().splitlines() if not (without and without in line)]
    return read("\n".join(lines), model=str(model)).settings["kv_cache_tokens"]


@pytest.mark.parametrize("without", ["", "Available KV"])
@pytest.mark.parametrize("version", ["0.20.0", "0.21.0"])
def test_a_windowed_pool_is_the_same_in_both_meanings(read, cases, version, without):
    folder = cases / "swa-log-new-vllm"
    found = tokens(read, folder / f"vllm-{version}.log", folder / "model", without)
    # 50.36 GiB at 880 KiB a token. The old line alone rounds the narrower layers' share down.
    expected = 54_992 if without and version == "0.20.0" else 60_007
    assert found == pytest.approx(expected, rel=0.002)


@pytest.mark.parametrize("without", ["", "Available KV"])
def test_a_hybrid_pool_is_not_divided_among_its_groups(read, cases, without):
    folder = cases / "hybrid-models"
    found = tokens(read, folder / "qwen3-next-80b.log", folder / "qwen3-next-80b", without)
    assert found == pytest.approx(7160 * 544, rel=0.001)


def test_a_logged_pool_holds_the_drafters_layer_too(read, cases):
    log = (
        "non-default args: {'speculative_config': {'method': 'eagle', 'num_speculative_tokens': 1}}"
        "\nAvailable KV cache memory: 26.00 GiB"
    )
    model = cases / "hybrid-models" / "qwen3-next-80b"  # 12 attention layers of 2 KiB a token
    assert read(log, model=str(model)).settings["kv_cache_tokens"] == pytest.approx(2**20, rel=1e-3)


@pytest.mark.parametrize("logged", ["290,864", "1,082,654"])  # the second is 33.04 × 32,768
def test_a_hybrid_pool_holds_the_logged_concurrency(read, cases, reference_data, logged):
    log = (cases / "hybrid-models" / "qwen3.5-27b.log").read_text().replace("290,864", logged)
    model = reference_data / "model-configs" / "traps" / "Qwen3.5-27B.json"
    blocks = read(log, model=str(model)).settings["kv_cache_tokens"] / 784
    assert blocks / (42 + 3) == pytest.approx(33.04, rel=0.002)


@pytest.mark.parametrize("name", ["utf16_server.log", "nbsp_server.log"])
def test_a_log_reads_alike_however_it_was_saved(name, cases, reference_data):
    clean = read_server(reference_data / "vllm-output" / "server.log")
    assert read_server(cases / "scripts" / name) == clean


def test_a_rotated_log_may_hold_nuls(read):
    assert read("\0" * 9 + "x" * 999 + "\nnon-default args: {'model': 'm'}").settings == {
        "model": "m"
    }


@pytest.mark.parametrize("start", ["", "non-default args: {'model': 'm', 'max_num_se\nqs': 4}\n"])
def test_a_log_without_its_arguments_is_doubted(read, start):
    (warning,) = read(f"{start}GPU KV cache size: 9,000 tokens").warnings
    assert "lacks vLLM's whole line" in warning


def test_a_clients_prompt_is_no_start(read):
    log = "non-default args: {'model': 'm'}\nReceived request 1: non-default args: {'model': 'x'}"
    assert read(log).settings == {"model": "m"}


@pytest.mark.parametrize("as_dict", [False, True])
def test_sglangs_log(read, as_dict):
    first, second = SGLANG_LOG.splitlines()
    if as_dict:
        first = re.sub(r"(?<=[( ])(?!server_args)(\w+)=", r"'\1': ", first)
        first = first.replace("ServerArgs(", "{").removesuffix(")") + "}"
    config = read(f"{first}\n{second}")
    assert not config.warnings and config.settings == {
        "scheduler": "sglang",
        "model": "Qwen/Qwen3-8B",
        "tp": 2,
        "kv_cache_tokens": 812_345,
        "max_num_seqs": 3072,
        "max_num_batched_tokens": 4096,
        "max_model_len": 40_960,
        "block_size": 1,
        "scheduling_policy": "lpm",
        "enable_prefix_caching": False,
        "async_scheduling": True,
    }


def test_sglangs_command():
    config = read_server(
        "docker run lmsysorg/sglang:v0.5.9-cu130 python3 -m sglang.launch_server --model "
        "qwen3-30b-a3b --tp 2 --ep 2 --dp 3 --mem-fraction 0.8 --chunked-prefill-size -1 "
        "--max-prefill-tokens 9000 --disable-overlap --schedule-policy lof --enable-metrics"
    )
    assert config.settings == {
        "scheduler": "sglang",
        "engine_version": "0.5.9-cu130",
        "model": "qwen3-30b-a3b",
        "tp": 2,
        "enable_expert_parallel": True,
        "replicas": 3,
        "mem_fraction_static": 0.8,
        "enable_chunked_prefill": False,
        "max_num_batched_tokens": 9000,
        "async_scheduling": False,
    }
    assert config.warnings == (
        "SGLang was started with --schedule-policy, which is not modelled, and left out.",
    )


@pytest.mark.parametrize(("model", "expected"), [("llama-3.1-8b", 411_000), ("qwen3-32b", 17_000)])
def test_sglangs_memory_fraction_limits_its_pool(model, expected):
    """By default it holds back 13.5 GiB of an H100, which is this fraction."""
    settings = {"scheduler": "sglang", "model": model, "gpu": "h100"}
    for stated in ({}, {"mem_fraction_static": 0.83, "max_total_tokens": 10**6}):
        assert capacity(deploy(settings | stated)).tokens == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    "command",
    [
        """vllm serve qwen3-8b --rope-scaling '{"rope_type":"yarn","factor":4.0,"""
        """"original_max_position_embeddings":32768}'""",
        "vllm serve qwen3-8b --hf-overrides.max_position_embeddings 131072",
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 vllm serve qwen3-8b --max-model-len 128K",
        """sglang serve --model qwen3-8b --json-model-override-args '{"rope_scaling":"""
        """{"type":"yarn","factor":4,"original_max_position_embeddings":32768}}'""",
    ],
)
def test_a_longer_context_is_allowed(command):
    assert deploy(read_server(command).settings).model.max_positions == 131_072


def test_yarn_starts_and_stays_in_the_launch_line(servecast, trace, cases):
    script = cases / "flags-dropped" / "yarn.sh"
    flags = ("--gpu", "h100", "--json")
    replayed = servecast("replay", trace, *flags, "--from-vllm", script).json
    slo = ("--model", "qwen3-8b", "--slo", "ttft.p99=1s", "--tp", 1, "--max-num-seqs", 64)
    today = servecast("plan", trace, *flags, *slo, "--current", f"2,{script}").json["current"]
    assert not any("refuse" in warning for warning in replayed["warnings"])
    for line in (replayed["launch_command"], today["launch_command"]):
        assert "--max-model-len 131072" in line and re.search("--hf-overrides '.*yarn", line)


def test_other_overrides_are_named():
    model = deploy({"model": "qwen3-8b", "hf_overrides": '{"num_hidden_layers": 2}'}).model
    assert "num_hidden_layers" in model.approximations[0]


@pytest.mark.parametrize(
    "command",
    [
        "vllm serve Qwen/Qwen3-235B-A22B -tp 4 --data-parallel-size 2 --enable-expert-parallel",
        "vllm serve deepseek-ai/DeepSeek-V3 -dp 8",
        "vllm serve /absent -dp 8 -ep",
    ],
)
def test_an_expert_models_ranks_are_not_replicas(command):
    config = read_server(command)
    assert config.settings.get("tp", 1) * config.settings["data_parallel_size"] == 8
    assert "replicas" not in config.settings and not config.warnings


@pytest.mark.parametrize("wrap", [str, lambda line: json.dumps({"log": f"{line}\n", "n": 1})])
def test_a_dense_models_ranks_are_counted_in_a_plain_or_wrapped_log(read, wrap):
    lines = (
        "non-default args: {'model': 'qwen3-8b', 'data_parallel_size': 4}",
        "Initializing a V1 LLM engine (v0.20.0) with config: data_parallel_size=1, block_size=32",
    )
    settings = read("\n".join(map(wrap, lines))).settings
    assert (settings["replicas"], settings["block_size"]) == (4, 32)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (SGLANG_LOG.splitlines()[1], "lacks SGLang's line"),
        (SGLANG_LOG.replace("max_prefill_tokens=16384", "max_prefill_tokens=99"), "--max-prefill"),
        (SGLANG_LOG.replace("dp_size=1", "torchao_config='int8wo'"), "--torchao-config"),
    ],
)
def test_what_sglangs_log_leaves_in_doubt(read, text, words):
    (warning,) = read(text).warnings
    assert words in warning
