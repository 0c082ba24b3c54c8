"""Methods of speculation under each engine's names, and what to expect of them."""

import csv
from statistics import median

import pytest

from planner.engines import deploy, launch_command
from planner.engines.servers import read_server
from planner.engines.settings import read_setting
from planner.engines.speculation import TYPICAL
from planner.errors import InputError

DEEPSEEK = {"model": "deepseek-v3", "acceptance_length": 2}
THREE = {"num_speculative_tokens": 3}


def test_typical_lengths_are_those_measured(reference_data):
    rows = list(
        csv.DictReader((reference_data / "acceptance_lengths.csv").read_text().splitlines())
    )
    for method, figures in TYPICAL.items():
        for drafts, stated in enumerate(figures, 1):
            lengths = [
                float(row["acceptance_length"])
                for row in rows
                if row["method"].startswith(method) and int(row["draft_tokens"]) == drafts
            ]
            assert stated == pytest.approx((min(lengths), median(lengths), max(lengths)), abs=0.051)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, r"Mean acceptance length.*spec_decode_num_drafts.*mtp and 3 drafts.*2\.5 to 3\.4"),
        ({"scheduler": "sglang", "speculative_method": "eagle"}, r"accept len.*2\.8 to 3\.0"),
        ({"scheduler": "trtllm", "model": "qwen3-8b"}, "avg_decoded_tokens_per_iter.*ngram"),
        ({"num_speculative_tokens": 12}, "from 1 to 13.*8 drafts"),
    ],
)
def test_the_user_is_told_where_to_find_acceptance(settings, words):
    with pytest.raises(InputError, match=words):
        deploy({"model": "deepseek-v3"} | THREE | settings)


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        (THREE, "mtp"),
        (THREE | {"model": "qwen3-8b"}, "ngram"),
        (THREE | {"speculative_model": "org/head"}, "eagle"),
        (THREE | {"speculative_method": "deepseek_mtp"}, "mtp"),
        ({"speculative_config": '{"method": "ngram", "num_speculative_tokens": 3}'}, "ngram"),
        ({"speculative_config": {"method": "eagle3", "num_speculative_tokens": 3}}, "eagle"),
        (THREE | {"speculative_config": '{"model": "org/EAGLE3-Llama"}'}, "eagle"),
        ({"speculative_algorithm": "EAGLE", "speculative_num_steps": 3}, "mtp"),
        ({"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 4}, "ngram"),
        (THREE | {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": "h"}, "eagle"),
        ({"decoding_type": "Eagle3", "max_draft_len": 3}, "eagle"),
    ],
)
def test_each_engines_names_for_a_method(settings, method):
    deployment = deploy(DEEPSEEK | {name: read_setting(name, v) for name, v in settings.items()})
    assert (deployment.draft_method, deployment.num_speculative_tokens) == (method, 3)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (THREE | {"model": "qwen3-8b", "speculative_method": "mtp"}, "no multi-token prediction"),
        (THREE | {"speculative_method": "medusa"}, "medusa"),
        (THREE | {"speculative_config": '{"num_speculative_tokens": 2}'}, "Give only one"),
        ({"speculative_config": '{"num_speculative_tokens": "many"}'}, "a whole number"),
        ({"speculative_config": '{"method": "mtp"}'}, "needs drafts"),
        ({"speculative_config": '{"parallel_drafting": true}'}, "'parallel_drafting'"),
        (THREE | {"speculative_config": '{"model": "org/Llama-1B"}'}, "a whole draft model"),
        ({"speculative_config": "mtp"}, "not a JSON object"),
        ({"speculative_num_steps": 3, "speculative_num_draft_tokens": 8}, "A tree of drafts"),
    ],
)
def test_what_cannot_be_drafted_is_refused(settings, words):
    with pytest.raises(InputError, match=words):
        deploy(DEEPSEEK | settings)


@pytest.mark.parametrize("scheduler", ["vllm", "sglang", "trtllm"])
def test_eagle_needs_a_checkpoint(scheduler):
    settings = DEEPSEEK | THREE | {"scheduler": scheduler, "speculative_method": "eagle"}
    line, _, comment = launch_command(deploy(settings)).partition("  # ")
    assert "EAGLE_CHECKPOINT" in line and "--speculative-model" in comment
    line = launch_command(deploy(settings | {"speculative_model": "org/head"}))
    assert "org/head" in line and "EAGLE_CHECKPOINT" not in line


@pytest.mark.parametrize(
    ("flags", "drafts", "words"),
    [
        ("EAGLE3 --speculative-num-steps 5 --speculative-eagle-topk 4", 7, "a tree"),
        ("STANDALONE --speculative-draft-model-path small", 7, "an EAGLE head"),
    ],
)
def test_other_ways_of_drafting_are_warned_of(flags, drafts, words):
    command = "sglang serve --model m --speculative-num-draft-tokens 8 --speculative-algorithm"
    config = read_server(f"{command} {flags}")
    (warning,) = config.warnings
    assert words in warning and config.settings["num_speculative_tokens"] == drafts
