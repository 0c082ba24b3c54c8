"""TensorRT-LLM."""

import shlex
from typing import Any

from planner.deployment import Pool
from planner.deployment.json_flags import as_json
from planner.engines.engine import Engine, Launch, Settings

_SET = "--set"  # only its prototypes take this flag, so `_write` gathers these into a file
# Its pool is the smaller of max_tokens and this share of free memory, which is 0.9 by default.
_FREE_SHARE = 0.95


def _defaults_for(given: Settings) -> Settings:
    # Its manual runs n-gram speculation without the overlap scheduler.
    return {"async_scheduling": not given.get("num_speculative_tokens")}


def _amend(pool: Pool, stated: Settings) -> Settings:
    amended = dict(stated)
    if amended.pop("enable_expert_parallel", False):
        amended["ep_size"] = pool.tp
    if stated.get("role") == "prefill":  # or older releases refuse its requests
        amended["async_scheduling"] = False
    return amended


def _write(words: list[str]) -> str:
    """The file is YAML, of which JSON is a form, and the shell supplies it."""
    options: dict[str, Any] = {}
    while _SET in words[2:]:
        place = words.index(_SET, 2)
        path, _, value = words[place + 1].partition("=")
        section, _, key = path.rpartition(".")
        (options.setdefault(section, {}) if section else options)[key] = value
        words = words[:place] + words[place + 2 :]
    file = f" --extra_llm_api_options <(echo {shlex.quote(as_json(options))})" if options else ""
    return shlex.join(words) + file


TRTLLM = Engine(
    name="trtllm",
    label="TensorRT-LLM",
    version="1.2.1",
    policy="decode-first",
    allocates_whole_prompt=True,
    defaults={
        "max_num_seqs": 2048,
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
        "max_num_seqs": "--max_batch_size",
        "max_num_batched_tokens": "--max_num_tokens",
        "max_model_len": "--max_seq_len",
        "block_size": "--tokens_per_block",
        "kv_allocation": "--capacity_scheduler_policy",
    },
    values={"max-tokens": "GUARANTEED_NO_EVICT", "paged": "MAX_UTILIZATION"},
    launch=Launch(
        "trtllm-serve",
        phrases={
            ("enable_chunked_prefill", True): "--enable_chunked_prefill",
            ("enable_prefix_caching", False): "--set kv_cache_config.enable_block_reuse=false",
            ("async_scheduling", False): "--set disable_overlap_scheduler=true",
            "kv_allocation": "--set scheduler_config.capacity_scheduler_policy={}",
            "block_size": "--set kv_cache_config.tokens_per_block={}",
            "kv_cache_tokens": (
                "--set kv_cache_config.max_tokens={} "
                f"--set kv_cache_config.free_gpu_memory_fraction={_FREE_SHARE}"
            ),
            "ep_size": "--ep_size {}",
            "kv_cache_dtype": "--set kv_cache_config.dtype={}",
            "num_speculative_tokens": (
                "--set speculative_config.decoding_type=NGram "
                "--set speculative_config.max_draft_len={}"
            ),
            "role": "--set cache_transceiver_config.backend=DEFAULT",
        },
        logs_pool_as="the tokens in its KV cache",
        proxy="trtllm-serve disaggregated",
        amend=_amend,
        write=_write,
    ),
)
