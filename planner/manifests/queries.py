"""PromQL over each engine's metrics. Scraping labels every series with its `fleet` and `pool`."""

from collections.abc import Mapping
from dataclasses import dataclass

from planner.deployment import Deployment
from planner.manifests.fleet import Fleet, pool_name


@dataclass(frozen=True)
class Metrics:
    path: str
    counters: Mapping[str, str]  # of requests, and of prompt and output tokens
    histograms: Mapping[str, str]  # by an objective's metric
    # What a scaling rule's metric is the sum of. `@` stands for the labels.
    gauges: Mapping[str, tuple[str, ...]]
    once: str = ""  # labels that keep a gauge from being counted twice
    on_every_node: bool = False  # otherwise a replica's first node reports for all


_VLLM_WAITING = ("vllm:num_requests_waiting@",)
_SGLANG_WAITING = tuple(
    f"sglang:num_{queue}queue_reqs@" for queue in ("", "decode_prealloc_", "decode_transfer_")
)
METRICS = {
    "vllm": Metrics(
        "/metrics",
        {
            "requests": "vllm:request_success_total",
            "prompt tokens": "vllm:prompt_tokens_total",
            "output tokens": "vllm:generation_tokens_total",
        },
        {
            "ttft": "vllm:time_to_first_token_seconds",
            "tpot": "vllm:request_time_per_output_token_seconds",
            "itl": "vllm:inter_token_latency_seconds",
            "e2e": "vllm:e2e_request_latency_seconds",
        },
        {
            "requests": ("vllm:num_requests_running@", *_VLLM_WAITING),
            "waiting": _VLLM_WAITING,
            "kv": ("vllm:kv_cache_usage_perc@",),
        },
    ),
    "sglang": Metrics(
        "/metrics",
        {
            "requests": "sglang:num_requests_total",
            "prompt tokens": "sglang:prompt_tokens_total",
            "output tokens": "sglang:generation_tokens_total",
        },
        {
            "ttft": "sglang:time_to_first_token_seconds",
            "tpot": "sglang:request_time_per_output_token_seconds",
            "itl": "sglang:inter_token_latency_seconds",
            "e2e": "sglang:e2e_request_latency_seconds",
        },
        {
            "requests": ("sglang:num_running_reqs@", *_SGLANG_WAITING),
            "waiting": _SGLANG_WAITING,
            "kv": ("sglang:token_usage@",),
        },
        once=',pp_rank="0",priority=""',
        on_every_node=True,
    ),
    "trtllm": Metrics(
        "/prometheus/metrics",
        {"requests": "trtllm_request_success_total"},
        {
            "ttft": "trtllm_time_to_first_token_seconds",
            "tpot": "trtllm_time_per_output_token_seconds",
            "e2e": "trtllm_e2e_request_latency_seconds",
        },
        {  # It has no gauges of requests. By Little's law, these are their means.
            "requests": ("rate(trtllm_e2e_request_latency_seconds_sum@[1m])",),
            "waiting": ("rate(trtllm_request_queue_time_seconds_sum@[1m])",),
            "kv": ("trtllm_kv_cache_utilization@",),
        },
    ),
}


def labels(fleet: Fleet, pool: Deployment, more: str = "") -> str:
    return f'{{fleet="{fleet.name}",pool="{pool_name(pool)}"{more}}}'


def scaled_on(fleet: Fleet, metric: str) -> str:
    """The total over the main pool's replicas, which an autoscaler divides by its target."""
    main = fleet.deployment
    metrics = METRICS[main.scheduler]
    gauges = [each for each in metrics.gauges[metric] if main.role or "decode_" not in each]
    total = " + ".join(f"sum({each})" for each in gauges)
    total = total.replace("@", labels(fleet, main, metrics.once))
    ranks = 1 if main.scheduler == "trtllm" else main.split.dp  # each of which reports its share
    return f"{total} / {ranks}" if metric == "kv" and ranks > 1 else total
