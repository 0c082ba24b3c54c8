import json

import pytest

from planner.catalog.models import find_model

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "intermediate_size": 2816,
    "vocab_size": 32000,
    "max_position_embeddings": 8192,
}


@pytest.fixture
def small_config():
    return dict(LLAMA)


@pytest.fixture
def configured(tmp_path):
    """Read a small Llama's config.json, with some fields changed."""

    def read(**changes):
        folder = tmp_path / "model"
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(LLAMA | changes))
        return find_model(str(folder))

    return read


@pytest.fixture
def published(reference_data):
    """Read a published config by the stem of its file name."""

    def read(stem):
        (path,) = (reference_data / "model-configs").rglob(f"{stem}.json")
        return find_model(str(path))

    return read
