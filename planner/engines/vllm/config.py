"""vLLM's arguments and start-up log."""

import json
import re
from collections.abc import Iterator

from planner.catalog.memory import GIB
from planner.deployment import parse_value
from planner.deployment.json_flags import json_object
from planner.engines.speculation import (
    method_named,
    method_of_checkpoint,
    read_config,
    settle_drafts,
)
from planner.engines.syntax import Flags, Syntax, logged_members

_SAME = (
    *("model", "quantization", "kv_cache_dtype", "max_model_len", "hf_overrides"),
    *("pipeline_parallel_size", "enable_expert_parallel", "gpu_memory_utilization", "block_size"),
    *("kv_cache_memory_bytes", "num_gpu_blocks_override", "prefix_cache_retention_interval"),
    *("max_num_seqs", "max_num_batched_tokens", "long_prefill_token_threshold", "watermark"),
    *("enable_chunked_prefill", "enable_prefix_caching", "async_scheduling", "scheduling_policy"),
    *("scheduler_reserve_full_isl", "num_speculative_tokens", "data_parallel_size"),
    "kv_offloading_size",
    # These are no settings of ours.
    *("config", "nnodes", "data_parallel_size_local", "dtype", "enforce_eager", "rope_scaling"),
    *("speculative_config", "all2all_backend", "kv_transfer_config"),
)
_USED = {name: name for name in _SAME} | {
    **dict.fromkeys(("tensor_parallel_size", "tp"), "tp"),
    **dict.fromkeys(("model_tag", "model_id"), "model"),  # the second is KServe's
    "dp": "data_parallel_size",
    "pp": "pipeline_parallel_size",
    "ep": "enable_expert_parallel",
    "q": "quantization",
    "sc": "speculative_config",
    "spec_tokens": "num_speculative_tokens",
    "spec_method": "speculative_method",
    **dict.fromkeys(("spec_model", "speculative_model"), "speculative_model"),
    "dpl": "data_parallel_size_local",
    "n": "nnodes",
    "device_memory_utilization": "gpu_memory_utilization",
    "max_num_queued_reqs": "max_concurrent_requests",
}
_SWITCHES = (
    r"(no|enable|trust|skip|use|return|exclude)_.*|disable_(?!access_log_for).*|ep|headless|grpc"
    r"|enforce_eager|async_scheduling|scheduler_reserve_full_isl|allow_credentials|log_error_stack"
    r"|(kv_cache|cudagraph)_metrics|aggregate_engine_logging"
)
_HARMLESS = (
    r"host|port|uds|root_path|api_key|hf_token|ssl_.*|allow_credentials|allowed_.*|middleware|grpc"
    r"|served_model_name|model_(name|dir)|(code_|tokenizer_)?revision|tokenizer(_mode)?|seed"
    r"|download_dir|(load|config)_format|safetensors_.*|model_loader_extra_config|ignore_patterns"
    r"|(default_)?chat_template.*|response_role|tool_.*|reasoning_.*|structured_outputs_config"
    r"|guided_decoding_backend|(uvicorn_)?log_.*|logging_config|max_log_len|max_logprobs|swap_space"
    r"|otlp_.*|collect_detailed_traces|(kv_cache|cudagraph)_metrics|aggregate_engine_logging"
    r"|distributed_.*|master_.*|node_rank|headless|r|dp[abnpr]"
    r"|data_parallel_(address|rpc_port|backend|(start_)?rank)"
    r"|api_server_count|.*_timeout|kv_events_config|prefix_caching_hash_algo|limit_mm_per_prompt"
    r"|mm_processor_.*|disable_access_log_for_endpoints|(no_)?(trust_.*|use_tqdm_on_load|return_.*"
    r"|(en|dis)able_(log.*|.*_(log|docs|metrics|details|headers|tracking|usage|endpoint)"
    r"|auto_tool_choice|sleep_mode|ssl_refresh))"
)
# The engine's config line lists every setting, changed or not. Only these others are worth naming.
_NOTABLE = ("enable_lora", "cpu_offload_gb", "device_config")
_LOGGED_AS = {"max_seq_len": "max_model_len", "chunked_prefill_enabled": "enable_chunked_prefill"}
_NUMBER = r"(\d[\d,]*(?:\.\d+)?)"
_STATEMENTS = {
    "max_num_batched_tokens": r"Chunked prefill is enabled with max_num_batched_tokens=(\d+)",
    "async_scheduling": r"Async(?:hronous)? scheduling (?:is|will be) (enabled|disabled)",
    "speculative_method": r"SpeculativeConfig\(method='(\w+)",
    "num_speculative_tokens": r"num_spec_tokens=(\d+)",
    "engine_version": r"LLM engine \(v?([\w.+]+)",
    "kv_cache_tokens": rf"[CG]PU KV cache size: {_NUMBER} tokens",
    "logged_blocks": r"# (?:GPU|cuda) blocks: (\d+)",
    "logged_gib": rf"Available KV cache memory: {_NUMBER} GiB",
    "logged_concurrency": rf"Maximum concurrency for [\d,]+ tokens per request: {_NUMBER}x",
    "max_model_len": rf"Maximum concurrency for {_NUMBER} tokens",
}
_HOST_BYTES = r"cpu_bytes_to_use\W{1,6}(\d[\d.e+]*)"
_PLAIN_OFFLOADING = {
    *("kv_connector", "OffloadingConnector", "kv_role", "kv_both", "kv_connector_extra_config"),
    "cpu_bytes_to_use",
}
_LACKS_ARGUMENTS = "log_lacks_arguments"


def _after(line: str, stated: Flags) -> Flags:
    """A restart begins afresh."""
    if start := re.search(
        r"non-default args: \{|args: Namespace\(|LLM engine \(.{0,80}config:", line
    ):
        members = logged_members(line[start.end() :])
        members = SYNTAX.named({_LOGGED_AS.get(key, key): text for key, text in members.items()})
        if "non-default" not in start[0]:
            read = (*_USED.values(), *_NOTABLE)
            members = {name: text for name, text in members.items() if name in read}
        members.pop("config", None)  # its settings are among the others
        members = {name: text for name, text in members.items() if text not in ("None", "{}")}
        if not members.get("speculative_config", "{").startswith('{"'):
            members.pop("speculative_config", None)  # a Python object, which is read below
        if "LLM engine" in start[0]:
            if "data_parallel_size" in stated:  # a dense model's rank says that it is alone
                members.pop("data_parallel_size", None)
            stated = stated | members
        else:
            closing = "}" if "{" in start[0] else ")"
            stated = members | {_LACKS_ARGUMENTS: str(closing not in line[start.end() :])}
    for name, pattern in _STATEMENTS.items():
        if match := re.search(pattern, line):
            text = match[1].replace(",", "")
            if name == "logged_gib":  # each GPU states its own
                text = min(text, stated.get(name, text), key=float)
            stated[name] = text
    return {_LACKS_ARGUMENTS: "True"} | stated if stated else {}


def _interpret(flags: Flags) -> Iterator[str]:
    if flags.pop(_LACKS_ARGUMENTS, "") == "True":
        yield (
            "The log lacks vLLM's whole line of 'non-default args', so --max-num-seqs and others "
            "are taken at their defaults. Give the log from its beginning, with no line cut."
        )
    if flags.get("max_model_len") in ("-1", "auto"):
        del flags["max_model_len"]
    if flags.pop("device_config", "") == "cpu":
        flags["async_scheduling"] = "False"
    if blocks := flags.pop("logged_blocks", None):
        flags.setdefault("num_gpu_blocks_override", blocks)
        yield "This is vLLM's former engine, V0. It is replayed with today's scheduler."
    if scaling := flags.pop("rope_scaling", None):
        overrides = json_object(flags.get("hf_overrides", "{}"), "--hf-overrides")
        overrides["rope_scaling"] = json_object(scaling, "--rope-scaling")
        flags["hf_overrides"] = json.dumps(overrides)
    _nodes(flags)
    _host_cache(flags)
    yield from _speculation(flags)


def _host_cache(flags: Flags) -> None:
    """Its connector may be named in full, alone or beside another."""
    if flags.get("kv_offloading_backend") == "native":
        del flags["kv_offloading_backend"]
    config = flags.get("kv_transfer_config", "")
    if "OffloadingConnector" in config and (size := re.search(_HOST_BYTES, config)):
        gib = parse_value("cpu_bytes_to_use", float, size[1]) / GIB
        flags.setdefault("kv_offloading_size", str(gib))
        if set(re.findall(r"\w+", config.replace(size[1], ""))) <= _PLAIN_OFFLOADING:
            del flags["kv_transfer_config"]


def _nodes(flags: Flags) -> None:
    """Count the commands that start one replica, where its ranks are given out among them."""
    ranks, local = (
        flags.get(name, "") for name in ("data_parallel_size", "data_parallel_size_local")
    )
    if {"data_parallel_rank", "dpn"} & flags.keys():
        local = "1"
    flags.pop("data_parallel_size_local", None)
    if ranks and local and "nnodes" not in flags:
        each = parse_value("--data-parallel-size-local", int, local)
        if each > 0:  # otherwise it is only a front end
            flags["nnodes"] = str(-(-parse_value("--data-parallel-size", int, ranks) // each))
    # One of the fast ones is assumed across nodes, and any of them inside one.
    slow = flags.get("all2all_backend") in ("naive", "allgather_reducescatter")
    if not slow or flags.get("nnodes", "1") == "1":
        flags.pop("all2all_backend", None)


def _speculation(flags: Flags) -> Iterator[str]:
    found, others = read_config(flags.pop("speculative_config", "{}"))
    flags |= found | flags
    if method_named(flags.get("speculative_model", "")):  # as older releases name a method
        flags.setdefault("speculative_method", flags.pop("speculative_model"))
    if others:
        yield f"Members of --speculative-config are not modelled: {', '.join(others[:8])}."
    if checkpoint := flags.get("speculative_model", ""):
        flags.setdefault("speculative_method", method_of_checkpoint(checkpoint))
    yield from settle_drafts("vLLM", flags)


SYNTAX = Syntax(
    engine="vllm",
    command=r"vllm(\.entrypoints\.cli\.main)? serve|vllm\.entrypoints\.[\w.]{0,40}api_server"
    r"|dynamo\.vllm|huggingfaceserver",
    image=r"vllm|llm-d-cuda|huggingface(server|$)",
    telltale=r"max_model_len|tensor_parallel_size|gpu_memory_utilization|max_num_(seqs|batched_tokens)",
    used=_USED,
    switches=_SWITCHES,
    lists=r"api_key|served_model_name|allowed_media_domains|ignore_patterns|collect_detailed_traces",
    harmless=_HARMLESS,
    log_hint=r"args: [{N]|LLM engine \(|Chunked prefill is|scheduling (is|will)|KV cache [sm]"
    r"|Maximum concurrency|blocks: ",
    after=_after,
    interpret=_interpret,
    pool_flags=("kv_transfer_config",),
    before_pools=_host_cache,
    roles={"kv_producer": "prefill", "kv_consumer": "decode"},
)
