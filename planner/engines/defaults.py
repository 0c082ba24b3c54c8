"""From the settings that a user gave to a whole deployment."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from planner.catalog.gpus import find_gpu
from planner.catalog.memory import with_precision
from planner.catalog.models import find_model
from planner.deployment.spec import MAX_COUNT, NAMED, SCHEDULERS, Deployment
from planner.engines.dialects import DIALECTS, translate
from planner.errors import unknown


def deploy(settings: Mapping[str, Any]) -> Deployment:
    """Look up the model and GPU by name, and give unset settings the engine's defaults."""
    given = resolve_names(settings)
    if model := given.get("model"):
        precision = given.get("quantization"), given.get("kv_cache_dtype")
        model = replace(model, top_p=given.get("top_p_sampling", model.top_p))
        given["model"] = with_precision(model, *precision)
    return Deployment(**_defaults(given) | given)


def resolve_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drop unset settings, undo aliases, and replace names of models and GPUs by what they name."""
    given = translate({name: value for name, value in settings.items() if value is not None})
    for name in NAMED:
        if isinstance(given.get(name), str):
            given[name] = (find_model if name == "model" else find_gpu)(given[name])
    return given


def _defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    gpu, model, scheduler = given.get("gpu"), given.get("model"), given.get("scheduler", "vllm")
    if scheduler not in DIALECTS:
        raise unknown("--scheduler", scheduler, SCHEDULERS)
    seqs, tokens = 1024, 8192
    if gpu and (gpu.memory_gib < 70 or "a100" in gpu.name):
        seqs, tokens = 256, 2048
    elif gpu and gpu.memory_gib >= 160:
        tokens = 16384
    defaults = dict(DIALECTS[scheduler].defaults)
    seqs, tokens = (
        defaults.get("max_num_seqs", seqs),
        defaults.get("max_num_batched_tokens", tokens),
    )
    if given.get("enable_chunked_prefill") is False and scheduler != "trtllm":
        length = given.get("max_model_len") or (model.max_positions if model else MAX_COUNT)
        tokens = 16384 if scheduler == "sglang" else max(tokens, length)
    tokens = given.get("max_num_batched_tokens", tokens)
    if scheduler != "sglang":  # whose budget is for prefills alone
        seqs = max(1, min(seqs, tokens))
    if given.get("kv_allocation", "paged") != "paged" and "kv_allocation" not in defaults:
        defaults["enable_prefix_caching"] = False  # a contiguous reservation shares nothing
    return defaults | {"max_num_seqs": seqs, "max_num_batched_tokens": tokens}
