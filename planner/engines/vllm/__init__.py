"""vLLM, whose names and defaults the settings take."""

from collections.abc import Iterator
from typing import Any

from planner.catalog.cache import cache_layout
from planner.catalog.memory import GIB
from planner.catalog.ops import LatentAttentionOp, ScanOp, SparseAttentionOp
from planner.catalog.sublayer import Shard
from planner.deployment import NO_BUDGET, Deployment, Pool, Release, flag
from planner.engines.block_fp8 import cut_blocks
from planner.engines.engine import Engine, Settings
from planner.engines.hardware import (
    GpuLacks,
    all_to_all,
    has,
    has_latent_attention,
    has_sparse_latent_attention,
    is_amd,
    is_before_hopper,
    is_sm100,
    uneven_experts,
)
from planner.engines.speculation import config_settings
from planner.engines.vllm.launch import LAUNCH
from planner.errors import InputError

_SUBDIVIDES_BLOCKS = (0, 29)  # of fp8 experts
_SHARES_LATENT_COPIES = (0, 33)  # the earliest that was checked
_KERNEL_BLOCK = 16


def _defaults_for(given: Settings) -> Settings:
    gpu, model, seqs, tokens = given.get("gpu"), given.get("model"), 1024, 8192
    if gpu and (gpu.memory_gib < 70 or "a100" in gpu.name):
        seqs, tokens = 256, 2048
    elif gpu and gpu.memory_gib >= 160:
        tokens = 16384
    defaults = {"max_num_seqs": seqs, "max_num_batched_tokens": tokens}
    # The smallest block that the attention kernel takes.
    if has(model, SparseAttentionOp) and not is_amd(gpu):
        defaults["block_size"] = 64
    elif has(model, LatentAttentionOp) and is_sm100(gpu):
        defaults["block_size"] = 32
    return defaults


def _interpret(settings: Settings) -> Settings:
    given = dict(settings)
    if (config := given.pop("speculative_config", None)) is None:
        return given
    for name, value in config_settings(config).items():
        if given.setdefault(name, value) != value:
            raise InputError(f"--speculative-config also sets {flag(name)}. Give only one.")
    return given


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


def _host_copies(pool: Pool) -> int:
    """Every GPU has the whole of a latent cache, which one node's host keeps only once."""
    latent = pool.model and has_latent_attention(pool.model) and not has(pool.model, ScanOp)
    on_one_node = pool.pipeline_parallel_size == 1 and pool.tp <= pool.gpus_per_node
    recent = VLLM.release(pool.engine_version) >= _SHARES_LATENT_COPIES
    return 1 if latent and on_one_node and recent else pool.tp


def _conflicts(pool: Pool) -> Iterator[str]:
    if (split := pool.split).ep not in (1, split.expert_gpus):
        yield (
            f"vLLM deals experts to all {split.expert_gpus} GPUs or slices them over all. Give "
            "--enable-expert-parallel in place of --expert-parallel-size, or another --scheduler."
        )


def _refusals(pool: Pool) -> Iterator[str]:
    if all_to_all(pool):
        yield from uneven_experts(pool)
    if is_before_hopper(pool.gpu) and has_sparse_latent_attention(pool.model):
        yield GpuLacks("its kernels for sparse latent attention need Hopper or later")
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


def _worst_case_scratch_gib(pool: Deployment) -> float:
    """What experts would take beyond their share, if all the ranks' tokens reached one GPU."""
    split = pool.split
    if not (pool.model and (experts := pool.model.experts) and split.ep > 1):
        return 0
    tokens = VLLM.step_tokens(pool) * (split.dp - 1)
    scratch = experts.scratch(Shard.of(pool.model.hidden, split), tokens)
    return (scratch.experts + scratch.kept) / GIB


def _caveats(pool: Deployment) -> Iterator[str]:
    if not pool.kv_size_is_stated and (gib := _worst_case_scratch_gib(pool)) >= 1:
        yield (
            f"Under DP attention some of vLLM's expert kernels reserve up to {gib:.0f} GiB more "
            "than is assumed, in case every rank's tokens reach one GPU. If the KV cache in its "
            "log is smaller than replayed, lower --max-num-batched-tokens."
        )
    if pool.split.dp > 1 and pool.split.expert_gpus <= pool.gpus_per_node < pool.gpus_per_replica:
        yield (
            "vLLM keeps a rank's stages together, so its experts exchange tokens between nodes. "
            "The replay keeps each stage on one node, which is faster."
        )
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
    loading="aside",
    host_copies=_host_copies,
    sorts_for_top_p=lambda release: release < (0, 17),
    most_profiled_tokens=NO_BUDGET,
    most_profiled_seqs=NO_BUDGET,
    defaults_in=_defaults_in,
    defaults_for=_defaults_for,
    flags={"max_concurrent_requests": "--max-num-queued-reqs"},
    other_aliases={"speculative_method": "--spec-method"},
    own_words={"speculative_config": str},
    interpret=_interpret,
    shares_experts=True,
    reports_acceptance=(
        "vLLM logs it as 'Mean acceptance length'; in its metrics it is 1 + "
        "vllm:spec_decode_num_accepted_tokens_total / vllm:spec_decode_num_drafts_total."
    ),
    conflicts=_conflicts,
    refusals=_refusals,
    caveats=_caveats,
    launch=LAUNCH,
)
