"""The engines' metrics and labels, as vLLM's and SGLang's own collectors declare them.

Names are given without the engine's prefix. Of several, the first that a server has is read.
"""

import re

# Collectors that allow no colon write an underscore, and Ray adds its own prefix.
PREFIX = "(?:ray_)?(?:vllm|sglang)[:_]"

# Histograms, each of which has the series _bucket, _sum and _count. Lengths count when one ends.
PROMPT = ("request_prompt_tokens", "prompt_tokens_histogram")
OUTPUT = ("request_generation_tokens", "generation_tokens_histogram")
LATENCIES = {
    "ttft": ("time_to_first_token_seconds",),
    "tpot": ("request_time_per_output_token_seconds",),
    "itl": ("inter_token_latency_seconds", "time_per_output_token_seconds"),  # both are by token
    "e2e": ("e2e_request_latency_seconds",),
}

# Counters.
PROMPT_TOKENS, OUTPUT_TOKENS = "prompt_tokens_total", "generation_tokens_total"
ENDED = ("request_success_total", "num_requests_total", "e2e_request_latency_seconds_count")
MADE_ON_FIRST_HIT = "cached_tokens_total"
REFUSED = "admission_rejections_total"
HITS = (  # and what they are a share of, which for an early vLLM is blocks
    ("prompt_tokens_cached_total", PROMPT_TOKENS),
    ("prefix_cache_hits_total", "prefix_cache_queries_total"),
    ("gpu_prefix_cache_hits_total", "gpu_prefix_cache_queries_total"),
    ("prefix_cache_hits_total", PROMPT_TOKENS),
    ("cached_tokens_total", PROMPT_TOKENS),
    ("cached_tokens_total", "prompt_tokens_histogram_sum"),
)

HISTOGRAMS = (*PROMPT, *OUTPUT, *(name for names in LATENCIES.values() for name in names))
READ = frozenset(
    {f"{name}_{part}" for name in HISTOGRAMS for part in ("bucket", "sum", "count")}
    | {OUTPUT_TOKENS, REFUSED, *ENDED, *(name for pair in HITS for name in pair)}
)

# Labels that divide one server's count, and those that say who scraped it.
PARTS = frozenset({"le", "finished_reason", "reason", "is_streaming", "cache_source", "priority"})
SCRAPERS = frozenset(
    {"job", "service", "endpoint", "container", "prometheus"}
    | {"replica", "prometheus_replica", "__replica__"}  # of a pair of Prometheus servers
)
ADDRESSES = ("pod", "instance")
PODS = ("pod", "pod_name", "kubernetes_pod_name", "k8s_pod_name")  # as scrape configs name it
PORTS = frozenset({"instance", "container", "endpoint"})  # tell a pod's targets apart
MODEL = "model_name"


def known(name: str) -> str | None:
    """The name without its prefix, if it is one that is read. A counter may have lost _total."""
    found = re.fullmatch(rf"{PREFIX}(\w+)", name)
    names = (found[1], f"{found[1]}_total") if found else ()
    return next((each for each in names if each in READ), None)


def pattern(names: frozenset[str] = READ) -> str:
    """For PromQL's `__name__=~`."""
    return f"{PREFIX}({'|'.join(sorted(names))})"
