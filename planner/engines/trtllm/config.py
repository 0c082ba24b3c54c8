"""TensorRT-LLM's arguments and file of options. Its log is not read."""

from collections.abc import Iterator

from planner.catalog.memory import GIB
from planner.deployment import flag, parse_value
from planner.deployment.json_flags import json_object
from planner.engines.speculation import settle_drafts
from planner.engines.syntax import Flags, Syntax
from planner.engines.trtllm import TRTLLM

_NEVER = "(?!)"
_SECTIONS = ("kv_cache_config", "scheduler_config", "speculative_config")
_USED = {
    **{name: name for name in ("model", "config", "enable_chunked_prefill", *_SECTIONS)},
    **{name: name for name in ("enable_attention_dp", "host_cache_size", "server_role")},
    "kv_cache_dtype": "kv_cache_dtype",
    **{own[2:]: name for name, own in (*TRTLLM.flags.items(), *TRTLLM.other_aliases.items())},
    **dict.fromkeys(
        ("free_gpu_memory_fraction", "kv_cache_free_gpu_memory_fraction"),
        "free_gpu_memory_fraction",
    ),
    "extra_llm_api_options": "config",
    "tensor_parallel_size": "tp",
    "pipeline_parallel_size": "pipeline_parallel_size",
    "disable_overlap_scheduler": "async_scheduling",
    "enable_block_reuse": "enable_prefix_caching",
    "max_tokens": "kv_cache_tokens",
    "num_nextn_predict_layers": "num_speculative_tokens",
    "speculative_model": "speculative_model",
}
_HARMLESS = (
    r"host|port|tokenizer|log_level|trust_remote_code|served_model_name|revision|.*_parser"
    r"|chat_template|gpus_per_node|return_perf_metrics|enable_iter_.*|print_iter_log|otlp_.*"
    r"|disagg_cluster_uri|cache_transceiver_config|event_buffer_max_size|num_postprocess_workers"
)
_ALLOCATIONS = {theirs: ours for ours, theirs in TRTLLM.values.items()}


def _sections(flags: Flags) -> None:
    """Their members become flags."""
    for section in _SECTIONS:
        members = json_object(flags.pop(section, "{}"), flag(section))
        if section == "kv_cache_config" and "dtype" in members:
            members["kv_cache_dtype"] = members.pop("dtype")
        flags |= SYNTAX.named({key: str(value) for key, value in members.items()})


def _before_pools(flags: Flags) -> None:
    if SYNTAX.role(flags) == "prefill":  # which is always started without the overlap
        flags.pop("async_scheduling", None)


def _interpret(flags: Flags) -> Iterator[str]:
    _sections(flags)
    if flags.get("backend") == "pytorch":
        del flags["backend"]
    if policy := flags.pop("kv_allocation", None):
        known = policy in _ALLOCATIONS
        flags["kv_allocation" if known else "capacity_scheduler_policy"] = _ALLOCATIONS.get(
            policy, policy
        )
    gpus, stages = (
        parse_value(flag(name), int, flags.get(name, "1"))
        for name in ("tp", "pipeline_parallel_size")
    )
    if flags.get("expert_parallel_size") == str(gpus) and gpus > 1:
        del flags["expert_parallel_size"]
        flags["enable_expert_parallel"] = "True"
    if parse_value("enable_attention_dp", bool, flags.pop("enable_attention_dp", "false")):
        flags["data_parallel_size"], flags["tp"], gpus = str(gpus), "1", 1  # each GPU is a rank
    if size := parse_value("host_cache_size", int, flags.pop("host_cache_size", "0")):
        flags["kv_offloading_size"] = str(round(size * gpus * stages / GIB, 6))
    if flags.get("speculative_method", "").lower() == "eagle":
        named = "eagle3" in flags.get("speculative_model", "").lower()
        flags["speculative_method"] = "eagle3" if named else "eagle"
    yield from settle_drafts(TRTLLM.label, flags)


SYNTAX = Syntax(
    engine="trtllm",
    command=r"trtllm-serve( serve)?",
    image=_NEVER,  # its entry point is a shell
    telltale=_NEVER,
    used=_USED,
    switches=r"(enable|disable|trust|return|print|fail_fast)_.*",
    lists=_NEVER,
    harmless=_HARMLESS,
    log_hint=_NEVER,
    after=lambda line, stated: {},
    interpret=_interpret,
    pool_flags=("server_role",),
    before_pools=_before_pools,
    roles={
        "context": "prefill",
        "CONTEXT": "prefill",
        "generation": "decode",
        "GENERATION": "decode",
    },
    ranks_share_mlps=True,
    config_prevails=True,
)
