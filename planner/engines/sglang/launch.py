"""SGLang's launch line. Its sizes and limits count all the ranks of DP attention together."""

import math
from collections.abc import Iterator
from typing import Any

from planner.catalog.cache import cache_layout
from planner.catalog.memory import GIB
from planner.deployment import Deployment, Pool, release_of
from planner.engines.engine import Launch, Settings
from planner.engines.hardware import all_to_all, formats, in_one_link_domain, is_amd
from planner.engines.sglang.memory import fraction_for, static_fraction

BUDGET = "max_num_batched_tokens"
MAX_PREFILL_TOKENS = 16_384  # its default, which is the budget when prompts are not chunked
DP_CONSERVATIVENESS = 0.3  # by which DP attention multiplies --schedule-conservativeness
_ATTN_DP_SIZE = (1, 0)  # the release in which that flag replaced --enable-dp-attention
_RENDEZVOUS_PORT = 5000


def decode_may_cache(pool: Pool) -> bool:
    windows = pool.model and cache_layout(pool.model, pool.tp, pool.block_size).window_groups
    return not (windows or pool.num_speculative_tokens)


def a2a_backend(pool: Pool) -> str | None:
    if not all_to_all(pool):
        return None
    if is_amd(pool.gpu):
        return "mori"
    one_sided = in_one_link_domain(pool) and "nvfp4" in formats(pool)
    return "flashinfer_nvlink_one_sided" if one_sided else "deepep"


def dispatched_tokens(pool: Deployment) -> int | None:
    """The most that one GPU sends in a decode step, for which DeepEP must have been told."""
    if a2a_backend(pool) != "deepep" or pool.role == "prefill":
        return None
    return -(-pool.max_num_seqs * (1 + pool.num_speculative_tokens) // pool.tp)


def _amend(pool: Deployment, stated: Settings) -> Settings:
    amended = {**stated, BUDGET: pool.max_num_batched_tokens}
    if not pool.enable_chunked_prefill:
        amended["max_prefill_tokens"] = amended.pop(BUDGET)
    elif pool.max_num_batched_tokens > MAX_PREFILL_TOKENS:
        amended["max_prefill_tokens"] = pool.max_num_batched_tokens
    if pool.split.dp > 1:
        _for_all_ranks(pool, amended)
    if pool.num_speculative_tokens:
        amended |= _drafts(pool, amended.pop("speculative_method"))
    if pool.draft_method == "ngram":  # which takes no steps
        del amended["num_speculative_tokens"]
    if pool.role == "decode" and pool.enable_prefix_caching and decode_may_cache(pool):
        amended["disaggregation_decode_enable_radix_cache"] = True  # it is off there by default
    if amended.pop("kv_offloading_size", None):  # it takes whole gigabytes for each GPU
        amended["hicache_size"] = max(1, math.ceil(round(pool.host_gib_per_gpu * GIB / 1e9, 2)))
    # --max-total-tokens is only a ceiling on what the fraction leaves room for.
    if pool.model and pool.gpu and not pool.mem_fraction_static:
        own = None if pool.kv_size_is_stated else static_fraction(pool)
        amended["mem_fraction_static"] = own or fraction_for(pool, stated.get("kv_cache_tokens", 0))
    return amended


def _for_all_ranks(pool: Deployment, amended: dict[str, Any]) -> None:
    if pool.role == "decode" and pool.enable_chunked_prefill:  # it has no chunks to divide
        del amended[BUDGET]
    for name in {"tp", "max_num_seqs", BUDGET} & amended.keys():
        amended[name] *= pool.split.dp
    amended.pop("schedule_conservativeness", None)
    if (given := round(pool.schedule_conservativeness / DP_CONSERVATIVENESS, 6)) != 1:
        amended["schedule_conservativeness"] = given
    if (release_of(pool.engine_version or "") or _ATTN_DP_SIZE) < _ATTN_DP_SIZE:
        amended["enable_dp_attention"] = True
    else:
        amended["attn_dp_size"] = amended.pop("data_parallel_size")
    amended["enable_dp_lm_head"] = True  # as replayed, a rank has its own head and dense MLPs
    if pool.tp == 1:
        amended["moe_dense_tp_size"] = 1
    if backend := a2a_backend(pool):
        amended["moe_a2a_backend"] = backend
    if tokens := dispatched_tokens(pool):
        amended["dispatched_tokens"] = tokens


def _drafts(pool: Pool, method: str) -> Settings:
    """A breadth of one makes the drafts a chain, as replayed, and not a tree."""
    drafts = pool.num_speculative_tokens
    algorithm = "NEXTN" if method == "mtp" else method.upper()
    # It counts the token that the drafts follow.
    stated = {"speculative_algorithm": algorithm, "speculative_num_draft_tokens": drafts + 1}
    if method == "ngram":
        return stated | {"speculative_ngram_max_bfs_breadth": 1}
    return stated | {"speculative_eagle_topk": 1}


def _nodes(pool: Pool, head: str) -> Iterator[Settings]:
    for node in range(count := pool.nodes_per_replica):
        yield {"nnodes": count, "node_rank": node, "dist_init_addr": f"{head}:{_RENDEZVOUS_PORT}"}


LAUNCH = Launch(
    "python -m sglang.launch_server --model-path",
    same_flags=(
        *("enable_mixed_chunk", "schedule_conservativeness", "max_queued_requests"),
        *("kv_cache_dtype", "quantization", "max_prefill_tokens", "mem_fraction_static"),
        *("disaggregation_decode_enable_radix_cache", "nnodes", "node_rank", "dist_init_addr"),
        *("enable_dp_attention", "enable_dp_lm_head", "moe_dense_tp_size", "moe_a2a_backend"),
        *("speculative_algorithm", "speculative_num_draft_tokens", "speculative_eagle_topk"),
        *("speculative_ngram_max_bfs_breadth", "attn_dp_size"),
    ),
    phrases={
        ("enable_chunked_prefill", False): "--chunked-prefill-size -1",
        ("scheduling_policy", "priority"): (
            "--enable-priority-scheduling --schedule-low-priority-values-first"
        ),
        ("scheduling_policy", "lpm"): "--schedule-policy lpm",
        ("kv_cache_dtype", "fp8"): "--kv-cache-dtype fp8_e4m3",
        ("moe_a2a_backend", "flashinfer_nvlink_one_sided"): (
            "--moe-a2a-backend flashinfer_nvlink_one_sided --moe-runner-backend flashinfer_cutlass"
        ),
        "dispatched_tokens": "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK={}",
        "hicache_size": "--enable-hierarchical-cache --hicache-size {}",
        "role": "--disaggregation-mode {}",
    },
    logs_pool_as="max_total_num_tokens",
    proxy="python -m sglang_router.launch_router --pd-disaggregation",
    amend=_amend,
    nodes=_nodes,
)
