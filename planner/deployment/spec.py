"""A deployment: model, GPU, fleet and engine settings, frozen and validated.

Each setting is declared once, here; the command line and the docs are built from these fields.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from planner.catalog.gpus import Gpu
from planner.catalog.model import Model
from planner.catalog.shard import check_tp
from planner.errors import InputError, check_range, unknown

NO_BUDGET = 10**12
SCHEDULERS = ("vllm", "sglang", "trtllm", "tgi", "sarathi", "orca", "dynamic", "static")
WHOLE_BATCHES = ("static", "dynamic")
ROUTERS = ("round-robin", "least-loaded", "random", "power-of-two", "prefix-aware")
POLICIES = ("fcfs", "priority", "shortest-prompt", "fair-share", "lpm")
ALLOCATIONS = ("paged", "max-tokens", "max-model-len")
NAMED = ("model", "gpu", "prefill_gpu")  # settings that are given by name, and looked up
MAX_REPLICAS = 100_000
MAX_COUNT = NO_BUDGET
MAX_SECONDS = 10**9


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def setting(
    default: Any,
    help: str,
    *aliases: str,
    within: tuple[float, float] | None = None,
    choices: tuple[str, ...] = (),
    needs: Mapping[str, Any] | None = None,
) -> Any:
    """`needs` gives the values of other settings without which this one has no effect."""
    notes = dict(help=help, aliases=aliases, within=within, choices=choices, needs=needs or {})  # noqa: C408
    return field(default=default, metadata=notes)


@dataclass(frozen=True)
class Deployment:
    """Build one with `planner.engines.deploy`, which knows the engine's defaults for each GPU."""

    model: Model | None = setting(None, "A built-in name, Hugging Face id or path to config.json.")
    gpu: Gpu | None = setting(None, "h100, h200, b200, a100, l40s, or a datasheet file.")
    tp: int = setting(1, "GPUs that share each layer.", "tensor_parallel_size", within=(1, 64))
    pipeline_parallel_size: int = setting(
        1, "Stages that a replica's layers are split into, each on its own GPUs.", within=(1, 64)
    )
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
    top_p_sampling: bool | None = setting(
        None, "Whether requests use top-p or top-k; by default as the model's own config."
    )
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
    num_speculative_tokens: int = setting(
        0, "Drafts that each decode step verifies.", "spec_tokens", within=(0, 64)
    )
    acceptance_length: float | None = setting(
        None, "Mean tokens that such a step emits, from 1 to drafts + 1.", within=(1, 65)
    )
    ignore_eos: bool = setting(
        False, "The clients fix every output's length, as benchmarks do, and the engine knows it."
    )
    kv_allocation: str = setting(
        "paged", "Blocks as needed, or reserved on admission up to a limit.", choices=ALLOCATIONS
    )
    max_tokens: int | None = setting(
        None, "The clients' output limit, where the trace has none.", within=(1, 10**8)
    )
    preemption_mode: str = setting(
        "recompute", "What becomes of a preempted request's KV.", choices=("recompute", "swap")
    )
    swap_gb_s: float = setting(
        25.0, "Each GPU's PCIe bandwidth.", within=(1e-3, 1e6), needs={"preemption_mode": "swap"}
    )
    parallel_samples: int = setting(1, "Samples or beams for each prompt.", "n", within=(1, 1024))
    max_queued_requests: int | None = setting(
        None, "Shed arrivals while this many wait at a replica.", within=(1, MAX_COUNT)
    )
    max_concurrent_requests: int | None = setting(
        None, "Shed arrivals while a replica holds this many.", within=(1, MAX_COUNT)
    )
    timeout_s: float | None = setting(
        None, "Clients give up this long after sending.", within=(1e-6, MAX_SECONDS)
    )
    fail_replica_at_s: float | None = setting(
        None, "Lose one replica this long after the first arrival.", within=(0, MAX_SECONDS)
    )
    prefill_replicas: int = setting(
        0, "A separate pool for prefill; --replicas then only decode.", within=(0, MAX_REPLICAS)
    )
    prefill_tp: int | None = setting(None, "That pool's TP; by default --tp.", within=(1, 64))
    prefill_pipeline_parallel_size: int | None = setting(
        None, "That pool's stages; by default --pipeline-parallel-size.", within=(1, 64)
    )
    prefill_gpu: Gpu | None = setting(None, "That pool's GPU; by default --gpu.")
    kv_link_gb_s: float = setting(
        50.0, "Bandwidth out of each prefill replica.", within=(1e-3, 1e6)
    )
    batch_window_ms: float = setting(
        50.0,
        "dynamic: longest wait for a batch to fill.",
        within=(0, MAX_SECONDS),
        needs={"scheduler": "dynamic"},
    )
    pad_prompts: bool = setting(False, "static, dynamic: pad a batch's prompts to the longest.")
    enable_mixed_chunk: bool = setting(
        False, "sglang: let decodes join a prefill batch.", needs={"scheduler": "sglang"}
    )
    schedule_conservativeness: float = setting(
        1.0,
        "sglang: scales the room kept for output.",
        within=(0, 100),
        needs={"scheduler": "sglang"},
    )
    waiting_served_ratio: float = setting(
        0.3,
        "tgi, unchunked: waiting requests per running one that justify a prefill.",
        within=(0, 10**6),
        needs={"scheduler": "tgi", "enable_chunked_prefill": False},
    )
    max_waiting_tokens: int = setting(
        20,
        "tgi, unchunked: decode steps after which any number does.",
        within=(0, MAX_COUNT),
        needs={"scheduler": "tgi", "enable_chunked_prefill": False},
    )
    seed: int = setting(0, "For routers that draw at random.", within=(0, 2**32 - 1))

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
            check_tp(self.model, self.prefill_tp or self.tp, self.enable_expert_parallel)
        for refused, why in self._conflicts():
            if refused:
                raise InputError(why)

    def _conflicts(self) -> list[tuple[object, str]]:
        whole, split = self.scheduler in WHOLE_BATCHES, self.prefill_replicas
        sized = "needs the size of a token's KV. Give --model, even with --step-cost."
        cut = self.enable_chunked_prefill or self.long_prefill_token_threshold
        return [
            (self.pad_prompts and not whole, "--pad-prompts needs --scheduler static or dynamic."),
            (
                self.pad_prompts
                and (cut or self.enable_prefix_caching or self.kv_allocation == "paged"),
                "--pad-prompts does not go with chunked prefill, prefix caching or "
                "--kv-allocation paged. Leave out one or the other.",
            ),
            (
                self.kv_allocation == "max-model-len" and not self.length_limit,
                "--kv-allocation max-model-len needs a length. Give --max-model-len or --model.",
            ),
            (self.preemption_mode == "swap" and not self.model, f"--preemption-mode swap {sized}"),
            (split and not self.model, f"--prefill-replicas {sized}"),
            (
                split and (whole or self.scheduler == "tgi"),
                f"--scheduler {self.scheduler} cannot take over a request that another pool "
                "prefilled. Leave out --prefill-replicas, or choose another scheduler.",
            ),
            (
                split and self.parallel_samples > 1,
                "--parallel-samples does not go with --prefill-replicas. Leave one out.",
            ),
        ]

    @property
    def gpus(self) -> int:
        prefill = self.prefill_pool
        return self.replicas * self.gpus_per_replica + (prefill.gpus if prefill else 0)

    @property
    def gpus_per_replica(self) -> int:
        return self.tp * self.pipeline_parallel_size

    @property
    def prefill_pool(self) -> Self | None:
        """The prefill pool as a deployment of its own, if there is one."""
        if not self.prefill_replicas:
            return None
        # A stated KV size is the decode pool's, and says nothing of other hardware.
        gpu, tp = self.prefill_gpu or self.gpu, self.prefill_tp or self.tp
        stages = self.prefill_pipeline_parallel_size or self.pipeline_parallel_size
        alike = (gpu, tp, stages) == (self.gpu, self.tp, self.pipeline_parallel_size)
        return replace(
            self,
            gpu=gpu,
            tp=tp,
            pipeline_parallel_size=stages,
            replicas=self.prefill_replicas,
            prefill_replicas=0,
            fail_replica_at_s=None,
            kv_cache_tokens=self.kv_cache_tokens if alike else None,
            num_gpu_blocks_override=self.num_gpu_blocks_override if alike else None,
        )

    def without_effect(self) -> list[str]:
        """Flags that were given, and that the other settings leave with nothing to do."""
        return [
            flag(item.name)
            for item in fields(self)
            if getattr(self, item.name) != item.default
            and (
                any(getattr(self, name) != value for name, value in item.metadata["needs"].items())
                or (item.name in _OF_THE_PREFILL_POOL and not self.prefill_replicas)
            )
        ]

    @property
    def length_limit(self) -> int | None:
        return self.max_model_len or (self.model.max_positions if self.model else None)


_OF_THE_PREFILL_POOL = (
    "prefill_tp",
    "prefill_pipeline_parallel_size",
    "prefill_gpu",
    "kv_link_gb_s",
)
