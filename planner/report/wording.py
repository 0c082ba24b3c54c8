"""Figures as short phrases, the same in every place that shows them."""

from typing import Any

from planner.spec import Deployment
from planner.trace.trace import Trace

SOURCES = {
    "measured": "fitted to whole steps or served runs",
    "composed": "composed from measured kernels",
    "datasheet": "estimated from the datasheet, not measured",
}


def ms(value: float | None, absent: str = "–") -> str:
    if value is None:
        return absent
    if value >= 10_000:
        return f"{value / 1000:,.1f} s"
    return f"{value:,.0f} ms" if value >= 100 else f"{value:.1f} ms"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def traffic(trace: Trace) -> str:
    rate = f", {len(trace) / trace.span_s:,.3g} per second" if trace.span_s else ""
    return f"{trace.format} trace: {count(len(trace), 'request')} in {trace.span_s:,.1f} s{rate}"


def fleet(deployment: Deployment) -> str:
    gpu = deployment.gpu.label if deployment.gpu else "GPU"
    text = f"{deployment.gpus:,} × {gpu}: {count(deployment.replicas, 'replica')}"
    if model := deployment.model:
        weights = "16-bit" if model.quantization == "none" else model.quantization
        cache = ", fp8 KV cache" if model.kv_cache_dtype == "fp8" else ""
        text += f" of {model.name} ({weights}{cache})"
    return f"{text} at TP {deployment.tp}, {deployment.router}"


def step_costs(profile: dict[str, Any]) -> str:
    if profile["source"] not in SOURCES:
        return "as given by --step-cost"
    engine = f" ({profile['engine']})" if profile["engine"] else ""
    return f"{profile['name']}: {SOURCES[profile['source']]}{engine}, ±{profile['band']:.0%}"


def facts(summary: dict[str, Any]) -> list[tuple[str, str]]:
    """What a replay's summary says besides latency."""
    requests, use = summary["requests"], summary["kv_use"]
    within = "within every limit" if summary["slo"] else "completed; no SLO given"
    memory = "unlimited"
    if use:
        memory = (
            f"{summary['kv_capacity_tokens']:,} tokens per replica; "
            f"{use['mean']:.0%} used on average, {use['peak']:.0%} at peak"
        )
    return [
        ("Requests", ", ".join(f"{number:,} {fate}" for fate, number in requests.items())),
        (
            "Throughput",
            f"{summary['requests_per_s']:,.2f} requests/s, "
            f"{summary['output_tokens_per_s']:,.0f} output tokens/s",
        ),
        ("Goodput", f"{summary['goodput_per_s']:,.2f} requests/s {within}"),
        ("Batch", f"{summary['mean_batch_size']:,.1f} requests on average"),
        ("KV cache", memory),
        ("Prefix hits", f"{summary['prefix_hit_rate']:.1%} of prompt tokens"),
        ("Preemptions", f"{summary['preemptions']:,}"),
        ("Step costs", step_costs(summary["profile"])),
    ]
