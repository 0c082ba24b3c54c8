"""TensorRT-LLM."""

from planner.engines.engine import Engine, Launch, Settings


def _defaults_for(given: Settings) -> Settings:
    # Its manual runs n-gram speculation without the overlap scheduler.
    return {"async_scheduling": not given.get("num_speculative_tokens")}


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
            "kv_cache_tokens": "--set kv_cache_config.max_tokens={}",
            "kv_cache_dtype": "--kv_cache_dtype {}",
            "num_speculative_tokens": (
                "--set speculative_config.decoding_type=NGram "
                "--set speculative_config.max_draft_len={}"
            ),
            "role": "--set cache_transceiver_config.backend=DEFAULT",
        },
    ),
)
