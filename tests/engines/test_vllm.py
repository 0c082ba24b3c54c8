"""Engine settings from vLLM's own start-up log, and from command lines."""

import pytest

from planner.engines import capacity, deploy, launch_command
from planner.engines.servers import read_server

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA = "meta-llama/Llama-3.1-8B-Instruct"
GPU_LOG = f"""\
INFO [utils.py:1] non-default args: {{'model': '{LLAMA}', 'api_key': ['sk-secret'], 'tensor_parallel_size': 2, 'speculative_config': {{'model': 'draft'}}}}
INFO [scheduler.py:1] Chunked prefill is enabled with max_num_batched_tokens=8192.
INFO [core.py:1] Initializing a V1 LLM engine (v0.11.0) with config: model='{LLAMA}', speculative_config=SpeculativeConfig(method='eagle', model='draft'), max_seq_len=32768, data_parallel_size=1, tensor_parallel_size=2, quantization=None, kv_cache_dtype=fp8, device_config=cuda, chunked_prefill_enabled=True
INFO [kv_cache_utils.py:1] GPU KV cache size: 1,900,000 tokens
"""  # noqa: E501


@pytest.fixture
def gpu_log(tmp_path):
    path = tmp_path / "server.log"
    path.write_text("INFO non-default args: {'max_num_seqs': 3}\nTraceback\n" + GPU_LOG)
    return path


def test_a_real_log_and_the_command_that_wrote_it_agree(reference_data):
    logged = read_server(reference_data / "vllm-output" / "server.log").settings
    typed = read_server(
        f"vllm serve {SMOL} --host 127.0.0.1 --enforce-eager --max-model-len 2K \\\n"
        "--max-num-seqs=16 --max_num_batched_tokens 256 --block-size 32 "
        "--kv-cache-memory-bytes 268435456 > server.log"
    ).settings
    assert typed == {
        "model": SMOL,
        "max_model_len": 2048,
        "max_num_seqs": 16,
        "max_num_batched_tokens": 256,
        "block_size": 32,
        "kv_cache_memory_bytes": 2**28,
    }
    assert capacity(deploy(typed)).tokens == 11_648
    assert (
        logged.items() >= (typed | {"kv_cache_tokens": 11_648, "async_scheduling": False}).items()
    )


def test_the_last_start_in_a_log_counts(gpu_log):
    config = read_server(gpu_log)
    assert config.settings == {
        "model": LLAMA,
        "tp": 2,
        "max_num_batched_tokens": 8192,
        "max_model_len": 32_768,
        "kv_cache_dtype": "fp8",
        "kv_cache_tokens": 1_900_000,
        "enable_chunked_prefill": True,
        "engine_version": "0.11.0",
        "speculative_method": "eagle",
        "speculative_model": "draft",
    }
    assert not deploy(config.settings).async_scheduling
    assert "number of drafts is not stated" in config.warnings[0]


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve --enable-prefix-caching org/m -tp 4 -dp 2 --max-model-len -1 && echo --tp 8",
        "docker run -p 1:1 vllm/vllm-openai:v1 --model org/m -tp=4 -dp 2 --enable-prefix-caching",
        "#!/bin/sh\n# vllm serve old\nexec python -m vllm.entrypoints.openai.api_server \\\n"
        "  --model org/m --served-model-name a b --tensor-parallel-size 4 -dp 2 \\\n"
        "  --limit-mm-per-prompt '{\"a\": 1}' --enable-prefix-caching # it's on\necho 'done\n",
    ],
)
def test_ways_to_start_a_server(text, tmp_path):
    (script := tmp_path / "start.sh").write_text(text)
    expected = {"model": "org/m", "tp": 4, "replicas": 2, "enable_prefix_caching": True}
    assert read_server(script).settings == read_server(text).settings == expected


def test_a_recommended_command_reads_back():
    flags = {"model": LLAMA, "gpu": "h100", "tp": 2, "quantization": "fp8", "watermark": 0.01}
    flags |= {"async_scheduling": False, "scheduling_policy": "priority", "max_num_seqs": 48}
    unsaid = {"gpu": "h100", "acceptance_length": 2.5}
    flags |= {"num_speculative_tokens": 3, "speculative_method": "ngram"}
    deployment = deploy(flags | unsaid | {"pipeline_parallel_size": 2})
    config = read_server(launch_command(deployment), unsaid)
    assert deploy(config.settings) == deployment and not config.warnings


@pytest.mark.parametrize("method", ["ngram", "eagle3"])
@pytest.mark.parametrize(
    "text",
    [
        """vllm serve m -pp 2 -sc '{"method":"METHOD","num_speculative_tokens":4,"model":"d"}'""",
        "vllm serve m --pipeline-parallel-size=2 --speculative-config.method METHOD "
        "--speculative-config.prompt_lookup_max 9 --speculative_config.num-speculative-tokens=4",
        "vllm serve --spec-method METHOD --spec-tokens 4 --spec-model d m -pp 2",
        "non-default args: {'model': 'm', 'pipeline_parallel_size': 2, 'speculative_config': "
        "{'model': 'd', 'num_speculative_tokens': 4, 'method': 'METHOD'}}",
        "non-default args: {}\n"
        "Initializing a V1 LLM engine (v) with config: model='m', speculative_config="
        "SpeculativeConfig(method='METHOD', model='d', num_spec_tokens=4), "
        "pipeline_parallel_size=2",
    ],
)
def test_pipelines_and_speculation_are_read(text, method, tmp_path):
    (path := tmp_path / "start").write_text(text.replace("METHOD", method))
    config = read_server(path)
    assert not config.warnings and config.settings | {"speculative_model": "d"} == {
        "model": "m",
        "pipeline_parallel_size": 2,
        "num_speculative_tokens": 4,
        "speculative_method": method,
        "speculative_model": "d",
    }


def test_a_stage_holds_kv_only_for_its_own_layers():
    # Llama's 32 layers take 4 KiB each for a token, and the fullest of three stages has 11.
    command = f"vllm serve {LLAMA} -pp 3 --kv-cache-memory-bytes {11 * 4096 * 4800}"
    assert capacity(deploy(read_server(command).settings)).tokens == 4800


def test_a_pipeline_is_not_timed_from_outside(servecast):
    flags = ("--gpu", "h100", "--from-vllm", "vllm serve m -pp 2")
    assert "one stage" in servecast("calibrate", "endpoint", "no-url", *flags, status=2).err


def test_flags_prevail_and_void_the_logged_kv_size(servecast, trace, gpu_log):
    flags = ("replay", trace, "--gpu", "h100", "--from-vllm", gpu_log, "--json")
    assert servecast(*flags).json["kv_capacity_tokens"] == 1_900_000
    outcome = servecast(*flags, "--tp", 1)
    assert outcome.json["kv_capacity_tokens"] < 1_000_000
    assert "does not hold with another --tp" in outcome.err


def test_plan_judges_the_current_deployment_and_saves_no_key(servecast, trace, gpu_log):
    flags = ("plan", trace, "--model", "llama-3.1-8b", "--gpu", "h100", "--slo", "ttft.p99=1s")
    command = 'vllm serve /mnt/m --api-key sk-secret --max-num-seqs 7 -tp 2 -cc \'{"a":1,"b":2}\''
    for source, seqs in ((gpu_log, 1024), (command, 7)):
        outcome = servecast(*flags, "--current", f"replicas=3,{source}", "--json")
        current = outcome.json["current"]
        assert (current["gpus"], current["tp"], current["max_num_seqs"]) == (6, 2, seqs)
        assert "sk-secret" not in outcome.out + outcome.err


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.log", "Cannot read missing.log"),
        ("llama-server m --api-key sk-secret", "command line in quotes"),
        ("vllm serve m --api-key 'sk-secret", "unclosed quote"),
        ("vllm serve m --max-num-seqs $SEQS", "--max-num-seqs is '$SEQS'"),
        ("vllm serve m --speculative-config ngram", "not a JSON object"),
        ("vllm serve qwen3-32b --spec-method ngram --spec-tokens 2", "needs --acceptance-length"),
        (None, "neither"),
    ],
)
def test_what_cannot_be_read_is_refused(source, message, servecast, trace):
    said = servecast("replay", trace, "--from-vllm", source or trace, status=2).err
    assert message in said
    assert "sk-secret" not in said
