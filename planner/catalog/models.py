"""From what a user calls a model to its architecture."""

import re
from dataclasses import replace

from planner.catalog.builtin import _TABLE
from planner.catalog.model import Model
from planner.errors import unknown

MODELS = {model.name: model for model in _TABLE}


def find_model(name: str) -> Model:
    if name in MODELS:
        return MODELS[name]
    stem = re.sub(r"^meta-|-(instruct|chat|hf|it|v0\.1)\b", "", name.lower().split("/")[-1])
    stem, fp8 = re.subn(r"-fp8(-dynamic)?$", "", stem.replace("llama2", "llama-2"))
    if model := MODELS.get(stem):
        return replace(model, source=name, quantization="fp8" if fp8 else model.quantization)
    raise unknown("model", name, MODELS)
