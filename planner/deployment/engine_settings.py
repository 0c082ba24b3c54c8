"""What a server is started with, in vLLM's words. Each belongs in a launch line."""

from dataclasses import dataclass

from planner.deployment.setting import MAX_COUNT, MAX_SECONDS, setting

POLICIES = ("fcfs", "priority", "shortest-prompt", "fair-share", "lpm")
VLLM_UTILIZATION = 0.92
DRAFT_METHODS = ("mtp", "eagle", "eagle3", "ngram")
ALLOCATIONS = ("paged", "max-tokens", "max-model-len")


@dataclass(frozen=True)
class EngineSettings:
    max_num_seqs: int = setting(1024, "Most requests running at once.", within=(1, MAX_COUNT))
    max_num_batched_tokens: int = setting(8192, "Token budget of a step.", within=(1, MAX_COUNT))
    max_model_len: int | None = setting(
        None, "Longest prompt plus output; by default the model's.", within=(2, MAX_COUNT)
    )
    hf_overrides: str | None = setting(
        None, "JSON that changes the model's config, such as YaRN for a longer context."
    )
    quantization: str | None = setting(None, "Weight precision: fp8, awq, gptq, mxfp4…")
    kv_cache_dtype: str = setting("auto", "KV cache precision: auto or fp8.")
    top_p_sampling: bool | None = setting(
        None, "Whether requests use top-p or top-k; by default as the model's own config."
    )
    gpu_memory_utilization: float | None = setting(
        VLLM_UTILIZATION,
        "Share of memory to use, as in vLLM; by default each engine follows its own rule.",
        within=(0.01, 1),
    )
    mem_fraction_static: float | None = setting(
        None,
        "sglang: share of memory for weights and KV.",
        within=(0.01, 1),
        needs={"scheduler": "sglang"},
    )
    free_gpu_memory_fraction: float | None = setting(
        None,
        "trtllm: share of the memory that a step leaves free to use for KV.",
        "kv_cache_free_gpu_memory_fraction",
        within=(0.01, 1),
        needs={"scheduler": "trtllm"},
    )
    kv_cache_tokens: int | None = setting(
        None, "Tokens that one rank's KV cache holds in every layer.", within=(1, MAX_COUNT)
    )
    kv_cache_memory_bytes: int | None = setting(
        None, "The KV cache on each GPU, in place of a share of memory.", within=(1, 10**15)
    )
    num_gpu_blocks_override: int | None = setting(
        None, "KV blocks of one rank, the null block included.", within=(2, MAX_COUNT)
    )
    block_size: int = setting(16, "Tokens per KV block.", within=(1, 65_536))
    watermark: float = setting(0.0, "Share of blocks that admission leaves free.", within=(0, 1))
    long_prefill_token_threshold: int = setting(
        0, "Largest chunk of one prompt; 0 for no cap.", within=(0, MAX_COUNT)
    )
    scheduling_policy: str = setting("fcfs", "Order of the queue.", choices=POLICIES)
    enable_chunked_prefill: bool = setting(True, "Split prompts across steps.")
    enable_prefix_caching: bool = setting(True, "Reuse the KV blocks of shared prefixes.")
    prefix_cache_retention_interval: int = setting(
        0,
        "Tokens between cached checkpoints of windowed and recurrent layers; 0 keeps them only "
        "where a prompt ends or prefixes part.",
        within=(0, MAX_COUNT),
    )
    kv_offloading_size: float | None = setting(
        None,
        "GiB of host memory that keep KV blocks, for each rank and summed over its GPUs.",
        within=(0, 10**6),
    )
    async_scheduling: bool = setting(True, "Choose the next batch while this one runs.")
    scheduler_reserve_full_isl: bool = setting(True, "Admit a prompt only if all of it fits.")
    num_speculative_tokens: int = setting(
        0, "Drafts that each decode step verifies.", "spec_tokens", within=(0, 64)
    )
    speculative_method: str | None = setting(
        None,
        "What drafts; by default mtp if the model has it, else ngram.",
        choices=DRAFT_METHODS,
    )
    speculative_model: str | None = setting(
        None, "The checkpoint of EAGLE's head, for the launch line.", "spec_model"
    )
    kv_allocation: str = setting(
        "paged", "Blocks as needed, or reserved on admission up to a limit.", choices=ALLOCATIONS
    )
    preemption_mode: str = setting(
        "recompute", "What becomes of a preempted request's KV.", choices=("recompute", "swap")
    )
    max_queued_requests: int | None = setting(
        None, "Shed arrivals while this many wait at a replica.", within=(1, MAX_COUNT)
    )
    max_concurrent_requests: int | None = setting(
        None, "Shed arrivals while a replica holds this many.", within=(1, MAX_COUNT)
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
