"""Launch lines and the readers of flags, against what the engines' own parsers recorded."""

import json
import re
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from planner.engines import ENGINES, capacity, deploy, launch_command
from planner.engines.servers import read_server
from planner.engines.servers.commands import SYNTAXES
from tests.engines.parsers import LLAMA, arguments, lines

PARSED = json.loads(Path(__file__).with_name("parsed.json").read_text())
each_engine = pytest.mark.parametrize("engine", PARSED)
each_syntax = pytest.mark.parametrize(
    "syntax", [each for each in SYNTAXES if each.engine in PARSED], ids=lambda each: each.engine
)


def flags_of(engine, kind):
    return [word.lstrip("-").replace("-", "_") for word in PARSED[engine]["flags"][kind].split()]


def read_back(deployment):
    """What the line starts, on the same GPU."""
    unsaid = {"gpu": deployment.gpu, "acceptance_length": deployment.acceptance_length}
    config = read_server(launch_command(deployment), unsaid)
    assert not config.warnings
    return deploy(config.settings)


@each_engine
def test_todays_lines_are_those_that_the_engine_parsed(engine):
    """If they have changed, run `make launch-lines`."""
    today = [shlex.join(arguments(line)) for _, line in lines(engine)]
    assert today == list(PARSED[engine]["parsed"])
    assert PARSED[engine]["version"] == ENGINES[engine].version
    assert not any("no flag" in line or "refuse" in line for _, line in lines(engine))


@each_syntax
def test_a_line_is_read_as_the_engine_read_it(syntax):
    for line, theirs in PARSED[syntax.engine]["parsed"].items():
        ours = syntax.read(shlex.split(line))
        plain = {name: str(value) for name, value in theirs.items() if not isinstance(value, dict)}
        assert syntax.named(plain).items() <= ours.items()


@each_engine
def test_a_line_starts_the_fleet_that_was_replayed(engine):
    for deployment, _ in lines(engine):
        if (
            not deployment.prefill_replicas and deployment.quantization != "nvfp4"
        ):  # no flag says it
            started = read_back(deployment)
            assert capacity(started).tokens == capacity(deployment).tokens
            respelled = ("kv_cache_tokens", "mem_fraction_static", "hf_overrides", "kv_cache_dtype")
            same = dict.fromkeys(respelled) | {"kv_cache_dtype": "auto"}
            assert replace(started, **same) == replace(deployment, **same)


@each_syntax
def test_each_flag_that_we_know_takes_as_many_values_as_the_engines(syntax):
    for kind in ("switches", "single", "lists"):
        for word in flags_of(syntax.engine, kind):
            if word in syntax.spellings or syntax.is_harmless(word):
                kinds = {"switches": syntax.switches, "lists": syntax.lists, "single": ".*"}
                ours = next(name for name, form in kinds.items() if re.fullmatch(form, word))
                assert ours == kind, word


@each_syntax
def test_no_flag_of_the_engines_is_taken_for_the_start_of_another(syntax):
    words = [
        word for kind in PARSED[syntax.engine]["flags"] for word in flags_of(syntax.engine, kind)
    ]
    assert [word for word in words if len(word) > 1 and syntax.spelled_in_full(word) != word] == []


@each_syntax
def test_nothing_that_bears_on_capacity_is_called_harmless(syntax):
    words = [
        word for kind in PARSED[syntax.engine]["flags"] for word in flags_of(syntax.engine, kind)
    ]
    bears = (
        r"lora|offload|quant|dtype|graph(?!_metrics)|compil|parallel_size|max_num|sched|attention"
    )
    harmless = [word for word in words if syntax.is_harmless(word)]
    assert len(harmless) > 50
    assert [w for w in harmless if re.search(bears, w) and not re.search("log_|metrics", w)] == []


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "llama-3.1-70b", "tp": 2},
        {"model": "llama-3.1-70b", "tp": 2, "scheduler": "sglang"},
        {"kv_cache_memory_bytes": 2**30},
        {"enable_chunked_prefill": False, "max_num_batched_tokens": 4096},
    ],
)
def test_a_line_has_a_length_that_starts(settings):
    deployment = deploy(LLAMA | settings)
    started = read_back(deployment)
    # SGLang would start as it is, and then fail a request of the length that it offers.
    assert capacity(deployment).refusals or capacity(deployment).longest < deployment.length_limit
    assert not capacity(started).refusals and capacity(started).longest >= started.length_limit
    assert started.max_model_len >= min(4096, 0.8 * capacity(deployment).longest)


def test_two_pools_share_the_length_that_fits_both():
    apart = {"model": "llama-3.1-70b", "tp": 8, "prefill_replicas": 1, "prefill_tp": 2}
    first, second = re.findall(r"--max-model-len (\d+)", launch_command(deploy(LLAMA | apart)))
    assert first == second and int(first) < 20_000


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model": "llama-3.1-70b", "tp": 2, "max_model_len": 99_000}, "would refuse to start"),
        ({"block_size": 8}, "a multiple of 16"),
        ({"prefix_cache_retention_interval": 64}, "needs windowed or recurrent layers"),
        ({"model": "gpt-oss-20b", "prefix_cache_retention_interval": 9}, "whole blocks of 16"),
        ({"max_concurrent_requests": 9, "engine_version": "0.28.0"}, "no flag for --max-conc"),
        ({"prefill_replicas": 1}, "proxy"),
        ({"scheduler": "sglang"}, "for max_total_num_tokens"),
    ],
)
def test_what_a_line_cannot_do_is_in_its_comment(settings, words):
    assert words in launch_command(deploy(LLAMA | settings)).splitlines()[0].partition("  # ")[2]


def test_experts_that_tp_cuts_through_an_fp8_block(cases):
    def objections(**settings):
        model = str(cases / "block-fp8-experts-tp8" / "model")
        deployment = deploy({"model": model, "gpu": "h200", "tp": 8} | settings)
        cautions = [text for text in deployment.model.approximations if "fp8 blocks" in text]
        return [*capacity(deployment).refusals], cautions

    (refusal,), () = objections(engine_version="0.21.0")
    (), (caution,) = objections()
    assert "at TP 4 or with --enable-expert-parallel" in refusal and refusal in caution
    assert objections(tp=4) == objections(enable_expert_parallel=True) == ([], [])


def test_tensorrt_llm_is_given_a_file_of_options():
    settings = {"scheduler": "trtllm", "model": "mixtral-8x7b", "tp": 4, "kv_cache_dtype": "fp8"}
    deployment = deploy(LLAMA | settings | {"enable_expert_parallel": True, "block_size": 64})
    spy = 'trtllm-serve() { echo "${@:1:$#-1}"; cat "${!#}"; }\n'
    script = spy + launch_command(deployment)
    words, file = subprocess.check_output(["bash", "-c", script], text=True).splitlines()
    assert words.endswith("--ep_size 4 --extra_llm_api_options") and "--set" not in words
    assert yaml.safe_load(file)["kv_cache_config"] == {
        "dtype": "fp8",
        "max_tokens": capacity(deployment).tokens,
        "free_gpu_memory_fraction": 0.95,
        "tokens_per_block": 64,
    }


def test_tgi_is_told_by_variables():
    line = launch_command(deploy(LLAMA | {"scheduler": "tgi", "enable_prefix_caching": False}))
    assert line.startswith("PREFIX_CACHING=0 text-generation-launcher ")
    assert "--max-batch-total-tokens" not in line


@pytest.mark.parametrize(("gpu", "budget"), [("l40s", 4096), ("a100", 8192), ("b200", 16_384)])
def test_sglang_has_its_own_default_budget(gpu, budget):
    assert deploy({"scheduler": "sglang", "gpu": gpu}).max_num_batched_tokens == budget


@pytest.mark.parametrize(
    ("settings", "caches"),
    [
        ({}, True),
        ({"enable_prefix_caching": False}, False),
        ({"num_speculative_tokens": 3, "acceptance_length": 2}, False),
    ],
)
def test_sglangs_decode_pool_is_asked_for_its_prefix_cache(settings, caches):
    fleet = deploy(LLAMA | settings | {"scheduler": "sglang", "prefill_replicas": 1})
    asked = ["decode-enable-radix-cache" in line for line in launch_command(fleet).splitlines()]
    assert asked == [False, caches]
