"""SGLang."""

import math
from collections.abc import Iterator

from planner.catalog.cache import cache_layout
from planner.deployment import Deployment, Pool
from planner.engines.block_fp8 import cut_blocks
from planner.engines.engine import Engine, Launch, Settings
from planner.engines.stated_memory import static_fraction
from planner.errors import InputError

BUDGET = "max_num_batched_tokens"
MAX_PREFILL_TOKENS = 16_384  # its default, which is the budget when prompts are not chunked
_CHUNK_SIZES = ((20, 2048), (60, 4096), (160, 8192), (math.inf, 16_384))
_FRACTION_MARGIN, _MOST_FRACTION = 0.005, 0.98


def _defaults_for(given: Settings) -> Settings:
    chunked = given.get("enable_chunked_prefill", True)
    gib = given["gpu"].memory_gib if "gpu" in given else 80
    budget = next(tokens for under_gib, tokens in _CHUNK_SIZES if gib < under_gib)
    stages = (given.get(f"{pool}pipeline_parallel_size", 1) for pool in ("", "prefill_"))
    return {
        BUDGET: budget if chunked else MAX_PREFILL_TOKENS,
        "async_scheduling": max(stages) == 1,
    }


def _interpret(settings: Settings) -> Settings:
    given = dict(settings)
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


def _refusals(pool: Pool) -> Iterator[str]:
    if pool.pipeline_parallel_size > 1 and pool.num_speculative_tokens:
        yield "it has no n-gram speculation in a pipeline"
    if pool.enable_chunked_prefill and pool.max_num_batched_tokens % pool.block_size:
        yield "--chunked-prefill-size is not whole pages"


def _caveats(pool: Deployment) -> Iterator[str]:
    if pool.max_queued_requests and pool.prefill_replicas:
        yield "With two pools SGLang ignores --max-queued-requests, though the replay obeys it."
    if pool.prefill_replicas and pool.enable_prefix_caching and not _decode_may_cache(pool):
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


def _decode_may_cache(pool: Pool) -> bool:
    windows = pool.model and cache_layout(pool.model, pool.tp, pool.block_size).window_groups
    return not (windows or pool.num_speculative_tokens)


def _amend(pool: Pool, stated: Settings) -> Settings:
    amended = dict(stated)
    if not pool.enable_chunked_prefill:
        amended["max_prefill_tokens"] = amended.pop(BUDGET)
    elif pool.max_num_batched_tokens > MAX_PREFILL_TOKENS:
        amended["max_prefill_tokens"] = pool.max_num_batched_tokens
    if pool.num_speculative_tokens:
        amended["num_speculative_tokens"] += 1  # it counts the token that the drafts follow
    if amended.pop("enable_expert_parallel", False):
        amended["ep_size"] = pool.tp
    if stated.get("role") == "decode" and pool.enable_prefix_caching and _decode_may_cache(pool):
        amended["disaggregation_decode_enable_radix_cache"] = True  # it is off there by default
    # --max-total-tokens is only a ceiling on what the fraction leaves room for.
    if pool.model and pool.gpu and not pool.mem_fraction_static:
        needed = static_fraction(pool, pool.model, pool.gpu, stated["kv_cache_tokens"])
        amended["mem_fraction_static"] = min(round(needed + _FRACTION_MARGIN, 3), _MOST_FRACTION)
    return amended


SGLANG = Engine(
    name="sglang",
    label="SGLang",
    version="1.0.1",
    policy="sglang",
    balancer="in-turn",
    reserves_for_max_tokens=True,
    budget_covers_decodes=False,
    pool_holds_null_block=False,
    needs_room_for_longest=False,
    checked_against="SGLang 1.0.1",
    defaults={"max_num_seqs": 2048, "block_size": 1},
    defaults_for=_defaults_for,
    unchunked_budget_grows=False,
    flags={
        "tp": "--tp-size",
        "pipeline_parallel_size": "--pp-size",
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
    other_aliases={BUDGET: "--max-prefill-tokens"},
    interpret=_interpret,
    own_policies=("lpm",),
    conflicts=_conflicts,
    refusals=_refusals,
    caveats=_caveats,
    launch=Launch(
        "python -m sglang.launch_server --model-path",
        same_flags=(
            *("enable_mixed_chunk", "schedule_conservativeness", "max_queued_requests"),
            *("kv_cache_dtype", "quantization", "max_prefill_tokens", "ep_size"),
            *("mem_fraction_static", "disaggregation_decode_enable_radix_cache"),
        ),
        phrases={
            ("enable_chunked_prefill", False): "--chunked-prefill-size -1",
            ("scheduling_policy", "priority"): (
                "--enable-priority-scheduling --schedule-low-priority-values-first"
            ),
            ("scheduling_policy", "lpm"): "--schedule-policy lpm",
            ("kv_cache_dtype", "fp8"): "--kv-cache-dtype fp8_e4m3",
            # A breadth of one makes the drafts a chain, as replayed, and not a tree.
            "num_speculative_tokens": (
                "--speculative-algorithm NGRAM --speculative-num-draft-tokens {} "
                "--speculative-ngram-max-bfs-breadth 1"
            ),
            "role": "--disaggregation-mode {}",
        },
        logs_pool_as="max_total_num_tokens",
        proxy="python -m sglang_router.launch_router --pd-disaggregation",
        amend=_amend,
    ),
)
