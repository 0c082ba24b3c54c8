"""What --quantization and --kv-cache-dtype do to a model."""

import re
from dataclasses import replace

from planner.catalog.builtin import MODELS
from planner.catalog.model import Model
from planner.catalog.precision import NVFP4, KvCacheDtype, Precision, Quantization
from planner.errors import InputError, unknown

# vLLM's --quantization, and the precision of each. Those that name a file format give None.
_METHODS: dict[str, Quantization | None] = {
    **dict.fromkeys(("fp8", "fbgemm_fp8", "fp8_per_tensor", "fp8_per_channel"), "fp8"),
    **dict.fromkeys(("fp8_per_block", "modelopt"), "fp8"),
    **dict.fromkeys(("awq", "awq_marlin", "auto_awq", "moe_wna16", "int4"), "int4"),
    **dict.fromkeys(("gptq", "gptq_marlin", "auto_gptq"), "int4"),
    **dict.fromkeys(("mxfp4", "gpt_oss_mxfp4", "fp4"), "mxfp4"),
    **dict.fromkeys(("nvfp4", "modelopt_fp4"), "nvfp4"),
    "int8": "int8",
    "compressed-tensors": None,
    "modelopt_mixed": None,
}
# Methods that also load a checkpoint of another precision than their own.
_ALSO: dict[str, Quantization] = {
    **dict.fromkeys(("gptq", "gptq_marlin", "auto_gptq"), "int8"),
    **dict.fromkeys(("fp4", "modelopt"), "nvfp4"),
}
_CACHE_DTYPES: dict[str, KvCacheDtype] = {
    **dict.fromkeys(("bfloat16", "float16"), "auto"),
    **dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2"), "fp8"),
}


def with_precision(model: Model, quantization: str | None, kv_cache_dtype: str | None) -> Model:
    """Apply --quantization and --kv-cache-dtype. Unset, each follows the checkpoint."""
    if (cache := (kv_cache_dtype or "auto").lower()) != "auto":
        if cache not in _CACHE_DTYPES:
            raise unknown("--kv-cache-dtype", cache, ["auto", *_CACHE_DTYPES])
        model = replace(model, kv_cache_dtype=_CACHE_DTYPES[cache])
    if (method := (quantization or "none").lower()) == "none":
        return model
    if method not in _METHODS:
        raise unknown("--quantization", method, _METHODS)

    wanted = _METHODS[method]
    if model.quantization != "none":
        if wanted is None or model.quantization in (wanted, _ALSO.get(method)):
            return model
        raise InputError(
            f"{model.name} is already quantized to {model.quantization}, so an engine would refuse "
            f"--quantization {method}. Leave the option out, or give as the model "
            f"{_built_in(model, wanted) or f'a checkpoint in {wanted}'}."
        )
    if wanted is None:
        raise InputError(
            f"--quantization {method} names a file format, and {model.name} is 16-bit. "
            "Give the quantized checkpoint as the model, or a precision: fp8, int8, awq or gptq."
        )
    notes = []
    if not method.startswith(("fp8", "mxfp4")):  # the two that vLLM can apply while loading
        notes.append(f"{model.name} is 16-bit: to run this, serve a {method} checkpoint of it.")
    if notes and (published := _built_in(model, wanted)):
        notes.append(f"For the precision of each part as published, give as the model {published}.")
    group = {"int4": 128, "nvfp4": NVFP4.scale_group}.get(wanted, 0)
    model = model.quantized(Precision(wanted, group))
    return replace(model, approximations=(*model.approximations, *notes))


def _built_in(model: Model, wanted: Quantization) -> str | None:
    """The name and id of the built-in checkpoint of this model in another precision."""
    stem = re.sub("-(0528|fp8|nvfp4)$", "", model.name.lower().rpartition("/")[2])
    for name in (f"{stem}-{wanted}", stem):
        if (known := MODELS.get(name)) and known.quantization == wanted:
            return f"{name} ({known.source})"
    return None
