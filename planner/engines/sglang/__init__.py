"""SGLang."""

import math
from collections.abc import Iterator
from typing import Any

from planner.catalog.ops import SparseAttentionOp
from planner.deployment import Deployment, Pool
from planner.engines.block_fp8 import cut_blocks
from planner.engines.dp_attention import divide_tp
from planner.engines.engine import Engine, Settings
from planner.engines.hardware import has, is_amd, is_sm100, uneven_experts
from planner.engines.sglang import memory
from planner.engines.sglang.launch import (
    BUDGET,
    DP_CONSERVATIVENESS,
    LAUNCH,
    MAX_PREFILL_TOKENS,
    decode_may_cache,
    dispatched_tokens,
)
from planner.errors import InputError

_CHUNK_SIZES = ((20, 2048), (60, 4096), (160, 8192), (math.inf, 16_384))
_RUNNING_WITH_DRAFTS = 48
_MOST_DISPATCHED = 1024  # DeepEP's limit


def _defaults_for(given: Settings) -> Settings:
    gpu, model, ranks = given.get("gpu"), given.get("model"), given.get("data_parallel_size", 1)
    stages = (given.get(f"{pool}pipeline_parallel_size", 1) for pool in ("", "prefill_"))
    defaults: dict[str, Any] = {"async_scheduling": max(stages) == 1}
    sparse = has(model, SparseAttentionOp)
    if is_sm100(gpu) or (sparse and not is_amd(gpu)):  # its default kernels there need these pages
        defaults["block_size"] = 64
    if is_sm100(gpu) and sparse:
        defaults["kv_cache_dtype"] = "fp8"
    if ranks > 1:
        defaults["schedule_conservativeness"] = DP_CONSERVATIVENESS
        # A launch line states this limit, and SGLang then keeps memory for CUDA graphs up to it.
        defaults["max_num_seqs"] = memory.graph_batch(gpu, ranks * given.get("tp", 1))
    if given.get("num_speculative_tokens"):
        defaults["max_num_seqs"] = max(1, _RUNNING_WITH_DRAFTS // ranks)
    if not given.get("enable_chunked_prefill", True):
        return defaults | {BUDGET: MAX_PREFILL_TOKENS}
    if given.get("prefill_replicas"):  # the chunks are that pool's
        gpu, ranks = given.get("prefill_gpu", gpu), given.get("prefill_data_parallel_size", ranks)
    gib = gpu.memory_gib if gpu else 80
    chunk = next(tokens for under_gib, tokens in _CHUNK_SIZES if gib < under_gib)
    page = given.get("block_size") or defaults.get("block_size", 1)
    return defaults | {BUDGET: chunk if ranks == 1 else max(1, chunk // ranks // page) * page}


def _one_rank(given: dict[str, Any]) -> None:
    """Its own flags for DP attention, and those that it then divides among the ranks."""
    switch = "--enable-dp-attention" if given.pop("enable_dp_attention", False) else None
    if "attn_dp_size" in given:
        switch = "--attn-dp-size"
    if not switch:
        return
    names = ("attn_dp_size", "dp_size", "data_parallel_size")
    ranks = next((given[name] for name in names if name in given), 0)
    if ranks < 1:
        raise InputError(f"{switch} needs a number of ranks. Give --dp-size, of 1 or more.")
    if "attn_dp_size" in given and given.setdefault("dp_size", ranks) != given.pop("attn_dp_size"):
        raise InputError("SGLang takes --attn-dp-size or --dp-size, not both. Leave one out.")
    divide_tp(given, ranks, switch)
    for name in ("max_running_requests", "chunked_prefill_size"):
        if given.get(name, 0) > 0:
            given[name] = max(1, given[name] // ranks)
    if ranks > 1 and "schedule_conservativeness" in given:
        given["schedule_conservativeness"] *= DP_CONSERVATIVENESS


def _drafts(given: dict[str, Any]) -> None:
    if (scored := given.pop("speculative_num_draft_tokens", None)) is not None:
        drafts = scored - 1  # it counts the token that the drafts follow
        if given.setdefault("speculative_num_steps", drafts) != drafts:
            raise InputError(
                "A tree of drafts is not modelled. Give a --speculative-num-draft-tokens of one "
                "more than --speculative-num-steps."
            )
    own_head = not {"speculative_draft_model_path", "speculative_model"} & given.keys()
    if own_head and given.get("speculative_algorithm", "").upper() == "EAGLE":
        given["speculative_algorithm"] = "mtp"


def _interpret(settings: Settings) -> Settings:
    given = dict(settings)
    _one_rank(given)
    _drafts(given)
    if given.get("chunked_prefill_size") == -1:
        del given["chunked_prefill_size"]
        if given.setdefault("enable_chunked_prefill", False):
            raise InputError(
                "--chunked-prefill-size and --enable-chunked-prefill are one setting. "
                "Give only one."
            )
    if "max_prefill_tokens" in given and given.get("enable_chunked_prefill") is not False:
        raise InputError(
            "--max-prefill-tokens is modelled only with --chunked-prefill-size -1. With chunking "
            "the chunk size is the limit, so leave it out."
        )
    return given


def _conflicts(pool: Pool) -> Iterator[str]:
    if pool.pipeline_parallel_size > 1 and pool.async_scheduling:
        yield "SGLang turns its overlap off in a pipeline. Leave out --async-scheduling."
    if pool.num_speculative_tokens and pool.enable_mixed_chunk:
        yield "SGLang turns mixed chunks off when it speculates. Leave out --enable-mixed-chunk."


def _refusals(pool: Deployment) -> Iterator[str]:
    method = pool.draft_method
    prefills_for_eagle = method in ("mtp", "eagle") and pool.role == "prefill"
    if pool.pipeline_parallel_size > 1 and method and not prefills_for_eagle:
        yield f"it has no {'n-gram' if method == 'ngram' else method} speculation in a pipeline"
    if pool.split.dp > 1 and method == "ngram":
        yield "it has no n-gram speculation with DP attention"
    yield from uneven_experts(pool)
    if (dispatched_tokens(pool) or 0) > _MOST_DISPATCHED:
        yield f"DeepEP sends at most {_MOST_DISPATCHED:,} tokens of a decode step from each GPU"
    if pool.enable_chunked_prefill and pool.max_num_batched_tokens % pool.block_size:
        yield "--chunked-prefill-size is not whole pages"


def _caveats(pool: Deployment) -> Iterator[str]:
    if pool.max_queued_requests and pool.prefill_replicas:
        yield "With two pools SGLang ignores --max-queued-requests, though the replay obeys it."
    if pool.prefill_replicas and pool.enable_prefix_caching and not decode_may_cache(pool):
        yield (
            "SGLang's decode pool may refuse a prefix cache with speculation or sliding windows, "
            "so its line has none, though the replay shares prefixes there. Check the fleet with "
            "--no-enable-prefix-caching too."
        )
    if pool.prefix_cache_retention_interval:
        yield "--prefix-cache-retention-interval has no effect with SGLang. Leave it out."
    if not pool.scheduler_reserve_full_isl:
        yield "--no-scheduler-reserve-full-isl has no effect with SGLang. Leave it out."
    if why := cut_blocks(pool):
        yield f"SGLang may refuse this layout: {why}."
    if pool.mem_fraction_static and pool.gpu_memory_utilization:
        yield "--gpu-memory-utilization has no effect beside --mem-fraction-static. Leave one out."
    by_default = (
        pool.model and pool.gpu and not (pool.kv_size_is_stated or pool.gpu_memory_utilization)
    )
    if by_default and not memory.static_fraction(pool):
        yield (
            "SGLang's default --mem-fraction-static leaves no KV cache here. The cache is sized "
            "by vLLM's rule, and the launch line raises the fraction to match."
        )


SGLANG = Engine(
    name="sglang",
    label="SGLang",
    version="1.0.1",
    policy="sglang",
    loading="by-layer",
    balancer="in-turn",
    reserves_for_max_tokens=True,
    budget_covers_decodes=False,
    pool_holds_null_block=False,
    needs_room_for_longest=False,
    checked_against="SGLang 1.0.1",
    memory_rule=memory.memory_rule,
    own_pools=memory.own_pools,
    defaults={
        "max_num_seqs": memory.UNSET_RUNNING,
        "block_size": 1,
        "gpu_memory_utilization": None,
    },
    defaults_for=_defaults_for,
    unchunked_budget_grows=False,
    flags={
        "tp": "--tp-size",
        "pipeline_parallel_size": "--pp-size",
        "data_parallel_size": "--dp-size",
        "expert_parallel_size": "--ep-size",
        "num_speculative_tokens": "--speculative-num-steps",
        "speculative_model": "--speculative-draft-model-path",
        "max_num_seqs": "--max-running-requests",
        BUDGET: "--chunked-prefill-size",
        "max_model_len": "--context-length",
        "hf_overrides": "--json-model-override-args",
        "kv_cache_tokens": "--max-total-tokens",
        "block_size": "--page-size",
        "scheduling_policy": "--schedule-policy",
        "enable_prefix_caching": "--disable-radix-cache",
        "async_scheduling": "--disable-overlap-schedule",
    },
    values={"shortest-prompt": "shortest-prefill-first"},
    other_aliases={BUDGET: "--max-prefill-tokens", "speculative_method": "--speculative-algorithm"},
    own_words={
        "enable_dp_attention": bool,
        "attn_dp_size": int,
        "speculative_num_draft_tokens": int,
    },
    interpret=_interpret,
    own_policies=("lpm",),
    conflicts=_conflicts,
    refusals=_refusals,
    caveats=_caveats,
    shares_experts=True,
    reports_acceptance="SGLang logs it as 'accept len', and exports sglang:spec_accept_length.",
    launch=LAUNCH,
)
