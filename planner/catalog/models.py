"""From what a user calls a model to its architecture."""

# ruff: noqa: PTH111, PTH112, PTH113

import re
from dataclasses import replace
from os.path import expanduser, isdir, isfile  # unlike Path's methods, these never raise
from pathlib import Path

from planner.catalog.builtin import MODELS
from planner.catalog.checkpoints import CHECKPOINTS
from planner.catalog.config import language_section, parse_config
from planner.catalog.fields import Fields
from planner.catalog.hub import fetch_config
from planner.catalog.model import Model
from planner.catalog.modules import ModuleNames
from planner.catalog.precision import Precision, Quantization
from planner.catalog.quantization import quantize
from planner.errors import InputError, unknown

__all__ = ["MODELS", "find_model"]

_SAME_SHAPE = re.compile(r"^meta-|-(instruct|chat|hf|it|pt|v0\.1|(base-)?2407)(?=-|$)")
_BY_ID = {model.source.lower(): model for model in CHECKPOINTS.values()}
# Without the count of active parameters: "qwen3-next-80b".
_BY_SHORT_NAME = {re.sub(r"-a\d+b", "", name): model for name, model in MODELS.items()}
_LOOKS_QUANTIZED = re.compile(r"fp[48]|int[48]|awq|gptq|w[48]a\d|[48]-?bit|quantized", re.I)

# Quantized releases whose name tells the whole recipe: owner and suffix, precision, scale group.
_RELEASES: dict[tuple[str, str], tuple[Quantization, int]] = {
    ("qwen", "-fp8"): ("fp8", 128),
    ("qwen", "-awq"): ("int4", 128),
    ("qwen", "-gptq-int4"): ("int4", 128),
    ("nvidia", "-fp8"): ("fp8", 0),
    ("redhatai", "-fp8-dynamic"): ("fp8", 0),
    ("redhatai", "-quantized.w8a8"): ("int8", 0),
    ("redhatai", "-quantized.w4a16"): ("int4", 128),
}


def find_model(name: str) -> Model:
    """Resolve a built-in name, a Hugging Face id, or a path to config.json or its folder."""
    path = Path(expanduser(name))
    if name and isfile(path / "config.json"):  # as in vLLM, a folder comes before an id
        return _from_path(path / "config.json")
    if model := _built_in(name):
        return model
    if isfile(path):
        return _from_path(path)
    if name and isdir(path):
        raise InputError(f"{name} holds no config.json. Give the model's own folder.")
    if name.lower().endswith(".json") or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise InputError(f"{name} does not exist. Give the path of a config.json or its folder.")
    if "/" not in name:
        remedy = "Or give a Hugging Face id, or the path of a config.json."
        if _LOOKS_QUANTIZED.search(name):
            remedy += " --quantization sets the precision of a built-in model."
        raise unknown("model", name, MODELS, remedy)
    return _from_files(*fetch_config(name), name=name, source=name)


def is_built_in(name: str) -> bool:
    """Whether it can be found without a file or the network."""
    return _built_in(name) is not None


def _built_in(name: str) -> Model | None:
    """The built-in model that `name` stands for, if the name alone leaves no doubt."""
    if model := _BY_ID.get(name.lower()) or _BY_SHORT_NAME.get(name.lower()):
        return model
    owner, _, repo = name.lower().rpartition("/")
    stem = _SAME_SHAPE.sub("", repo).replace("llama2", "llama-2")
    suffix = next((s for o, s in _RELEASES if o == owner and stem.endswith(s)), "")
    model = MODELS.get(stem.removesuffix(suffix))
    if model is None or name.lower() == model.name:
        return model
    publisher = model.source.split("/")[0]
    if model.name.startswith("qwen2.5"):  # tuned models differ from their base in these
        tuned = "instruct" in repo
        model = replace(model, max_positions=32_768 if tuned else 131_072, top_p=tuned)
        model = replace(model, source=f"{publisher}/{name}")
    if not owner:
        return model
    if model.name in CHECKPOINTS:  # its publisher's other checkpoints differ in many ways
        return None
    if not suffix:  # anyone else's copy could hold anything, so its config is fetched
        return replace(model, source=name) if owner == publisher.lower() else None
    if model.experts or (owner == "nvidia" and not model.name.startswith("llama-3")):
        return None  # recipes differ in what they leave at 16 bits
    precision, group = _RELEASES[owner, suffix]
    if group and model.nominal.intermediate % (2 * group):
        return None  # its MLP may have been padded, so that TP can split the groups
    note = f"The name {name} is taken to mean {precision} weights"
    model = replace(model.quantized(Precision(precision, group)), source=name)
    if owner == "nvidia":
        model, note = replace(model, kv_cache_dtype="fp8"), f"{note} and an fp8 KV cache"
    return replace(model, approximations=(f"{note}; its config was not read.",))


def _from_path(config: Path) -> Model:
    if config.name == "config.json":
        source, name = config.parent, config.absolute().parent.name
    else:
        source, name = config, config.stem
    beside = (f"{config.stem}.hf_quant_config.json", "hf_quant_config.json")
    sidecar = next((file for file in map(config.with_name, beside) if isfile(file)), None)
    return _from_files(config, sidecar, name=name, source=str(source), origin=str(config))


def _shape(model: Model) -> tuple[int, ...]:
    return model.layers, model.hidden, model.nominal.intermediate, model.vocab, model.moe_layers


def _from_files(
    config: Path, sidecar: Path | None, *, name: str, source: str, origin: str = ""
) -> Model:
    top = Fields.read(config, origin or source)
    model = parse_config(top, name)
    # config.json does not say how a model samples. Most tuned ones use top-p.
    twins = [known.top_p for known in MODELS.values() if _shape(known) == _shape(model)]
    model = replace(model, source=source, top_p=all(twins))
    keys = ("quantization_config", "compression_config")
    declared = top.section(*keys) or language_section(top).section(*keys)
    if not declared and sidecar:
        declared = Fields.read(sidecar, f"{sidecar.name} of {name}")
    if declared:
        stated = {"expert_dtype": language_section(top).text("expert_dtype")}
        declared = Fields(stated | declared.values, declared.origin)
        return quantize(model, declared, ModuleNames(top, model.layers))
    if _LOOKS_QUANTIZED.search(name):
        note = (
            f"{name} is named like a quantized model, but its config declares no quantization: "
            "weights are 16-bit unless --quantization is given."
        )
        return replace(model, approximations=(*model.approximations, note))
    return model
