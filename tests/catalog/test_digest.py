"""Stored profiles name their model by these digests, so none of them may change."""

import pytest

from planner.catalog.digest import digest
from planner.catalog.methods import with_precision
from planner.catalog.models import MODELS


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("llama-3.1-8b", "9909acd3"),
        ("qwen3-0.6b", "fb39a7b9"),
        ("qwen3-30b-a3b", "f184c94e"),
        ("deepseek-v2-lite", "fea748ab"),
        ("deepseek-v3", "b1090fde"),
        ("gpt-oss-120b", "dd779863"),
        ("gemma-3-27b", "39f67456"),
    ],
)
def test_built_in_models(name, stored):
    assert digest(MODELS[name]) == stored


@pytest.mark.parametrize(
    ("stem", "stored"),
    [
        ("gemma-4-26B-A4B", "b6400425"),
        ("nvidia--Gemma-4-31B-IT-NVFP4", "aa58a757"),
        ("nvidia--Kimi-K2.5-NVFP4", "e2947e4d"),
        ("Qwen3.5-27B", "6ca9c7b8"),
        ("Nemotron-3-Nano-30B", "d2af6e5f"),
    ],
)
def test_published_configs(published, stem, stored):
    assert digest(published(stem)) == stored


def test_precision_is_no_part_of_it():
    assert digest(with_precision(MODELS["llama-3.1-8b"], "fp8", "fp8")) == "9909acd3"
