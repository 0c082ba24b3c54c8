"""Reading the precision that a checkpoint declares, in each quantizer's dialect."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from planner.catalog.fields import Fields
from planner.catalog.model import Model
from planner.catalog.modules import ModuleList, ModuleNames
from planner.catalog.precision import NVFP4, SIXTEEN_BIT, Precision, bytes_per_weight
from planner.catalog.sublayer import Sublayer
from planner.errors import InputError

_WEIGHT_ONLY = "8-bit weights with 16-bit activations are costed as if computed in 8 bits."

_EXCLUSIONS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude")
_EVERY_MODULE = "re:"


class _Scheme(NamedTuple):
    precision: Precision = SIXTEEN_BIT
    caveat: str = ""


_Rule = tuple[list[str], _Scheme]  # the entries of a list of modules, and what those get


def quantize(model: Model, declared: Fields, names: ModuleNames) -> Model:
    """Apply a `quantization_config`, or the content of NVIDIA's hf_quant_config.json."""
    declared = declared.section("quantization") or declared
    try:
        rules = [(ModuleList(entries), scheme) for entries, scheme in _rules(declared)]
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(
            f"{declared.origin}: its lists of modules must hold valid patterns ({error})."
        ) from error
    used: dict[_Scheme, None] = {}

    def precision_of(layer: int, part: Sublayer, matrix: str) -> Precision:
        paths = names.of(layer, part, matrix)
        scheme = next((scheme for modules, scheme in rules if modules.picks(paths)), _Scheme())
        if layer < model.layers:
            used[scheme] = None
        return scheme.precision

    model = model.with_precisions(precision_of)
    narrowest = min((scheme.precision.quantization for scheme in used), key=bytes_per_weight)
    notes = list(dict.fromkeys(scheme.caveat for scheme in used if scheme.caveat))
    quantizing = [modules for modules, scheme in rules if scheme.precision != SIXTEEN_BIT]
    if quantizing and narrowest == "none":
        notes.append("The checkpoint's lists quantize no known matrix, so weights are 16-bit.")
    if declared.values.get("lm_head") is True or any("lm_head" in m.plain for m in quantizing):
        notes.append("The checkpoint's quantized output head is counted at 16 bits.")
    cache = declared.text("kv_cache_quant_algo").upper()
    fp8_cache = cache == "FP8" or _declares_fp8_cache(declared)
    if cache not in ("", "FP8", "NONE"):
        notes.append(f"The checkpoint's {cache} KV cache is not modelled.")
    return replace(
        model,
        quantization=narrowest,
        kv_cache_dtype="fp8" if fp8_cache else model.kv_cache_dtype,
        approximations=(*model.approximations, *notes),
    )


def _rules(declared: Fields) -> Iterator[_Rule]:
    """The first rule that names a matrix decides it. One that none names stays at 16 bits."""
    if declared.text("quant_method") == "fp8" and declared.text("expert_dtype") == "fp4":
        yield from _four_bit_experts(declared)
        return
    yield [entry for key in _EXCLUSIONS for entry in declared.items(key)], _Scheme()
    if declared.text("format") == "mxfp4-pack-quantized":  # Kimi K3's list leaves these out
        yield ["routed_expert_*_proj"], _Scheme()
    method = declared.text("quant_algo", "quant_method").lower()
    groups = declared.section("config_groups")
    if method == "mixed_precision" and declared.section("quantized_layers"):
        yield from _by_module(declared.section("quantized_layers"), declared)
    elif method == "compressed-tensors" or (groups and method in ("mixed_precision", "modelopt")):
        yield from _by_target(groups)  # none at all where only the KV cache is quantized
    elif method == "quark":
        layers = declared.section("layer_quant_config")
        yield from (([name], _quark(layers.section(name))) for name in layers.values)
        yield [_EVERY_MODULE], _quark(declared.section("global_quant_config"))
    else:
        dynamic = declared.section("dynamic") if method == "gptq" else Fields({}, "")
        for entry in dynamic.values:  # `-:` leaves modules out, and `+:` gives them other settings
            scheme = _Scheme() if entry.startswith("-:") else _changed(declared, dynamic, entry)
            yield [f"re:{re.sub('^[-+]:', '', entry)}"], scheme
        yield from _by_module(declared.section("extra_config"), declared)  # AutoRound's
        yield _gptq_targets(declared) or [_EVERY_MODULE], _scheme(declared)


def _four_bit_experts(declared: Fields) -> Iterator[_Rule]:
    """DeepSeek-V4 is fp8 with MXFP4 experts. What ModelOpt did not convert from that stays so."""
    yield from _by_module(declared.section("quantized_layers"), declared)
    yield ["experts"], _Scheme(Precision("mxfp4"))
    yield [_EVERY_MODULE], _Scheme(Precision("fp8", _block(declared, "weight_block_size")))


def _by_module(modules: Fields, declared: Fields) -> Iterator[_Rule]:
    found = defaultdict(list)
    for name in modules.values:
        found[_changed(declared, modules, name)].append(name)
    return ((names, scheme) for scheme, names in found.items())


def _changed(declared: Fields, changes: Fields, entry: str) -> _Scheme:
    return _scheme(Fields(declared.values | changes.section(entry).values, declared.origin))


def _by_target(groups: Fields) -> Iterator[_Rule]:
    """As in vLLM, a target that names a module comes before one that names its class."""
    by_class = []
    for group in map(groups.section, groups.values):
        scheme = _compressed(group) if group.section("weights") else _Scheme()
        targets = group.items("targets") or ["Linear"]
        yield targets, scheme
        if "Linear" in targets:
            by_class.append(([_EVERY_MODULE], scheme))
        if {"FusedMoE", "RoutedExperts"} & set(targets):
            by_class.insert(0, (["experts"], scheme))
    yield from by_class


def _gptq_targets(declared: Fields) -> list[str]:
    key = "modules_in_block_to_quantize"
    listed = declared.values.get(key)
    if isinstance(listed, list):  # names, or lists of those that were quantized together
        listed = [name for item in listed for name in (item if isinstance(item, list) else [item])]
    return Fields({key: listed}, declared.origin).items(key)


def _scheme(declared: Fields) -> _Scheme:
    method = declared.text("quant_algo", "quant_method").lower()
    if method in ("fp8", "fbgemm_fp8", "fp8_per_channel_per_token"):
        return _Scheme(Precision("fp8", _block(declared, "weight_block_size")))
    if method in ("fp8_pb_wo", "mxfp8"):
        return _Scheme(Precision("fp8", 32 if method == "mxfp8" else 128))
    if method == "mxfp4":
        return _Scheme(Precision("mxfp4"))
    if method in ("nvfp4", "w4a16_nvfp4"):
        return _Scheme(replace(NVFP4, weight_only=method == "w4a16_nvfp4"))
    if method in ("awq", "gptq", "auto-round"):
        bits = declared.count("bits", "w_bit", default=4)
        if bits == 4:
            return _Scheme(Precision("int4", _group(declared)))
        if bits == 8:
            return _Scheme(Precision("int8"), _WEIGHT_ONLY)
        if bits == 16:
            return _Scheme()
        method = f"{bits}-bit {method}"
    raise _unsupported(declared, method or "an unnamed method")


def _compressed(group: Fields) -> _Scheme:
    weights = group.section("weights")
    bits, floating = weights.count("num_bits"), weights.text("type") == "float"
    size = _group(weights) or _block(weights, "block_structure")
    if bits == 8:
        caveat = "" if group.section("input_activations") else _WEIGHT_ONLY
        return _Scheme(Precision("fp8" if floating else "int8", size), caveat)
    if bits == 4 and floating and size == NVFP4.scale_group:
        return _Scheme(replace(NVFP4, weight_only=not group.section("input_activations")))
    if bits == 4 and floating:
        return _Scheme(Precision("mxfp4", size))
    if bits == 4:
        return _Scheme(Precision("int4", size))
    raise _unsupported(group, f"{bits}-bit weights")


def _quark(scheme: Fields) -> _Scheme:
    """AMD's quantizer."""
    weights = scheme.section("weight")
    dtype, size = weights.text("dtype"), _group(weights) or _block(weights, "block_size")
    if dtype == "fp4":
        return _Scheme(NVFP4 if size == NVFP4.scale_group else Precision("mxfp4"))
    if dtype == "fp8_e4m3":
        return _Scheme(Precision("fp8", size))
    raise _unsupported(scheme, f"Quark's {dtype or 'unnamed'} weights")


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
