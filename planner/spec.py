"""A deployment: model, GPU, fleet and engine settings, frozen and validated.

Each setting is declared once, here; the command line and the docs are built from these fields.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from planner.catalog.gpus import Gpu, find_gpu
from planner.catalog.memory import with_precision
from planner.catalog.model import Model
from planner.catalog.models import find_model
from planner.catalog.shard import check_tp
from planner.errors import InputError, check_range, unknown

SCHEDULERS = ("vllm",)
ROUTERS = ("round-robin", "least-loaded")
POLICIES = ("fcfs", "priority")
MAX_REPLICAS = 100_000
MAX_COUNT = 10**12


def setting(
    default: Any,
    help: str,
    *aliases: str,
    within: tuple[float, float] | None = None,
    choices: tuple[str, ...] = (),
) -> Any:
    notes = {"help": help, "aliases": aliases, "within": within, "choices": choices}
    return field(default=default, metadata=notes)


@dataclass(frozen=True)
class Deployment:
    """Build one with `Deployment.of`, which knows the engine's defaults for each GPU."""

    model: Model | None = setting(None, "A built-in name, Hugging Face id or path to config.json.")
    gpu: Gpu | None = setting(None, "h100, h200, b200, a100, l40s, or a datasheet file.")
    tp: int = setting(1, "GPUs per replica.", "tensor_parallel_size", within=(1, 64))
    replicas: int = setting(1, "Copies of the engine.", within=(1, MAX_REPLICAS))
    router: str = setting("round-robin", "How requests are dealt to replicas.", choices=ROUTERS)
    scheduler: str = setting("vllm", "Whose batching rules to follow.", choices=SCHEDULERS)
    max_num_seqs: int = setting(1024, "Most requests running at once.", within=(1, MAX_COUNT))
    max_num_batched_tokens: int = setting(8192, "Token budget of a step.", within=(1, MAX_COUNT))
    max_model_len: int | None = setting(
        None, "Longest prompt plus output; by default the model's.", within=(2, MAX_COUNT)
    )
    quantization: str | None = setting(None, "Weight precision: fp8, awq, gptq, mxfp4…")
    kv_cache_dtype: str = setting("auto", "KV cache precision: auto or fp8.")
    enable_expert_parallel: bool = setting(False, "Deal whole experts to the GPUs of a replica.")
    gpu_memory_utilization: float = setting(0.92, "Share of memory to use.", within=(0.01, 1))
    kv_cache_tokens: int | None = setting(
        None, "The 'GPU KV cache size' in your vLLM log.", within=(1, MAX_COUNT)
    )
    num_gpu_blocks_override: int | None = setting(
        None, "KV blocks per replica, the null block included.", within=(2, MAX_COUNT)
    )
    block_size: int = setting(16, "Tokens per KV block.", within=(1, 65_536))
    watermark: float = setting(0.0, "Share of blocks that admission leaves free.", within=(0, 1))
    long_prefill_token_threshold: int = setting(
        0, "Largest chunk of one prompt; 0 for no cap.", within=(0, MAX_COUNT)
    )
    scheduling_policy: str = setting("fcfs", "Order of the queue.", choices=POLICIES)
    enable_chunked_prefill: bool = setting(True, "Split prompts across steps.")
    enable_prefix_caching: bool = setting(True, "Reuse the KV blocks of shared prefixes.")
    async_scheduling: bool = setting(True, "Choose the next batch while this one runs.")
    scheduler_reserve_full_isl: bool = setting(True, "Admit a prompt only if all of it fits.")

    def __post_init__(self) -> None:
        for item in fields(self):
            value, notes = getattr(self, item.name), item.metadata
            if notes["within"]:
                check_range(flag(item.name), value, *notes["within"])
            if notes["choices"] and value not in notes["choices"]:
                raise unknown(flag(item.name), value, notes["choices"])
        if self.kv_cache_tokens and self.num_gpu_blocks_override:
            raise InputError("Give --kv-cache-tokens or --num-gpu-blocks-override, not both.")
        if self.model:
            check_tp(self.model, self.tp, self.enable_expert_parallel)

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """Look up the model and GPU by name, and give unset settings the engine's defaults."""
        given = resolve_names(settings)
        if model := given.get("model"):
            precision = given.get("quantization"), given.get("kv_cache_dtype")
            given["model"] = with_precision(model, *precision)
        return cls(**_vllm_defaults(given) | given)

    @property
    def gpus(self) -> int:
        return self.replicas * self.tp

    @property
    def length_limit(self) -> int | None:
        return self.max_model_len or (self.model.max_positions if self.model else None)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def resolve_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drop unset settings, and replace the names of a model and a GPU by what they name."""
    given = {name: value for name, value in settings.items() if value is not None}
    for name, find in (("model", find_model), ("gpu", find_gpu)):
        if isinstance(given.get(name), str):
            given[name] = find(given[name])
    return given


def _vllm_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    gpu, model = given.get("gpu"), given.get("model")
    seqs, tokens = 1024, 8192
    if gpu and (gpu.memory_gib < 70 or "a100" in gpu.name):
        seqs, tokens = 256, 2048
    elif gpu and gpu.memory_gib >= 160:
        tokens = 16384
    if given.get("enable_chunked_prefill") is False:
        length = given.get("max_model_len") or (model.max_positions if model else MAX_COUNT)
        tokens = max(tokens, length)
    tokens = given.get("max_num_batched_tokens", tokens)
    return {"max_num_seqs": max(1, min(seqs, tokens)), "max_num_batched_tokens": tokens}
