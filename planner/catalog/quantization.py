"""Reading the precision that a checkpoint declares, in each quantizer's dialect."""

import re
from collections import defaultdict
from dataclasses import replace
from statistics import fmean

from planner.catalog.fields import Fields
from planner.catalog.model import Model
from planner.catalog.precision import Precision, Quantization
from planner.errors import InputError

_Scheme = tuple[Quantization, int, str]  # precision, scale group, and a caveat or ""

_WEIGHT_ONLY = "8-bit weights with 16-bit activations are costed as if computed in 8 bits."
NVFP4 = "NVFP4 is costed as MXFP4, which computes in 16 bits."

_PREFIXES = ("model", "language_model.model", "model.language_model", "backbone")


def quantize(model: Model, declared: Fields) -> Model:
    """Apply a `quantization_config`, or the content of NVIDIA's hf_quant_config.json."""
    declared = declared.section("quantization") or declared
    precision, group, caveat = _scheme(declared)
    notes = [caveat] if caveat else []

    shares = _excluded_shares(model, declared)
    if any(0 < share < 1 for share in shares.values()):
        notes.append("Precision differs between layers; all are given the commoner one.")
    cache = declared.text("kv_cache_quant_algo").upper()
    fp8_cache = cache == "FP8" or _declares_fp8_cache(declared)
    if cache not in ("", "FP8", "NONE"):
        notes.append(f"The checkpoint's {cache} KV cache is not modelled.")
    unquantized = [part for part, share in shares.items() if share >= 0.5]
    return replace(
        model.quantized(Precision(precision, group), unquantized),
        kv_cache_dtype="fp8" if fp8_cache else "auto",
        approximations=(*model.approximations, *notes),
    )


def _scheme(declared: Fields) -> _Scheme:
    method = declared.text("quant_algo", "quant_method").lower()
    if method in ("fp8", "fbgemm_fp8", "fp8_per_channel_per_token"):
        return "fp8", _block(declared, "weight_block_size"), ""
    if method == "mxfp4":
        return "mxfp4", 0, ""
    if method == "nvfp4":
        return "mxfp4", 16, NVFP4
    if method in ("awq", "gptq", "auto-round"):
        bits = declared.count("bits", "w_bit", default=4)
        if bits in (4, 8):
            return ("int4", _group(declared), "") if bits == 4 else ("int8", 0, _WEIGHT_ONLY)
        method = f"{bits}-bit {method}"
    if method == "compressed-tensors":
        groups = declared.section("config_groups")
        schemes = {_compressed(groups.section(name)) for name in groups.values}
        if len(schemes) <= 1:  # none at all where only the KV cache is quantized
            return schemes.pop() if schemes else ("none", 0, "")
        method = "a mixture of precisions"
    raise _unsupported(declared, method or "an unnamed method")


def _compressed(group: Fields) -> _Scheme:
    weights = group.section("weights")
    bits, floating = weights.count("num_bits"), weights.text("type") == "float"
    size = _group(weights) or _block(weights, "block_structure")
    if bits == 8:
        caveat = "" if group.section("input_activations") else _WEIGHT_ONLY
        return "fp8" if floating else "int8", size, caveat
    if bits == 4:
        return ("mxfp4", size, NVFP4 if size == 16 else "") if floating else ("int4", size, "")
    raise _unsupported(group, f"{bits}-bit weights")


def _unsupported(declared: Fields, method: str) -> InputError:
    return InputError(
        f"Cannot model {declared.origin}: it is quantized with {method}. "
        "Use a 16-bit, fp8, int8, AWQ, GPTQ, MXFP4 or NVFP4 checkpoint."
    )


def _group(declared: Fields) -> int:
    per_channel = declared.values.get("group_size") == -1
    return 0 if per_channel else declared.count("group_size", "q_group_size", default=0)


def _block(declared: Fields, key: str) -> int:
    sides = declared.items(key, of=int)
    if any(side < 1 for side in sides):
        raise declared.wrong(key, "a list of positive sizes")
    return int(sides[-1]) if sides else 0


def _declares_fp8_cache(declared: Fields) -> bool:
    if declared.values.get("kv_cache_scheme") in ("FP8", "fp8"):
        return True
    return declared.section("kv_cache_scheme").count("num_bits", default=0) == 8


def _excluded_shares(model: Model, declared: Fields) -> dict[str, float]:
    """For each part that the model has, the share of its layers that were left at 16 bits."""
    keys = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
    patterns = [_pattern(entry) for entry in declared.items(*keys)]
    if not patterns:
        return {}
    try:
        excluded = re.compile("|".join(patterns))
    except re.error as error:
        raise declared.wrong(str(declared.first(*keys)), f"valid patterns ({error})") from error

    left: dict[str, list[bool]] = defaultdict(list)
    for group in model.groups:
        for part in (part for half in group.sublayers for part in half.parts()):
            paths = [f"{top}.layers.{{}}.{name}" for top in _PREFIXES for name in part.PATHS]
            left[part.PART] += [
                any(excluded.match(path.format(layer)) for path in paths) for layer in group.layers
            ]
    return {part: fmean(layers) for part, layers in left.items()}


def _pattern(entry: str) -> str:
    """An entry is `re:` and an expression, or some whole components of a path, with wildcards."""
    if entry.startswith("re:"):
        return f"(?:{entry[3:]})"
    glob = re.escape(entry.rstrip(".")).replace(r"\*", ".*")
    return rf"(?:.*\.)?{glob}(?:\.|$)"
