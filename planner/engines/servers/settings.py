"""From a server's flags to settings of `Deployment`: each is used, harmless or warned of."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from planner.deployment import flag, parse_value, release_of
from planner.deployment.pool import KV_SIZES
from planner.engines.eager import ASSUMES_GRAPHS
from planner.engines.registry import ENGINES
from planner.engines.servers.logged_pool import LOGGED, known_model, logged_tokens
from planner.engines.settings import SETTINGS, read_setting
from planner.engines.syntax import UNSET, Flags, Syntax, unresolved

_SIZES = set(KV_SIZES)
# A KV size that was logged holds only while these are as they were.
_SIZE_THE_CACHE = (
    *("tp", "pipeline_parallel_size", "quantization", "kv_cache_dtype", "gpu_memory_utilization"),
    *(
        "mem_fraction_static",
        "data_parallel_size",
        "enable_expert_parallel",
        "expert_parallel_size",
    ),
)
_SIXTEEN_BIT = ("auto", "half", "float16", "bfloat16", "bf16", "fp16")
_OF_NODES = ("nnodes", "data_parallel_size_local")  # a group of pods often sets these as it starts
_MOST_NAMED = 12


@dataclass(frozen=True)
class Reading:
    settings: dict[str, Any]  # `replicas` is of one copy of the server
    warnings: tuple[str, ...]
    nodes: int  # that one copy is spread over


def settings_of(syntax: Syntax, stated: Flags, given: Mapping[str, Any]) -> Reading:
    """`given` is not among the result, but takes the place of what cannot be read."""
    label, flags = ENGINES[syntax.engine].label, _resolved(syntax, stated, given)
    warnings = list(syntax.interpret(flags))
    logged = {name: float(flags.pop(name)) for name in LOGGED if name in flags}
    nodes = parse_value("--nnodes", int, flags.pop("nnodes", "1"))
    if not release_of(flags.get("engine_version", "")):
        flags.pop("engine_version", None)
    warnings += _precision_and_graphs(label, flags)
    ours = {*syntax.used.values(), "engine_version", "kv_cache_tokens", "replicas"}
    ours |= {"enable_chunked_prefill", "num_speculative_tokens", "speculative_method"}
    ours |= {"data_parallel_size", "kv_offloading_size", "enable_expert_parallel"}
    found = {
        name: read_setting(name, text)
        for name in list(flags)
        if name in ours and name in SETTINGS and (text := flags.pop(name)) != "None"
    }
    if flags.pop("allow_long_max_model_len", None):
        _allow_length(found, given)
    warnings += _data_parallel(syntax, found, given)
    warnings += _pool(label, found, given, logged)
    if others := [flag(name) for name, text in flags.items() if _matters(syntax, name, text)]:
        warnings.append(f"{label} was started with {listed(others)} not modelled, and left out.")
    found = {name: value for name, value in found.items() if value is not None}
    return Reading(found, tuple(warnings), max(1, nodes))


def listed(names: list[str]) -> str:
    shown = [name[:60] for name in names[:_MOST_NAMED]]
    more = f" and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
    return f"{', '.join(shown)}{more}, which {'is' if len(names) == 1 else 'are'}"


def _resolved(syntax: Syntax, stated: Flags, given: Mapping[str, Any]) -> Flags:
    flags = {}
    for name, text in stated.items():
        if UNSET not in text or name not in syntax.used.values():
            flags[name] = text
        elif name not in given and name not in _OF_NODES:
            remedy = f", or give {flag(name)}" if name in SETTINGS else ""
            raise unresolved(text, flag(name), remedy)
    return flags


def _matters(syntax: Syntax, name: str, text: str) -> bool:
    off = text.lower() in ("none", "false") or (name.endswith("_gb") and text in ("0", "0.0"))
    on_gpu = name == "device" and text in ("cuda", "auto")
    return not (off or on_gpu or syntax.is_harmless(name))


def _precision_and_graphs(label: str, flags: Flags) -> list[str]:
    warnings = []
    if (stored := flags.get("load_format", "")) in ("bitsandbytes", "gguf"):
        flags.setdefault("quantization", stored)
    if (dtype := flags.pop("dtype", "auto").removeprefix("torch.")) not in _SIXTEEN_BIT:
        warnings.append(
            f"{label} was started with --dtype {dtype[:20]}, which is not modelled. It is replayed "
            "in 16 bits, and 32 take twice the memory and more time. Serve it in bfloat16."
        )
    for name in ("enforce_eager", "disable_cuda_graph"):
        if flags.pop(name, "false").lower() != "false":
            warnings.append(f"{label} was started with {flag(name)}, {ASSUMES_GRAPHS}")
    return warnings


def _allow_length(found: dict[str, Any], given: Mapping[str, Any]) -> None:
    """A variable lets the length pass the model's own, as this override does."""
    model, length = known_model({**found, **given}), found.get("max_model_len", 0)
    if model and length > model.max_positions:
        found.setdefault("hf_overrides", json.dumps({"max_position_embeddings": length}))


def _data_parallel(syntax: Syntax, found: dict[str, Any], given: Mapping[str, Any]) -> list[str]:
    """A dense model's ranks are replicas."""
    model, ranks = known_model({**found, **given}), found.get("data_parallel_size", 1)
    dealt = found.get("enable_expert_parallel") or found.get("expert_parallel_size")
    if ranks > 1 and (model.experts if model else dealt):
        return []
    found.pop("data_parallel_size", None)
    if ranks == 1:
        return []
    found["replicas"] = ranks
    if syntax.ranks_share_mlps:
        return ["The ranks of DP attention share this model's MLPs, but are replayed as replicas."]
    return []


def _pool(
    label: str, found: dict[str, Any], given: Mapping[str, Any], logged: Mapping[str, float]
) -> list[str]:
    """Leave at most one measure of the KV pool, in our meaning."""
    if _SIZES & given.keys() or "num_gpu_blocks_override" in found:
        kept = set() if _SIZES & given.keys() else {"num_gpu_blocks_override"}
        for name in _SIZES - kept:
            found.pop(name, None)
        return []
    if not (logged or "kv_cache_tokens" in found):
        return []
    was = {"tp": 1, "pipeline_parallel_size": 1, "kv_cache_dtype": "auto"}
    was |= {"data_parallel_size": 1, "enable_expert_parallel": False, **found}
    if resized := [n for n in _SIZE_THE_CACHE if n in given and given[n] != was.get(n)]:
        found.pop("kv_cache_tokens", None)
        return [
            f"The KV cache size in {label}'s log does not hold with another {flag(resized[0])}."
        ]
    if "logged_size" in logged:  # it is what came of the fraction, and no ceiling on an estimate
        found.pop("mem_fraction_static", None)
    if label == "vLLM" and (model := known_model({**found, **given})):
        found["kv_cache_tokens"] = logged_tokens(model, found, logged)
    return []
