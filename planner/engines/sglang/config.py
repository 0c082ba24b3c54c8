"""SGLang's arguments and start-up log."""

import re
from collections.abc import Iterator
from functools import partial

from planner.catalog.memory import GIB
from planner.deployment import flag, parse_value
from planner.engines.sglang import SGLANG
from planner.engines.sglang.launch import BUDGET, DP_CONSERVATIVENESS, MAX_PREFILL_TOKENS
from planner.engines.speculation import settle_drafts
from planner.engines.syntax import Flags, Syntax, logged_members
from planner.errors import InputError

_SAME = (
    *("model", "quantization", "kv_cache_dtype", "mem_fraction_static", "max_queued_requests"),
    *("enable_mixed_chunk", "schedule_conservativeness"),
    # These are no settings of ours.
    *("config", "nnodes", "dtype", "max_prefill_tokens", "enable_dp_attention", "moe_a2a_backend"),
    *("enable_dp_lm_head", "moe_dense_tp_size", "moe_runner_backend", "disaggregation_mode"),
    "disaggregation_decode_enable_radix_cache",
    *("enable_hierarchical_cache", "hicache_size"),
    *("attn_dp_size", "enable_priority_scheduling", "schedule_low_priority_values_first"),
    *("speculative_algorithm", "speculative_num_draft_tokens", "speculative_eagle_topk"),
)
_USED = {
    **{name: name for name in _SAME},
    **{own[2:].replace("-", "_"): name for name, own in SGLANG.flags.items()},
    **dict.fromkeys(("dp_size", "data_parallel_size"), "dp_size"),
    **dict.fromkeys(("ep", "expert_parallel_size"), "expert_parallel_size"),
    "speculative_draft_model": "speculative_model",
    "enable_hicache": "enable_hierarchical_cache",
    "model_path": "model",
    "tensor_parallel_size": "tp",
    "pipeline_parallel_size": "pipeline_parallel_size",
    "attention_data_parallel_size": "attn_dp_size",
    "enable_ep_moe": "enable_expert_parallel",
}
_SWITCHES = (
    r"(enable|disable|trust|skip|return)_(?!hidden_states_mode).*|log_requests|grpc_mode|use_ray"
    r"|sleep_on_idle|show_time_cost|schedule_low_priority_values_first|log_schedule_decisions"
    r"|disaggregation_decode_enable_radix_cache"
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
    r"enable_(lora|lmcache|torch_compile|two_batch_overlap"
    r"|deterministic_inference)|disable_cuda_graph|cpu_offload_gb"
    r"|torchao_config|load_format|hicache_storage_backend"
)
_RESOLVED = {  # the scheduler's own line, once it has measured the memory
    "max_total_num_tokens": "kv_cache_tokens",
    "max_running_requests": "running_on_a_rank",
    "context_len": "max_model_len",
}
_LACKS_ARGUMENTS = "log_lacks_arguments"
_RESOLVED_ALREADY = "logged_once_resolved"
_POLICIES = {"fcfs": "fcfs", "lpm": "lpm"} | {
    theirs: ours for ours, theirs in SGLANG.values.items()
}


def _after(line: str, stated: Flags) -> Flags:
    """A restart begins afresh."""
    if start := re.search(r"server_args=(ServerArgs\(|\{)", line):
        members = SYNTAX.named(logged_members(line[start.end() :]))
        members.pop("config", None)  # its settings are among the others
        return {_RESOLVED_ALREADY: "True"} | {
            name: text
            for name, text in members.items()
            if text not in ("None", "null", "{}", "")
            and (name in _USED.values() or re.fullmatch(_NOTABLE, name))
        }
    members = logged_members(line[line.index("max_total_num_tokens=") :])
    resolved = {ours: members[name] for name, ours in _RESOLVED.items() if name in members}
    return (stated or {_LACKS_ARGUMENTS: "True"}) | resolved


def _take(flags: Flags, name: str, kind: type = int) -> int:
    return int(parse_value(f"SGLang's {name}", kind, flags.pop(name, "0")))


def _layout(flags: Flags) -> Iterator[str]:
    """Its --tp-size and its limits count all the ranks of DP attention."""
    logged, gpus = (
        flags.pop(_RESOLVED_ALREADY, None),
        parse_value("--tp-size", int, flags.get("tp", 1)),
    )
    backend, groups = flags.pop("moe_a2a_backend", "none"), _take(flags, "expert_parallel_size")
    if (backend != "none" and gpus > 1) or groups == gpus > 1:
        flags["enable_expert_parallel"] = "True"
    elif groups > 1:
        flags["expert_parallel_size"] = str(groups)
    if backend != "none" or flags.get("moe_runner_backend") == "auto" or logged:
        flags.pop("moe_runner_backend", None)  # it goes with the all-to-all
    copies, ranks = _take(flags, "dp_size"), _take(flags, "attn_dp_size")
    if _take(flags, "enable_dp_attention", bool) and ranks < 2:
        copies, ranks = 1, copies
    if copies > 1:  # whole servers behind its own router, even for a model with experts
        flags["replicas"] = str(copies)
    if ranks < 2:
        return
    if gpus % ranks:
        raise InputError(f"SGLang's --tp-size {gpus} does not divide among its {ranks} ranks.")
    flags |= {"tp": str(gpus // ranks), "data_parallel_size": str(ranks)}
    # Its log has the chunk size and the conservativeness of one rank already.
    for name in {"max_num_seqs", *(() if logged else (BUDGET,))} & flags.keys():
        if (total := parse_value(flag(name), int, flags[name])) > 0:
            flags[name] = str(max(1, total // ranks))
    if not logged and (text := flags.get("schedule_conservativeness")):
        given = parse_value("--schedule-conservativeness", float, text)
        flags["schedule_conservativeness"] = str(round(given * DP_CONSERVATIVENESS, 6))
    flags.pop("moe_dense_tp_size", None)
    if not _take(flags, "enable_dp_lm_head", bool):
        yield (
            "Without --enable-dp-lm-head, SGLang slices the output head over all the ranks. The "
            "replay gives each rank its own."
        )


def _speculation(flags: Flags) -> Iterator[str]:
    method, scored = (
        flags.pop("speculative_algorithm", ""),
        _take(flags, "speculative_num_draft_tokens"),
    )
    steps, breadth = _take(flags, "num_speculative_tokens"), _take(flags, "speculative_eagle_topk")
    if not method:
        return
    if method.upper() == "EAGLE" and "speculative_model" not in flags:
        method = "mtp"
    flags["speculative_method"] = method
    if steps and breadth < 2:  # a chain has as many drafts as steps
        flags["num_speculative_tokens"] = str(steps)
    elif scored > 1:
        flags["num_speculative_tokens"] = str(scored - 1)  # it counts the token that drafts follow
    if breadth > 1 and method.upper() != "NGRAM":
        yield "SGLang drafts a tree, which is replayed as a chain of as many tokens."
    yield from settle_drafts("SGLang", flags)


def _host_cache(flags: Flags) -> Iterator[str]:
    """Its size is in gigabytes for each GPU."""
    enabled, size = _take(flags, "enable_hierarchical_cache", bool), _take(flags, "hicache_size")
    if enabled and size > 0:
        tp, stages = (
            parse_value(flag(name), int, flags.get(name, "1"))
            for name in ("tp", "pipeline_parallel_size")
        )
        flags["kv_offloading_size"] = str(round(size * tp * stages * 1e9 / GIB, 3))
    elif enabled:
        yield (
            "SGLang's host cache is sized by --hicache-ratio, which is not read. It is replayed "
            "only with --kv-offloading-size: give that many times a rank's KV cache (by default 2)."
        )


def _interpret(flags: Flags) -> Iterator[str]:
    take = partial(_take, flags)
    yield from _layout(flags)
    yield from _host_cache(flags)
    if running := flags.pop("running_on_a_rank", None):
        flags["max_num_seqs"] = running
        flags["logged_size"] = flags["kv_cache_tokens"]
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
    yield from _speculation(flags)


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
    pool_flags=("disaggregation_mode", "disaggregation_decode_enable_radix_cache"),
    roles={"prefill": "prefill", "decode": "decode"},
    ranks_share_mlps=True,
)
