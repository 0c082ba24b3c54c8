"""Figures as short phrases, the same in every place that shows them."""

from collections.abc import Sequence
from typing import Literal, Self

from planner.deployment import Deployment
from planner.metrics.results import ProfileUsed, ReplaySummary, latencies
from planner.sizing.results.fleets import parallelism
from planner.trace.trace import Trace

Row = tuple[str, ...]

SOURCES = {
    "measured": "fitted to whole steps or served runs",
    "composed": "composed from measured kernels",
    "datasheet": "estimated from the datasheet, not measured",
}


class Marked(str):
    """A table cell that is coloured as good or bad news."""

    mark: str

    def __new__(cls, text: str, mark: Literal["met", "missed"]) -> Self:
        marked = super().__new__(cls, text)
        marked.mark = mark
        return marked


def ms(value: float | None, absent: str = "–") -> str:
    if value is None:
        return absent
    if value >= 10_000:
        return f"{value / 1000:,.1f} s"
    return f"{value:,.0f} ms" if value >= 100 else f"{value:.1f} ms"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def plain(value: object) -> str:
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def rests_on(guesses: Sequence[str]) -> str:
    """For the top of a result. The warnings say more, with remedies."""
    return f"Rests on {'a guess' if len(guesses) == 1 else 'guesses'}: {'; '.join(guesses)}."


def verdict(met: bool) -> Marked:
    return Marked("met", "met") if met else Marked("MISSED", "missed")


def speculation(drafts: int, acceptance_length: float) -> str:
    return f"{count(drafts, 'speculative token')} at an acceptance length of {acceptance_length:g}"


def latency_table(summary: ReplaySummary, corner: str) -> tuple[Row, list[Row]]:
    """Its header and rows."""
    rows = [(name.upper(), *map(ms, found.values())) for name, found in latencies(summary).items()]
    return (corner, *summary["ttft_ms"]), rows


def traffic(trace: Trace) -> str:
    rate = f", {len(trace) / trace.span_s:,.3g} per second" if trace.span_s else ""
    return f"{trace.format} trace: {count(len(trace), 'request')} in {trace.span_s:,.1f} s{rate}"


def fleet(deployment: Deployment) -> str:
    text = _pool(deployment)
    if model := deployment.model:
        weights = "16-bit" if model.quantization == "none" else model.quantization
        cache = ", fp8 KV cache" if model.kv_cache_dtype == "fp8" else ""
        text += f" of {model.name} ({weights}{cache})"
    text += f" at {parallelism(deployment.split)}, {deployment.scheduler}, {deployment.router}"
    if deployment.num_speculative_tokens and deployment.acceptance_length:
        text += f", {speculation(deployment.num_speculative_tokens, deployment.acceptance_length)}"
    if deployment.kv_offloading_size:
        text += f", {deployment.kv_offloading_size:g} GiB of offloading"
    pool = deployment.prefill_pool
    return f"{text}; prefill on {_pool(pool)} at {parallelism(pool.split)}" if pool else text


def _pool(deployment: Deployment) -> str:
    gpu, replicas = deployment.gpu.label if deployment.gpu else "GPU", deployment.replicas
    if rule := deployment.autoscale:
        fewest, most = (size * deployment.gpus_per_replica for size in (rule.min, rule.max))
        return f"{fewest:,} to {most:,} × {gpu}: {rule.min:,} to {count(rule.max, 'replica')}"
    return f"{replicas * deployment.gpus_per_replica:,} × {gpu}: {count(replicas, 'replica')}"


def step_costs(profile: ProfileUsed) -> str:
    if profile["source"] not in SOURCES:
        return "as given by --step-cost"
    engine = f" ({profile['engine']})" if profile["engine"] else ""
    return f"{profile['name']}: {SOURCES[profile['source']]}{engine}, ±{profile['band']:.0%}"


def prefix_hits(summary: ReplaySummary) -> str:
    text = f"{summary['prefix_hit_rate']:.1%} of prompt tokens"
    loaded = summary.get("offload_hit_rate")
    return f"{text}, which includes {loaded:.1%} loaded from host memory" if loaded else text


def autoscaler_facts(summary: ReplaySummary) -> list[tuple[str, str]]:
    use, replicas = summary["autoscaler"], summary["replica_count"]
    assert use
    return [
        ("Autoscaler", use["rule"].replace(",", ", ")),
        (
            "Replicas",
            f"{replicas['mean']:,.2f} paid for on average, {replicas['peak']:,} at the peak; "
            f"{use['started']:,} started, {use['removed']:,} removed",
        ),
        (
            "GPU-hours",
            f"{summary['gpu_hours']:,.2f}, of which {use['starting_gpu_hours']:,.2f} starting and "
            f"{use['draining_gpu_hours']:,.2f} draining; the longest drain took "
            f"{use['longest_drain_s']:,.0f} s",
        ),
    ]


def facts(summary: ReplaySummary) -> list[tuple[str, str]]:
    """What a replay's summary says besides latency."""
    requests, use = summary["requests"], summary["kv_use"]
    within = "within every limit" if summary["slo"] else "completed; no SLO given"
    memory, holder = "unlimited", "DP rank" if summary["layout"]["dp"] > 1 else "replica"
    if use:
        memory = (
            f"{summary['kv_capacity_tokens']:,} tokens per {holder}; "
            f"{use['mean']:.0%} used on average, {use['peak']:.0%} at peak"
        )
    memory += f"; {summary['kv_wasted_share']:.0%} of what is allocated is empty"
    batch = f"{summary['mean_batch_size']:,.1f} requests on average"
    batch += f"; slot use {summary['slot_use']:.1%}"
    if summary["padding_share"]:
        batch += f"; {summary['padding_share']:.1%} of computed tokens are padding"
    longest = f"stall between tokens {ms(summary['longest_stall_ms'])}"
    if summary["longest_wait_ms"] is not None:
        longest += f"; wait for admission {ms(summary['longest_wait_ms'])}"
    occasional = []
    if pool := summary["prefill_pool"]:
        busy = f"{pool['busy_share']:.0%} busy; its KV links {pool['link_use']:.0%} busy"
        occasional.append(("Prefill pool", busy))
    if summary.get("autoscaler"):
        occasional += autoscaler_facts(summary)
    if summary["retries"]:
        occasional.append(
            ("Retried", f"{count(summary['retries'], 'request')} of the lost replica")
        )
    return [
        ("Requests", ", ".join(f"{number:,} {fate}" for fate, number in requests.items())),
        (
            "Throughput",
            f"{summary['requests_per_s']:,.2f} requests/s, "
            f"{summary['output_tokens_per_s']:,.0f} output tokens/s",
        ),
        ("Goodput", f"{summary['goodput_per_s']:,.2f} requests/s {within}"),
        ("Longest", longest),
        ("Batch", batch),
        ("KV cache", memory),
        ("Prefix hits", prefix_hits(summary)),
        ("Preemptions", f"{summary['preemptions']:,}"),
        *occasional,
        ("Step costs", step_costs(summary["profile"])),
    ]


def _agent_figures(summary: ReplaySummary) -> dict[str, str]:
    found = {}
    if loaded := summary.get("offload_hit_rate"):
        found["Hits from the host"] = f"{loaded:.1%}"
    if sessions := summary.get("sessions"):
        if (seconds := sessions["duration_s"]["p90"]) is not None:
            found["Session p90"] = ms(1000 * seconds)
        if (given_up := sessions["throughput_given_up"]) is not None:
            found["Throughput given up"] = f"{given_up:.1%}"
    return found


def figures(summary: ReplaySummary) -> dict[str, str]:
    """One configuration's column in a comparison."""
    use = summary["kv_use"]
    return {
        "GPUs": f"{summary['gpus']:,}",
        "GPU-hours": f"{summary['gpu_hours']:,.2f}",
        "Completed": f"{summary['requests']['completed']:,}",
        "Rejected": f"{summary['requests']['rejected']:,}",
        **{
            f"{metric.upper()} {place}": ms(found[place])
            for metric, found in latencies(summary).items()
            for place in ("p50", "p99")
        },
        "Longest stall": ms(summary["longest_stall_ms"]),
        "Longest wait": ms(summary["longest_wait_ms"]),
        "Output tokens/s": f"{summary['output_tokens_per_s']:,.0f}",
        "Mean batch": f"{summary['mean_batch_size']:,.1f}",
        "Slot use": f"{summary['slot_use']:.1%}",
        "Padding": f"{summary['padding_share']:.1%}",
        "Mean KV use": f"{use['mean']:.1%}" if use else "–",
        "KV wasted": f"{summary['kv_wasted_share']:.1%}",
        "Prefix hits": f"{summary['prefix_hit_rate']:.1%}",
        "Preemptions": f"{summary['preemptions']:,}",
        **_agent_figures(summary),
        **{check["slo"]: verdict(check["met"]) for check in summary["slo"]},
    }
