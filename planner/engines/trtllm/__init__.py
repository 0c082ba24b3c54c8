"""TensorRT-LLM."""

import shlex
from collections.abc import Iterator
from typing import Any

from planner.catalog.memory import GIB
from planner.catalog.ops import ScanOp, SparseAttentionOp
from planner.deployment import Deployment, Pool
from planner.deployment.json_flags import as_json
from planner.deployment.pool import draft_method
from planner.engines.block_fp8 import cut_blocks
from planner.engines.dp_attention import divide_tp
from planner.engines.engine import Engine, Launch, MemoryRule, Settings, vllm_rule
from planner.engines.hardware import (
    GpuLacks,
    formats,
    has,
    has_latent_attention,
    is_amd,
    is_before_hopper,
    uneven_experts,
)
from planner.engines.own_pools import CONTEXT_GIB, OwnPools, stage_cache, with_states

_SET = "--set"  # only its prototypes take this flag, so `_write` gathers these into a file
_BATCH_SIZE = 2048
_FREE_SHARE = 0.9
# Its pool is the smaller of max_tokens and its share of free memory, so a line leaves some slack.
_STATED_FREE_SHARE = 0.95
_DECODING_TYPES = {"mtp": "MTP", "eagle": "Eagle", "ngram": "NGram"}


def _defaults_for(given: Settings) -> Settings:
    # Its manual runs n-gram speculation without the overlap scheduler.
    defaults: dict[str, Any] = {"async_scheduling": draft_method(given) != "ngram"}
    if has(given.get("model"), ScanOp):  # it cannot reuse a recurrent state
        defaults["enable_prefix_caching"] = False
    if has(given.get("model"), SparseAttentionOp):  # as its indexer needs
        defaults["block_size"] = 64
    return defaults


def _memory_rule(pool: Pool) -> MemoryRule:
    """A share of all that is free at the peak of a profiling step."""
    if pool.gpu_memory_utilization and not pool.free_gpu_memory_fraction:
        return vllm_rule(pool)
    return MemoryRule(
        held_back=lambda split, profiled: profiled + CONTEXT_GIB,
        kv_share=pool.free_gpu_memory_fraction or _FREE_SHARE,
        is_stated=bool(pool.free_gpu_memory_fraction),
    )


def _own_pools(pool: Pool, size: int) -> OwnPools | None:
    """It keeps a recurrent state for each slot of a batch. Its default of those seldom fits."""
    if not stage_cache(pool).state_bytes:
        return None
    slots = None if pool.max_num_seqs == _BATCH_SIZE else pool.max_num_seqs
    return with_states(pool, size, 1, slots)


def _interpret(settings: Settings) -> Settings:
    given = dict(settings)
    if given.pop("enable_attention_dp", False):  # each GPU is a rank
        ranks = given.get("tp_size") or given.get("tp", 1)
        divide_tp(given, given.setdefault("data_parallel_size", ranks), "--enable_attention_dp")
    return given


def _conflicts(pool: Pool) -> Iterator[str]:
    if is_amd(pool.gpu):
        yield "TensorRT-LLM runs on NVIDIA's GPUs only. Give --scheduler vllm or sglang."
    if pool.split.dp > 1 and pool.tp > 1:
        yield (
            "Under TensorRT-LLM's attention DP each GPU is a rank. Give --tp 1 and "
            f"--data-parallel-size {pool.split.expert_gpus}."
        )


def _refusals(pool: Pool) -> Iterator[str]:
    yield from uneven_experts(pool)
    if why := cut_blocks(pool):
        yield why
    if not (pool.model and (gpu := pool.gpu)):
        return
    if "nvfp4" in formats(pool) and not gpu.fp4_tflops:
        yield GpuLacks("its NVFP4 kernels need Blackwell")
    if "fp8" in formats(pool) and not gpu.fp8_tflops:
        yield GpuLacks(
            f"{gpu.label} cannot compute in fp8, and it has no other kernels for fp8 weights"
        )
    latent = has_latent_attention(pool.model)
    if is_before_hopper(gpu) and (latent or "mxfp4" in formats(pool)):
        yield GpuLacks(
            f"its {'latent attention' if latent else 'MXFP4'} kernels need Hopper or later"
        )


def _caveats(pool: Pool) -> Iterator[str]:
    if pool.free_gpu_memory_fraction and pool.gpu_memory_utilization:
        yield (
            "--gpu-memory-utilization has no effect beside --free-gpu-memory-fraction. "
            "Leave one out."
        )


def _amend(pool: Deployment, stated: Settings) -> Settings:
    amended = {**stated, "tp": pool.split.expert_gpus}
    if "kv_cache_tokens" in stated:
        amended.setdefault("free_gpu_memory_fraction", _STATED_FREE_SHARE)
    if amended.pop("kv_offloading_size", None):
        amended["host_cache_size"] = round(pool.host_gib_per_gpu * GIB)
    if pool.role == "prefill":  # or older releases refuse its requests
        amended["async_scheduling"] = False
    if pool.draft_method:
        amended["speculative_method"] = _DECODING_TYPES[pool.draft_method]
    if pool.draft_method == "mtp":
        amended["num_nextn_predict_layers"] = amended.pop("num_speculative_tokens")
    return amended


def with_options(words: list[str]) -> tuple[list[str], dict[str, Any]]:
    """A command's own words, and what belongs in its file of options."""
    options: dict[str, Any] = {}
    while _SET in words[2:]:
        place = words.index(_SET, 2)
        path, _, value = words[place + 1].partition("=")
        section, _, key = path.rpartition(".")
        (options.setdefault(section, {}) if section else options)[key] = value
        words = words[:place] + words[place + 2 :]
    return words, options


def _write(pool: Deployment, words: list[str]) -> str:
    """The file is YAML, of which JSON is a form. On one node the shell supplies it."""
    words, options = with_options(words)
    echo, nodes = f"echo {shlex.quote(as_json(options))}", pool.nodes_per_replica
    if nodes == 1:
        return shlex.join(words) + (f" --extra_llm_api_options <({echo})" if options else "")
    file, gpus = f"{pool.role or 'trtllm'}-options.json", pool.gpus_per_replica
    return (
        f"{echo} > {file} && srun --nodes {nodes} --ntasks {gpus} --ntasks-per-node "
        f"{pool.gpus_per_node} --mpi pmix trtllm-llmapi-launch {shlex.join(words)} "
        f"--extra_llm_api_options {file}"
    )


TRTLLM = Engine(
    name="trtllm",
    label="TensorRT-LLM",
    version="1.2.1",
    policy="decode-first",
    allocates_whole_prompt=True,
    memory_rule=_memory_rule,
    own_pools=_own_pools,
    loading="before-step",
    defaults={
        "max_num_seqs": _BATCH_SIZE,
        "gpu_memory_utilization": None,
        "max_num_batched_tokens": 8192,
        "block_size": 32,
        "kv_allocation": "max-tokens",
        "enable_chunked_prefill": False,
    },
    defaults_for=_defaults_for,
    unchunked_budget_grows=False,
    flags={
        "tp": "--tp_size",
        "pipeline_parallel_size": "--pp_size",
        "expert_parallel_size": "--ep_size",
        "max_num_seqs": "--max_batch_size",
        "max_num_batched_tokens": "--max_num_tokens",
        "max_model_len": "--max_seq_len",
        "block_size": "--tokens_per_block",
        "kv_allocation": "--capacity_scheduler_policy",
    },
    values={"max-tokens": "GUARANTEED_NO_EVICT", "paged": "MAX_UTILIZATION"},
    other_aliases={
        "expert_parallel_size": "--moe_expert_parallel_size",
        "num_speculative_tokens": "--max_draft_len",
        "speculative_method": "--decoding_type",
        "speculative_model": "--speculative_model_dir",
    },
    own_words={"enable_attention_dp": bool},
    interpret=_interpret,
    shares_experts=True,
    reports_acceptance="TensorRT-LLM returns it in each response, as avg_decoded_tokens_per_iter.",
    conflicts=_conflicts,
    refusals=_refusals,
    caveats=_caveats,
    launch=Launch(
        "trtllm-serve",
        phrases={
            ("enable_chunked_prefill", True): "--enable_chunked_prefill",
            ("enable_prefix_caching", False): "--set kv_cache_config.enable_block_reuse=false",
            ("async_scheduling", False): "--set disable_overlap_scheduler=true",
            "kv_allocation": "--set scheduler_config.capacity_scheduler_policy={}",
            "block_size": "--set kv_cache_config.tokens_per_block={}",
            "kv_cache_tokens": "--set kv_cache_config.max_tokens={}",
            "free_gpu_memory_fraction": "--set kv_cache_config.free_gpu_memory_fraction={}",
            "host_cache_size": "--set kv_cache_config.host_cache_size={}",
            "kv_cache_dtype": "--set kv_cache_config.dtype={}",
            "data_parallel_size": "--set enable_attention_dp=true",
            "speculative_method": "--set speculative_config.decoding_type={}",
            "speculative_model": "--set speculative_config.speculative_model_dir={}",
            "num_speculative_tokens": "--set speculative_config.max_draft_len={}",
            "num_nextn_predict_layers": "--set speculative_config.num_nextn_predict_layers={}",
            "role": "--set cache_transceiver_config.backend=DEFAULT",
        },
        logs_pool_as="the tokens in its KV cache",
        proxy="trtllm-serve disaggregated",
        amend=_amend,
        write=_write,
    ),
)
