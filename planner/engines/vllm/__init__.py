"""vLLM, whose names and defaults the settings take."""

from collections.abc import Iterator
from typing import Any

from planner.catalog.cache import cache_layout
from planner.deployment import NO_BUDGET, Pool, Release
from planner.engines.block_fp8 import cut_blocks
from planner.engines.engine import Engine, Launch, Settings

_KV_TRANSFER = """--kv-transfer-config '{"kv_connector":"NixlConnector","kv_role":"ROLE"}'"""
_SUBDIVIDES_BLOCKS = (0, 29)  # of fp8 experts
_KERNEL_BLOCK = 16


def _defaults_for(given: Settings) -> Settings:
    gpu, seqs, tokens = given.get("gpu"), 1024, 8192
    if gpu and (gpu.memory_gib < 70 or "a100" in gpu.name):
        seqs, tokens = 256, 2048
    elif gpu and gpu.memory_gib >= 160:
        tokens = 16384
    return {"max_num_seqs": seqs, "max_num_batched_tokens": tokens}


def _defaults_in(release: Release, given: Settings) -> Settings:
    defaults: dict[str, Any] = {}
    if release < (0, 14):
        defaults["async_scheduling"] = False
    if release < (0, 20):
        defaults["gpu_memory_utilization"] = 0.9
    if release < (0, 29):  # every block was kept
        defaults["prefix_cache_retention_interval"] = given.get("block_size", Pool.block_size)
    if release >= (0, 34):
        # It takes all that it measures to be free, less its CUDA graphs and a GiB or more of
        # margin. This share is an estimate of that.
        defaults["gpu_memory_utilization"] = 0.97
    return defaults


def _refusals(pool: Pool) -> Iterator[str]:
    length, budget = pool.length_limit, pool.max_num_batched_tokens
    if length and budget < length and not pool.enable_chunked_prefill:
        yield (
            f"without chunked prefill --max-num-batched-tokens must reach {length:,}, the longest "
            "request allowed"
        )
    if budget < pool.max_num_seqs:
        yield "--max-num-batched-tokens is under --max-num-seqs"
    if pool.gpu and pool.block_size % _KERNEL_BLOCK:
        yield f"its attention kernels need a --block-size that is a multiple of {_KERNEL_BLOCK}"
    if VLLM.release(pool.engine_version) < _SUBDIVIDES_BLOCKS and (why := cut_blocks(pool)):
        yield why
    interval = pool.prefix_cache_retention_interval
    default = VLLM.dated_defaults(vars(pool)).get("prefix_cache_retention_interval")
    if pool.model and interval not in (0, default):
        layout = cache_layout(pool.model, pool.tp, pool.block_size)
        if not (layout.window_groups or layout.recurrent_groups):
            yield "--prefix-cache-retention-interval needs windowed or recurrent layers"
        elif interval % layout.block_size:
            yield f"--prefix-cache-retention-interval is not whole blocks of {layout.block_size}"


def _caveats(pool: Pool) -> Iterator[str]:
    if VLLM.release(pool.engine_version) >= _SUBDIVIDES_BLOCKS and (why := cut_blocks(pool)):
        yield (
            "vLLM refuses this layout before 0.29, and still does for a compressed-tensors or "
            f"Quark checkpoint: {why}."
        )


VLLM = Engine(
    name="vllm",
    label="vLLM",
    version="0.33.0",
    policy="running-first",
    balancer="kv-pressure",
    keeps_to_budget=True,
    checked_against="vLLM 0.33.0",
    needs_block_per_sequence=True,
    own_costs=True,
    sorts_for_top_p=lambda release: release < (0, 17),
    most_profiled_tokens=NO_BUDGET,
    most_profiled_seqs=NO_BUDGET,
    defaults_in=_defaults_in,
    defaults_for=_defaults_for,
    flags={"max_concurrent_requests": "--max-num-queued-reqs"},
    refusals=_refusals,
    caveats=_caveats,
    launch=Launch(
        "vllm serve",
        same_flags=(
            *("pipeline_parallel_size", "enable_expert_parallel", "quantization", "kv_cache_dtype"),
            *("max_num_seqs", "max_num_batched_tokens", "max_model_len", "gpu_memory_utilization"),
            *("num_gpu_blocks_override", "block_size", "watermark", "long_prefill_token_threshold"),
            *("enable_chunked_prefill", "enable_prefix_caching", "async_scheduling"),
            *("scheduler_reserve_full_isl", "prefix_cache_retention_interval"),
            *("kv_cache_memory_bytes", "hf_overrides"),
        ),
        phrases={
            "tp": "--tensor-parallel-size {}",
            ("scheduling_policy", "priority"): "--scheduling-policy priority",
            "kv_cache_tokens": "",  # read from its log, not set
            "num_speculative_tokens": (
                """--speculative-config '{"method":"ngram","num_speculative_tokens":{}}'"""
            ),
            ("role", "prefill"): _KV_TRANSFER.replace("ROLE", "kv_producer"),
            ("role", "decode"): _KV_TRANSFER.replace("ROLE", "kv_consumer"),
        },
        since={
            "scheduler_reserve_full_isl": (0, 19),
            "watermark": (0, 24),
            "max_concurrent_requests": (0, 29),
            "prefix_cache_retention_interval": (0, 29),
        },
        proxy="a disaggregation proxy, such as vllm-router",
    ),
)
