"""The command that starts one replica of a deployment."""

import shlex
from dataclasses import fields

from planner.spec import Deployment, flag

# Always written out, since their defaults vary with the GPU and the version.
_STATED = ("max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization")
_WHEN_CHANGED = (
    "max_model_len",
    "kv_cache_dtype",
    "enable_expert_parallel",
    "num_gpu_blocks_override",
    "block_size",
    "watermark",
    "long_prefill_token_threshold",
    "scheduling_policy",
    "enable_chunked_prefill",
    "enable_prefix_caching",
    "async_scheduling",
    "scheduler_reserve_full_isl",
)
_APPLIED_AT_LOAD = ("fp8", "mxfp4")  # other formats come from the checkpoint alone


def launch_command(deployment: Deployment) -> str:
    model = deployment.model
    words = ["vllm", "serve", (model.source or model.name) if model else "MODEL"]
    words += ["--tensor-parallel-size", str(deployment.tp)]
    if deployment.quantization in _APPLIED_AT_LOAD:
        words += ["--quantization", deployment.quantization]
    for item in fields(deployment):
        value = getattr(deployment, item.name)
        if item.name in _STATED or (item.name in _WHEN_CHANGED and value != item.default):
            switch = flag(item.name if value else f"no_{item.name}")
            words += [switch] if isinstance(value, bool) else [flag(item.name), str(value)]
    return shlex.join(words)
