"""The command that starts one replica of a deployment, in its engine's own words."""

import shlex
from dataclasses import fields, replace
from typing import Any

from planner.deployment import Deployment, flag
from planner.engines.capacity import capacity
from planner.engines.dialects import DIALECTS

# Always written out, since their defaults vary with the GPU and the version.
_STATED = ("max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization")
# These describe the fleet or its clients, not an engine.
_ELSEWHERE = (
    *("model", "gpu", "tp", "quantization", "scheduler", "replicas", "router", "seed"),
    *("max_tokens", "parallel_samples", "timeout_s", "fail_replica_at_s", "swap_gb_s"),
    *("prefill_replicas", "prefill_tp", "prefill_gpu", "kv_link_gb_s"),
)
_APPLIED_AT_LOAD = ("fp8", "mxfp4")  # other formats come from the checkpoint alone
_TGI_CONCURRENCY = 65_536  # its own 128 would shed requests that the replay served

_SAME_WORD = {
    "vllm": (
        *_STATED,
        *("max_model_len", "kv_cache_dtype", "enable_expert_parallel", "num_gpu_blocks_override"),
        *("block_size", "watermark", "long_prefill_token_threshold", "enable_chunked_prefill"),
        *("enable_prefix_caching", "async_scheduling", "scheduler_reserve_full_isl"),
        "quantization",
    ),
    "sglang": (
        *("enable_mixed_chunk", "schedule_conservativeness", "max_queued_requests"),
        *("kv_cache_dtype", "quantization"),
    ),
    "tgi": ("waiting_served_ratio", "max_waiting_tokens", "max_concurrent_requests"),
}
_KV_CONNECTOR = '{"kv_connector":"NixlConnector","kv_role":"kv_both"}'

# What is not a flag followed by its value. A key names a setting, or a setting and its value.
_PHRASES: dict[str, dict[Any, str]] = {
    "vllm": {
        "tp": "--tensor-parallel-size {}",
        ("scheduling_policy", "priority"): "--scheduling-policy priority",
        "kv_cache_tokens": "",  # read from its log, not set
        "role": f"--kv-transfer-config '{_KV_CONNECTOR}'",
    },
    "sglang": {
        ("enable_chunked_prefill", False): "--chunked-prefill-size -1",
        ("scheduling_policy", "priority"): (
            "--enable-priority-scheduling --schedule-low-priority-values-first"
        ),
        ("kv_cache_dtype", "fp8"): "--kv-cache-dtype fp8_e4m3",
        "max_prefill_tokens": "--max-prefill-tokens {}",
        "role": "--disaggregation-mode {}",
    },
    "trtllm": {
        ("enable_chunked_prefill", True): "--enable_chunked_prefill",
        ("enable_prefix_caching", False): "--set kv_cache_config.enable_block_reuse=false",
        ("async_scheduling", False): "--set disable_overlap_scheduler=true",
        "kv_allocation": "--set scheduler_config.capacity_scheduler_policy={}",
        "block_size": "--set kv_cache_config.tokens_per_block={}",
        "kv_cache_tokens": "--set kv_cache_config.max_tokens={}",
        "kv_cache_dtype": "--kv_cache_dtype {}",
        "role": "--set cache_transceiver_config.backend=DEFAULT",
    },
    "tgi": {
        ("quantization", "fp8"): "--quantize fp8",
        ("kv_cache_dtype", "fp8"): "--kv-cache-dtype fp8_e4m3fn",
    },
    "sarathi": {
        "tp": (
            "--parallel_config_tensor_parallel_size {} --parallel_config_pipeline_parallel_size 1"
        ),
        "max_num_batched_tokens": (
            "--scheduler_config_type SARATHI --sarathi_scheduler_config_chunk_size {}"
        ),
        "max_num_seqs": "--sarathi_scheduler_config_max_num_seqs {}",
        "max_model_len": "--model_config_max_model_len {}",
        "gpu_memory_utilization": "--worker_config_gpu_memory_utilization {}",
    },
}


def launch_command(deployment: Deployment) -> str:
    """One line, or one for each pool. A closing comment lists what the engine has no flag for."""
    if not DIALECTS[deployment.scheduler].command:
        return _design(deployment)
    if pool := deployment.prefill_pool:
        decoder = replace(deployment, prefill_replicas=0)
        return f"{_line(pool, 'prefill')}\n{_line(decoder, 'decode')}"
    return _line(deployment, "")


def _design(deployment: Deployment) -> str:
    size, label = deployment.max_num_seqs, DIALECTS[deployment.scheduler].label
    if deployment.scheduler != "dynamic":
        return f"# {label} with {size} slots is a design; it has no server to start."
    delay = round(deployment.batch_window_ms * 1000)
    return (
        f"# In Triton's config.pbtxt: max_batch_size: {size} "
        f"dynamic_batching {{ max_queue_delay_microseconds: {delay} }}"
    )


def _line(deployment: Deployment, role: str) -> str:
    scheduler, model = deployment.scheduler, deployment.model
    name = (model.source or model.name) if model else "MODEL"
    words, unsaid = [*DIALECTS[scheduler].command.split(), name], []
    for setting, value in _settings(deployment).items():
        if (phrase := _phrase(scheduler, setting, value)) is None:
            unsaid += _plain(setting, value)
        words += phrase or ()
    notes = [f"{role} pool"] * bool(role)
    if role:
        words += (phrase := _phrase(scheduler, "role", role)) or ()
        unsaid += [] if phrase else ["--prefill-replicas"]
    if unsaid:
        notes.append(f"{DIALECTS[scheduler].label} has no flag for {shlex.join(unsaid)}")
    return shlex.join(words) + (f"  # {'; '.join(notes)}" if notes else "")


def _settings(deployment: Deployment) -> dict[str, Any]:
    scheduler, idle = deployment.scheduler, deployment.without_effect()
    chosen: dict[str, Any] = {"tp": deployment.tp}
    if deployment.quantization in _APPLIED_AT_LOAD:
        chosen["quantization"] = deployment.quantization
    for item in fields(deployment):
        value = getattr(deployment, item.name)
        changed = value != DIALECTS[scheduler].defaults.get(item.name, item.default)
        if item.name in _STATED or (
            changed and item.name not in _ELSEWHERE and flag(item.name) not in idle
        ):
            chosen[item.name] = value
    if scheduler not in ("vllm", "sarathi"):
        # Their memory fractions mean other things, so the line states the pool that was replayed.
        del chosen["gpu_memory_utilization"]
        chosen.pop("num_gpu_blocks_override", None)
        if tokens := capacity(deployment).tokens:
            chosen["kv_cache_tokens"] = tokens
    if scheduler == "sglang":
        budget = chosen["max_num_batched_tokens"]
        if not deployment.enable_chunked_prefill:
            del chosen["max_num_batched_tokens"]
        if budget > 16_384 or not deployment.enable_chunked_prefill:
            chosen["max_prefill_tokens"] = budget
    if scheduler == "tgi":
        chosen.setdefault("max_concurrent_requests", _TGI_CONCURRENCY)
    return chosen


def _phrase(scheduler: str, name: str, value: Any) -> list[str] | None:
    dialect, phrases = DIALECTS[scheduler], _PHRASES[scheduler]
    theirs = dialect.values.get(value, value)
    if (name, value) in phrases:
        return shlex.split(phrases[name, value])
    if name in ("kv_allocation", "scheduling_policy") and theirs == value:
        return None  # a choice that the engine does not offer
    if (phrase := phrases.get(name)) is not None:
        return [word.replace("{}", str(theirs)) for word in shlex.split(phrase)]
    if own := dialect.flags.get(name):
        return [own] if isinstance(value, bool) else [own, str(theirs)]
    return _plain(name, value) if name in _SAME_WORD.get(scheduler, ()) else None


def _plain(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    return [flag(name), str(value)]
