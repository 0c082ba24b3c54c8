"""The cost of latent, sparse and recurrent layers, against the tables and against arithmetic."""

from dataclasses import replace

import pytest

from planner.catalog.gpus import GPUS
from planner.catalog.models import find_model
from planner.catalog.split import Split
from planner.cost.mixers import mixer_caveats, mixer_terms
from planner.cost.roofline import Rank
from planner.cost.step import StepCost
from planner.cost.tables import Tables

FREE = StepCost((0, 1), (0.0, 0.0))


@pytest.fixture
def rank(reference_data):
    def of(config, gpu="b200", tp=1, cache="auto"):
        model = find_model(str(reference_data / f"model-configs/current/{config}.json"))
        return Rank(replace(model, kv_cache_dtype=cache), GPUS[gpu], Split(tp))

    return of


def test_the_floor_of_sparse_attention_reads_its_keys_and_its_index(rank):
    least = rank("deepseek-ai--DeepSeek-V3.2", "h200", tp=8).floored(FREE)
    assert least.window_kv_token_ms == pytest.approx(61 * 576 * 2 / 4.8e9)
    assert least.kv_token_ms == pytest.approx(61 * 132 / 4.8e9)


def test_latent_decodes_of_all_heads_are_bound_by_arithmetic(rank):
    sliced, whole = (rank("deepseek-ai--DeepSeek-R1", "h200", tp).floored(FREE) for tp in (8, 1))
    assert sliced.kv_token_ms == pytest.approx(61 * 576 * 2 / 4.8e9)
    assert whole.kv_token_ms == pytest.approx(61 * 2 * 128 * (576 + 512) / 989e9)


@pytest.mark.parametrize(
    ("config", "tables"),
    [
        ("deepseek-ai--DeepSeek-R1", {"latent_decode", "latent_prefill", "absorb"}),
        ("zai-org--GLM-5.2", {"dsa_decode", "dsa_prefill"}),
        (
            "deepseek-ai--DeepSeek-V4-Flash",
            {"csa_decode", "csa_prefill", "hca_decode", "hca_prefill", "hyper_connection"},
        ),
    ],
)
def test_a_table_from_the_datasheet_is_noted(rank, config, tables):
    unmeasured = Tables({}, GPUS["mi355x"])
    mixer_terms(rank(config, "mi355x"), unmeasured, 1)
    assert {key.partition("/")[0] for key in unmeasured.estimated} == tables


def test_mamba_says_that_nothing_whole_covers_it(rank):
    (caveat,) = mixer_caveats(rank("nvidia--Nemotron-H-56B-Base-8K"))
    assert "no whole step or served run covers Mamba" in caveat
    assert mixer_caveats(rank("Qwen--Qwen3.5-35B-A3B")) == []
