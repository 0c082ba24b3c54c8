"""vLLM's launch line."""

import json
from collections.abc import Iterator

from planner.catalog.memory import GIB
from planner.deployment import Deployment, Pool
from planner.engines.engine import Launch, Settings
from planner.engines.hardware import all_to_all, in_one_link_domain, is_amd

_KV_TRANSFER = """--kv-transfer-config '{"kv_connector":"NixlConnector","kv_role":"ROLE"}'"""
_RPC_PORT = 13345


def _all2all_backend(pool: Deployment) -> str:
    if is_amd(pool.gpu):
        return "mori_low_latency" if pool.role == "decode" else "mori_high_throughput"
    # DeepEP's first version has either CUDA graphs or room for prompts, and not both.
    return "flashinfer_nvlink_one_sided" if in_one_link_domain(pool) else "deepep_v2"


def _both_connectors(gib: float) -> str:
    extra = "kv_connector_extra_config"
    host = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    connectors = [
        {"kv_connector": "NixlConnector", "kv_role": "kv_producer"},
        {**host, extra: {"cpu_bytes_to_use": round(gib * GIB)}},
    ]
    config = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    return json.dumps({**config, extra: {"connectors": connectors}}, separators=(",", ":"))


def _amend(pool: Deployment, stated: Settings) -> Settings:
    amended = dict(stated)
    if amended.pop("expert_parallel_size", None):
        amended["enable_expert_parallel"] = True
    if pool.role and (gib := amended.pop("kv_offloading_size", None)):
        # That flag would replace the connector between the pools.
        del amended["role"]
        amended["kv_transfer_config"] = _both_connectors(gib)
    if all_to_all(pool):
        amended["all2all_backend"] = _all2all_backend(pool)
    if pool.num_speculative_tokens:
        config = {"method": amended.pop("speculative_method")}
        if checkpoint := amended.pop("speculative_model", None):
            config["model"] = checkpoint
        config["num_speculative_tokens"] = amended.pop("num_speculative_tokens")
        amended["speculative_config"] = json.dumps(config, separators=(",", ":"))
    return amended


def _nodes(pool: Pool, head: str) -> Iterator[Settings]:
    """Only the first node takes requests."""
    count, ranks = pool.nodes_per_replica, pool.split.dp
    for node in range(count):
        stated: Settings = {"nnodes": count, "node_rank": node, "master_addr": head}
        if ranks % count == 0:  # no rank spans nodes
            local = ranks // count
            # A start rank of 0 would ask for a front end on every node.
            start = {"data_parallel_start_rank": node * local} if node else {}
            stated = {"data_parallel_size_local": local, **start}
            stated |= {"data_parallel_address": head, "data_parallel_rpc_port": _RPC_PORT}
        yield {**stated, "headless": True} if node else stated


def _remarks(pool: Deployment) -> Iterator[str]:
    if pool.draft_method == "ngram" and pool.async_scheduling:
        yield "it is asynchronous, as replayed, only with the method ngram_gpu"
    if all_to_all(pool) and _all2all_backend(pool) == "deepep_v2":
        yield "it needs DeepEP 2 installed"


LAUNCH = Launch(
    "vllm serve",
    same_flags=(
        *("pipeline_parallel_size", "enable_expert_parallel", "quantization", "kv_cache_dtype"),
        *("max_num_seqs", "max_num_batched_tokens", "max_model_len", "gpu_memory_utilization"),
        *("num_gpu_blocks_override", "block_size", "watermark", "long_prefill_token_threshold"),
        *("enable_chunked_prefill", "enable_prefix_caching", "async_scheduling"),
        *("scheduler_reserve_full_isl", "prefix_cache_retention_interval"),
        *("kv_cache_memory_bytes", "hf_overrides", "speculative_config", "all2all_backend"),
        *("nnodes", "node_rank", "master_addr", "headless", "data_parallel_size"),
        *("data_parallel_size_local", "data_parallel_start_rank", "data_parallel_address"),
        *("data_parallel_rpc_port", "kv_offloading_size", "kv_transfer_config"),
    ),
    phrases={
        "tp": "--tensor-parallel-size {}",
        ("scheduling_policy", "priority"): "--scheduling-policy priority",
        "kv_cache_tokens": "",  # read from its log, not set
        ("role", "prefill"): _KV_TRANSFER.replace("ROLE", "kv_producer"),
        ("role", "decode"): _KV_TRANSFER.replace("ROLE", "kv_consumer"),
    },
    since={
        "kv_offloading_size": (0, 12),
        "scheduler_reserve_full_isl": (0, 19),
        "watermark": (0, 24),
        "max_concurrent_requests": (0, 29),
        "prefix_cache_retention_interval": (0, 29),
    },
    proxy="a disaggregation proxy, such as vllm-router",
    amend=_amend,
    nodes=_nodes,
    remarks=_remarks,
)
