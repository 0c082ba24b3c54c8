"""Hugging Face's Text Generation Inference."""

from collections.abc import Iterator

from planner.deployment import Pool
from planner.engines.engine import Engine, Launch, Settings
from planner.engines.hardware import newer_layers

CONCURRENCY = 65_536  # its own 128 would shed requests that the replay served


def _refusals(pool: Pool) -> Iterator[str]:
    yield from newer_layers(pool)
    if pool.nodes_per_replica > 1:
        yield "it runs on one node only"


def _amend(pool: Pool, stated: Settings) -> Settings:
    return {**stated, "max_concurrent_requests": pool.max_concurrent_requests or CONCURRENCY}


TGI = Engine(
    name="tgi",
    label="TGI",
    version="3.3.6",
    sorts_for_top_p=lambda release: True,
    policy="decode-first",
    unchunked_policy="tgi",
    allocates_whole_prompt=True,
    defaults={
        "max_num_seqs": 4096,
        "max_num_batched_tokens": 4096,
        "block_size": 1,
        "kv_allocation": "max-tokens",
        "async_scheduling": False,
    },
    flags={
        "tp": "--num-shard",
        "max_num_seqs": "--max-batch-size",
        "max_num_batched_tokens": "--max-batch-prefill-tokens",
        "max_model_len": "--max-total-tokens",
    },
    other_aliases={"kv_cache_tokens": "--max-batch-total-tokens"},
    disaggregates=False,
    pipelines=False,
    refusals=_refusals,
    launch=Launch(
        "text-generation-launcher --model-id",
        same_flags=("waiting_served_ratio", "max_waiting_tokens", "max_concurrent_requests"),
        phrases={
            ("quantization", "fp8"): "--quantize fp8",
            ("kv_cache_dtype", "fp8"): "--kv-cache-dtype fp8_e4m3fn",
            ("enable_prefix_caching", False): "PREFIX_CACHING=0",
            ("enable_chunked_prefill", False): "PREFILL_CHUNKING=0",
            "kv_cache_tokens": "",  # it ignores --max-batch-total-tokens, and takes what is free
        },
        logs_pool_as="max batch total tokens",
        amend=_amend,
    ),
)
