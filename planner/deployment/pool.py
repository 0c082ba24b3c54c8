"""A pool: alike replicas of one engine, serving one model on one kind of GPU."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from fractions import Fraction
from typing import Any

from planner.catalog.drafter import drafter
from planner.catalog.gpus import Gpu
from planner.catalog.memory import with_drafter
from planner.catalog.model import Model
from planner.catalog.shard import check_split, stages
from planner.deployment.engine_settings import EngineSettings
from planner.deployment.layout import ParallelLayout
from planner.deployment.setting import MAX_REPLICAS, flag, setting
from planner.deployment.version import release_of
from planner.errors import InputError, check_range, unknown

KV_SIZES = ("kv_cache_tokens", "num_gpu_blocks_override", "kv_cache_memory_bytes")
NEEDS_A_MODEL = "needs the size of a token's KV. Give --model, even with --step-cost."


@dataclass(frozen=True)
class _Essentials:
    """A base of its own, so that these lead every list of settings."""

    model: Model | None = setting(None, "A built-in name, Hugging Face id or path to config.json.")
    gpu: Gpu | None = setting(None, "A built-in name, such as h100 or b200, or a datasheet file.")
    replicas: int = setting(1, "Copies of the engine.", within=(1, MAX_REPLICAS))
    scheduler: str = setting("vllm", "Whose batching rules to follow.")
    engine_version: str | None = setting(
        None, "The engine's release, such as 0.17.0; by default the one whose rules we follow."
    )


@dataclass(frozen=True)
class Pool(EngineSettings, ParallelLayout, _Essentials):
    # A server is not told these: they are what it meets when it runs.
    swap_gb_s: float = setting(
        25.0, "Each GPU's bandwidth to host memory, for offloading or swap.", within=(1e-3, 1e6)
    )
    acceptance_length: float | None = setting(
        None, "Mean tokens from a speculative step, 1 to drafts + 1.", within=(1, 65)
    )

    def __post_init__(self) -> None:
        for item in fields(self):
            value, notes = getattr(self, item.name), item.metadata
            if notes["within"]:
                check_range(flag(item.name), value, *notes["within"])
            if notes["choices"] and value not in (*notes["choices"], item.default):
                raise unknown(flag(item.name), value, notes["choices"])
        if (split := self.split).expert_gpus % split.ep:
            raise InputError(
                f"--expert-parallel-size {split.ep} must divide the {split.expert_gpus} GPUs that "
                "--tp and --data-parallel-size make."
            )
        if self.model:
            if (self.enable_expert_parallel or split.ep > 1) and not self.model.experts:
                raise InputError(f"{self.model.name} has no experts. Leave expert parallelism off.")
            check_split(self.model, split)
            stages(self.model, self.pipeline_parallel_size)  # refuses more than its layers
            drafter(self.model, self.draft_method or "ngram")  # refuses MTP without its layer
        for why in self._conflicts():
            raise InputError(why)

    @property
    def length_limit(self) -> int | None:
        return self.max_model_len or (self.model.max_positions if self.model else None)

    @property
    def kv_size_is_stated(self) -> bool:
        return any(getattr(self, name) for name in KV_SIZES)

    @property
    def uses_host_memory(self) -> bool:
        return bool(self.kv_offloading_size) or self.preemption_mode == "swap"

    @property
    def host_gib_per_gpu(self) -> float:
        return (self.kv_offloading_size or 0) / (self.tp * self.pipeline_parallel_size)

    @property
    def draft_method(self) -> str | None:
        """mtp, eagle or ngram, or None without speculation."""
        return draft_method(vars(self))

    @property
    def drafter(self) -> Model | None:
        return drafter(self.model, self.draft_method) if self.model and self.draft_method else None

    @property
    def loaded_model(self) -> Model | None:
        """The layers that take memory: the model's and the drafter's."""
        return with_drafter(self.model, self.drafter) if self.model else None

    @property
    def gpus_per_node(self) -> int:
        return self.gpu.gpus_per_node if self.gpu else Gpu.gpus_per_node

    @property
    def nodes_per_replica(self) -> int:
        return math.ceil(self.gpus_per_replica / self.gpus_per_node)

    @property
    def node_share(self) -> Fraction:
        """The nodes that its replicas fill. Small ones share a node, and none straddles two."""
        on_one_node = max(1, self.gpus_per_node // self.gpus_per_replica)
        return Fraction(self.replicas * self.nodes_per_replica, on_one_node)

    def _conflicts(self) -> Iterator[str]:
        """Those that hold for every engine."""
        if self.engine_version is not None and not release_of(self.engine_version):
            yield f"--engine-version is {self.engine_version[:40]!r}. Give one such as 0.17.0."
        if self.kv_cache_tokens and self.num_gpu_blocks_override:
            yield "Give --kv-cache-tokens or --num-gpu-blocks-override, not both."
        if self.kv_allocation == "max-model-len" and not self.length_limit:
            yield "--kv-allocation max-model-len needs a length. Give --max-model-len or --model."
        if self.kv_cache_memory_bytes and not (self.model or self.kv_cache_tokens):
            yield f"--kv-cache-memory-bytes {NEEDS_A_MODEL}"
        if self.preemption_mode == "swap" and not self.model:
            yield f"--preemption-mode swap {NEEDS_A_MODEL}"
        if self.kv_offloading_size:
            if not self.model:
                yield f"--kv-offloading-size {NEEDS_A_MODEL}"
            if not self.enable_prefix_caching:
                yield "--kv-offloading-size extends the prefix cache. Give --enable-prefix-caching."
            if self.preemption_mode == "swap":
                yield "Give --kv-offloading-size or --preemption-mode swap, not both."
        yield from _speculation_conflicts(self.num_speculative_tokens, self.acceptance_length)


def draft_method(settings: Mapping[str, Any]) -> str | None:
    if not settings.get("num_speculative_tokens"):
        return None
    if method := settings.get("speculative_method"):
        return "eagle" if method == "eagle3" else str(method)
    if settings.get("speculative_model"):
        return "eagle"
    model = settings.get("model")
    return "mtp" if model and model.mtp else "ngram"


def _speculation_conflicts(drafts: int, accepted: float | None) -> Iterator[str]:
    if accepted is None:
        if drafts:
            yield f"Speculative decoding needs --acceptance-length, from 1 to {drafts + 1}."
    elif not drafts:
        yield "--acceptance-length needs drafts. Give --num-speculative-tokens, or leave it out."
    elif accepted > drafts + 1:
        yield (
            f"--acceptance-length is {accepted:g}, but a step that verifies {drafts} drafts emits "
            f"at most {drafts + 1} tokens. Lower it, or raise --num-speculative-tokens."
        )
    elif not math.isclose(accepted, round(accepted, 2), rel_tol=1e-12):
        yield f"--acceptance-length is {accepted}. Give at most two decimals: {accepted:.2f}."
