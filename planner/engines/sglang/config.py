"""SGLang's arguments and start-up log."""

import re
from collections.abc import Iterator

from planner.deployment import parse_value
from planner.engines.sglang import BUDGET, MAX_PREFILL_TOKENS, SGLANG
from planner.engines.syntax import Flags, Syntax, logged_members

_SAME = (
    *("model", "quantization", "kv_cache_dtype", "mem_fraction_static", "max_queued_requests"),
    *("enable_mixed_chunk", "schedule_conservativeness"),
    # These are no settings of ours.
    *("config", "nnodes", "dtype", "max_prefill_tokens", "ep_size", "enable_dp_attention"),
    *("attn_dp_size", "enable_priority_scheduling", "schedule_low_priority_values_first"),
    *("speculative_algorithm", "speculative_num_draft_tokens"),
)
_USED = {
    **{name: name for name in _SAME},
    **{own[2:].replace("-", "_"): name for name, own in SGLANG.flags.items()},
    **dict.fromkeys(("dp_size", "data_parallel_size"), "dp_size"),
    **dict.fromkeys(("ep", "expert_parallel_size"), "ep_size"),
    "model_path": "model",
    "tensor_parallel_size": "tp",
    "pipeline_parallel_size": "pipeline_parallel_size",
    "attention_data_parallel_size": "attn_dp_size",
    "enable_ep_moe": "enable_expert_parallel",
}
_SWITCHES = (
    r"(enable|disable|trust|skip|return)_(?!hidden_states_mode).*|log_requests|grpc_mode|use_ray"
    r"|sleep_on_idle|show_time_cost|schedule_low_priority_values_first|log_schedule_decisions"
)
_HARMLESS = (
    r"host|.*port|fastapi_root_path|(admin_)?api_key|ssl_.*|grpc_mode|served_model_name|revision"
    r"|tokenizer_(path|mode|backend|worker_num)|download_dir|load_format|model_loader_extra_config"
    r"|.*_template|default_chat_template_kwargs|.*_parser|tool_server|grammar_backend|random_seed"
    r"|log_.*|decode_log_interval|otlp_.*|bucket_.*|crash_dump_folder|kv_events_config|.*_timeout"
    r"|dist_init_addr|node_rank|base_gpu_id|use_ray|sleep_on_idle|show_time_cost|trust_.*"
    r"|skip_server_warmup|warmups|speculative_ngram_.*|enable_(.*metrics.*|trace|cache_report"
    r"|p2p_check|request_time_stats_logging|multimodal)"
)
# Its log lists every argument, changed or not. These others are off unless they are asked for.
_NOTABLE = (
    r"enable_(lora|hierarchical_cache|lmcache|torch_compile|two_batch_overlap"
    r"|deterministic_inference)|disable_cuda_graph|cpu_offload_gb|disaggregation_mode"
    r"|torchao_config|load_format"
)
_RESOLVED = {  # the scheduler's own line, once it has measured the memory
    "max_total_num_tokens": "kv_cache_tokens",
    "max_running_requests": "max_num_seqs",
    "context_len": "max_model_len",
}
_LACKS_ARGUMENTS = "log_lacks_arguments"
_POLICIES = {"fcfs": "fcfs", "lpm": "lpm"} | {
    theirs: ours for ours, theirs in SGLANG.values.items()
}


def _after(line: str, stated: Flags) -> Flags:
    """A restart begins afresh."""
    if start := re.search(r"server_args=(ServerArgs\(|\{)", line):
        members = SYNTAX.named(logged_members(line[start.end() :]))
        members.pop("config", None)  # its settings are among the others
        return {
            name: text
            for name, text in members.items()
            if text not in ("None", "null", "{}", "")
            and (name in _USED.values() or re.fullmatch(_NOTABLE, name))
        }
    members = logged_members(line[line.index("max_total_num_tokens=") :])
    resolved = {ours: members[name] for name, ours in _RESOLVED.items() if name in members}
    return (stated or {_LACKS_ARGUMENTS: "True"}) | resolved


def _interpret(flags: Flags) -> Iterator[str]:
    def take(name: str, kind: type = int) -> int:
        return int(parse_value(f"SGLang's {name}", kind, flags.pop(name, "0")))

    if flags.pop(_LACKS_ARGUMENTS, None):
        yield (
            "The log lacks SGLang's line of 'server_args', so --tp and others are taken at their "
            "defaults. Give the log from its beginning."
        )
    most_prefilled = take("max_prefill_tokens")
    if flags.get(BUDGET) == "-1":
        del flags[BUDGET]
        flags["enable_chunked_prefill"] = "False"
        if most_prefilled:
            flags[BUDGET] = str(most_prefilled)
    elif 0 < most_prefilled < parse_value(BUDGET, int, flags.get(BUDGET, MAX_PREFILL_TOKENS)):
        flags["max_prefill_tokens"] = str(most_prefilled)  # it binds, and so is named
    if policy := flags.pop("scheduling_policy", None):
        flags["scheduling_policy" if policy in _POLICIES else "schedule_policy"] = _POLICIES.get(
            policy, policy
        )
    lowest_first = take("schedule_low_priority_values_first", bool)
    if take("enable_priority_scheduling", bool):
        flags["scheduling_policy"] = "priority"
        if not lowest_first:
            yield "SGLang serves the highest priority first, but the replay serves the lowest."
    if (groups := take("ep_size")) > 1:
        flags["enable_expert_parallel"] = "True"
        if str(groups) != flags.get("tp"):
            yield "SGLang's --ep-size is not its --tp-size. It is replayed as if it were."
    ranks, attention_ranks = take("dp_size"), take("attn_dp_size")
    if take("enable_dp_attention", bool) or attention_ranks > 1:
        yield (
            "SGLang's data-parallel attention is not modelled. Its GPUs are replayed as one "
            "tensor-parallel replica, whose KV cache and speed may be far from yours."
        )
    elif ranks > 1:  # whole servers behind its own router, even for a model with experts
        flags["replicas"] = str(ranks)
    method, scored = flags.pop("speculative_algorithm", None), take("speculative_num_draft_tokens")
    if method and scored > 1:
        flags["num_speculative_tokens"] = str(scored - 1)  # it counts the token that drafts follow
        if method.upper() != "NGRAM":
            yield (
                f"SGLang drafts with {method[:40]!r}, which is replayed as n-gram drafting: the "
                "time and memory that drafting takes are not charged."
            )
    elif method:
        yield (
            "SGLang speculates, but its number of drafts is not stated. Give "
            "--num-speculative-tokens and --acceptance-length, or it is replayed without."
        )
    if not {"mem_fraction_static", "kv_cache_tokens"} & flags.keys():
        yield (
            "Without --mem-fraction-static, SGLang holds back several GiB more than is assumed "
            "here. Give its start-up log, or its max_total_num_tokens as --kv-cache-tokens."
        )


SYNTAX = Syntax(
    engine="sglang",
    command=r"sglang serve|sglang(_router)?\.launch_server|dynamo\.sglang",
    image=r"sglang",
    telltale=r"model_path|tp_size|mem_fraction_static|max_running_requests|chunked_prefill_size",
    used=_USED,
    switches=_SWITCHES,
    lists=r"bucket_.*|log_requests_target",
    harmless=_HARMLESS,
    log_hint=r"server_args=(ServerArgs\(|\{)|max_total_num_tokens=\d+, ",
    after=_after,
    interpret=_interpret,
)
