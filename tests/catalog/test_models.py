import csv
import json
import subprocess
import sys

import pytest

from planner.catalog import models
from planner.catalog.cache import request_cache
from planner.catalog.memory import kv_bytes_per_token, weights_gib
from planner.catalog.models import MODELS, find_model
from planner.catalog.split import Split
from planner.errors import InputError


class HubAskedError(Exception):
    pass


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    def fetch(repo):
        raise HubAskedError(repo)

    monkeypatch.setattr(models, "fetch_config", fetch)


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_built_ins_match_the_table_of_facts(reference_data):
    for row in rows(reference_data / "models.csv"):
        # The table has the base model of Qwen2.5-14B, whose context is longer than the tuned one's.
        name = row["model"].lower()
        model = find_model("Qwen/Qwen2.5-14B") if name == "qwen2.5-14b" else MODELS[name]
        facts = {"layers": model.layers, "hidden": model.hidden, "vocab": model.vocab}
        for fact, value in (facts | vars(model.nominal)).items():
            assert value == int(row[fact]), (model.name, fact)
        assert model.max_positions == int(row["max_positions"])
        if not request_cache(model, 1).window:
            assert kv_bytes_per_token(model, 1) == int(row["kv_bytes_per_token_bf16"])
        if logged := row["weights_gib_logged_by_vllm"]:
            assert weights_gib(model, Split(1)) == pytest.approx(float(logged), rel=0.01)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("qwen2.5-32b", 32.8),
        ("qwen2.5-72b", 72.7),
        ("qwen3-235b-a22b", 235),
        ("mixtral-8x22b", 141),
    ],
)
def test_other_built_ins_have_their_published_size(name, billions):
    assert weights_gib(MODELS[name], Split(1)) * 2**30 / 2e9 == pytest.approx(billions, rel=0.003)


def test_every_measured_model_resolves_offline(reference_data):
    tables = [*reference_data.glob("serving/*.csv"), *reference_data.glob("steps/h100*.csv")]
    names = {row["model"] for table in tables for row in rows(table)}
    assert len(names) > 10
    assert {find_model(name).name for name in names} <= MODELS.keys()


def test_each_built_in_is_found_by_its_name_and_its_id():
    for model in MODELS.values():
        assert find_model(model.name.upper()) == find_model(model.source) == model


@pytest.mark.parametrize(
    ("given", "name", "weights", "cache"),
    [
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", "llama-3.1-8b", "none", "auto"),
        ("META-LLAMA/llama-2-7b-chat-hf", "llama-2-7b", "none", "auto"),
        ("mistralai/Mistral-Nemo-Base-2407", "mistral-nemo", "none", "auto"),
        ("Qwen/Qwen3-32B-FP8", "qwen3-32b", "fp8", "auto"),
        ("Qwen/Qwen2.5-7B-Instruct-AWQ", "qwen2.5-7b", "int4", "auto"),
        ("nvidia/Llama-3.1-8B-Instruct-FP8", "llama-3.1-8b", "fp8", "fp8"),
        ("RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w8a8", "llama-3.1-8b", "int8", "auto"),
    ],
)
def test_variants(given, name, weights, cache):
    model = find_model(given)
    assert (model.name, model.source) == (name, given)
    assert (model.quantization, model.kv_cache_dtype) == (weights, cache)
    assert bool(model.approximations) == (weights != "none")


def test_qwen_tuned_and_base_models_keep_their_own_context():
    assert find_model("Qwen/Qwen2.5-14B-Instruct").max_positions == 32_768
    assert find_model("Qwen/Qwen2.5-7B").max_positions == 131_072
    assert find_model("Qwen2.5-14B-Instruct").source == "Qwen/Qwen2.5-14B-Instruct"


@pytest.mark.parametrize(
    "given",
    [
        "someone/Llama-3.1-8B",
        "someone/Llama-3.1-8B-Instruct-AWQ-INT4",
        "meta-llama/Llama-3.1-405B-Instruct-FP8",
        "nvidia/Llama-3.3-70B-Instruct-FP4",
        "Qwen/Qwen3-30B-A3B-Instruct-2507",
        "Qwen/Qwen3-30B-A3B-FP8",
        "Qwen/Qwen2.5-7B-Instruct-1M",
        "Qwen/Qwen3.5-27B-GPTQ-Int4",
        "moonshotai/Kimi-K2-Instruct-0905",
        "Qwen/Qwen2.5-72B-Instruct-AWQ",
    ],
)
def test_lookalikes_are_not_guessed(given):
    with pytest.raises(HubAskedError):
        find_model(given)


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ("lama-3.1-8b", "Did you mean 'llama-3.1-8b'"),
        ("llama-3.1-8b-fp8", "--quantization"),
        ("", "Unknown model"),
        ("x" * 5000, "Unknown model"),
        ("nul\0", "Unknown model"),
        ("missing/config.json", "does not exist"),
        ("./missing", "does not exist"),
        ("~nobody-at-all/model", "does not exist"),
    ],
    ids=lambda text: repr(text[:20]),
)
def test_mistakes_are_explained_without_the_hub(given, reason):
    with pytest.raises(InputError, match=reason):
        find_model(given)


def test_folder_and_file_are_the_same_model(tmp_path, small_config, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tuned").mkdir()
    with pytest.raises(InputError, match=r"holds no config\.json"):
        find_model("tuned")
    (tmp_path / "tuned/config.json").write_text(json.dumps(small_config))
    model = find_model("tuned")
    assert (model.name, model.source, model.layers) == ("tuned", "tuned", 4)
    assert find_model("tuned/config.json") == model


def test_catalog_imports_only_the_standard_library():
    code = """if True:
        import sys
        before = set(sys.modules)
        import planner.catalog.memory, planner.catalog.models
        loaded = {name.split(".")[0] for name in set(sys.modules) - before}
        print(*loaded - sys.stdlib_module_names)
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["planner"]
