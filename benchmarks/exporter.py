"""The metrics that vLLM or SGLang would export while serving some requests.

Names, labels, bucket edges and the moment at which each is counted follow the engines' own
collectors. It shares no code with the reader that it is used to check.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Series = tuple[dict[str, str], Floats]  # labels, and a value at each scrape; NaN for none

START = 1_789_376_400
VLLM_TTFT = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
VLLM_TPOT = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
VLLM_E2E = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960)
SGLANG_TTFT = (0.1, 0.2, 0.4, 0.6, 0.8, 1, 2, 4, 6, 8, 10, 20, 40, 60, 80, 100, 200, 400)
SGLANG_TOKENS = (
    *(100, 300, 500, 700, 1000, 1500, *range(2000, 10_000, 1000), *range(10_000, 30_000, 2500)),
    *(30_000, 35_000, 40_000, 60_000, 80_000, 100_000, 200_000, 300_000, 400_000, 600_000),
)


@dataclass(frozen=True)
class Served:
    """Times are seconds from the first scrape."""

    arrival: Floats
    first_token: Floats
    end: Floats
    prompt: Floats
    output: Floats
    cached: Floats

    def take(self, rows: Any) -> "Served":
        return Served(*(column[rows] for column in vars(self).values()))


def _running(times: Floats, amounts: Floats, scrapes: Floats) -> Floats:
    order = np.argsort(times)
    totals = np.append(0.0, np.cumsum(amounts[order]))
    return np.asarray(totals[np.searchsorted(times[order], scrapes, "right")])


def _histogram(
    name: str, edges: Sequence[float], times: Floats, values: Floats, scrapes: Floats
) -> Iterator[Series]:
    for edge in (*edges, np.inf):
        labels = {"__name__": f"{name}_bucket", "le": f"{edge:.1f}" if edge >= 10 else f"{edge}"}
        labels["le"] = labels["le"].replace("inf", "+Inf")
        yield labels, _running(times, (values <= edge).astype(float), scrapes)
    yield {"__name__": f"{name}_sum"}, _running(times, values, scrapes)
    yield {"__name__": f"{name}_count"}, _running(times, np.ones(len(values)), scrapes)


def vllm(served: Served, scrapes: Floats, max_model_len: int = 131_072) -> Iterator[Series]:
    edges = [m * 10**e for e in range(8) for m in (1, 2, 5) if m * 10**e <= max_model_len]
    first, end = served.first_token, served.end
    for name, bounds, times, values in (
        ("request_prompt_tokens", edges, end, served.prompt),
        ("request_generation_tokens", edges, end, served.output),
        ("time_to_first_token_seconds", VLLM_TTFT, first, first - served.arrival),
        (
            "request_time_per_output_token_seconds",
            VLLM_TPOT,
            end,
            (end - first) / np.maximum(served.output - 1, 1),
        ),
        ("e2e_request_latency_seconds", VLLM_E2E, end, end - served.arrival),
    ):
        yield from _histogram(f"vllm:{name}", bounds, times, values, scrapes)
    for name, times, amounts in (
        ("prompt_tokens", first, served.prompt),
        ("generation_tokens", (first + end) / 2, served.output),  # counted as they are made
        ("prefix_cache_queries", first, served.prompt),
        ("prefix_cache_hits", first, served.cached),
    ):
        yield {"__name__": f"vllm:{name}_total"}, _running(times, amounts, scrapes)
    for reason, odd in (("stop", 0), ("length", 1)):
        labels = {"__name__": "vllm:request_success_total", "finished_reason": reason}
        yield labels, _running(end, (served.output % 2 == odd) * 1.0, scrapes)


def sglang(served: Served, scrapes: Floats) -> Iterator[Series]:
    """A series exists only from the first request that it counts."""
    first, end = served.first_token, served.end
    series = [
        *_histogram("sglang:prompt_tokens_histogram", SGLANG_TOKENS, end, served.prompt, scrapes),
        *_histogram(
            "sglang:generation_tokens_histogram", SGLANG_TOKENS, end, served.output, scrapes
        ),
        *_histogram(
            "sglang:time_to_first_token_seconds",
            SGLANG_TTFT,
            first,
            first - served.arrival,
            scrapes,
        ),
    ]
    for name, amounts, labels in (
        ("num_requests", np.ones(len(end)), {"is_streaming": "true"}),
        ("prompt_tokens", served.prompt, {"is_streaming": "true"}),
        ("generation_tokens", served.output, {"is_streaming": "true"}),
        ("cached_tokens", served.cached, {"cache_source": "device"}),
    ):
        values = _running(end, amounts, scrapes)
        values[values == 0] = np.nan
        series.append(({"__name__": f"sglang:{name}_total", **labels}, values))
    yield from series


def of_pod(series: Iterator[Series], pod: str, model: str = "chat") -> list[Series]:
    target = {"instance": f"{pod}:8000", "job": "llm", "model_name": model}
    return [(labels | target, values) for labels, values in series]


def reply(series: Sequence[Series], scrapes: Floats) -> dict[str, Any]:
    """As /api/v1/query_range gives them."""
    result = []
    for labels, values in series:
        pairs = zip((START + scrapes).tolist(), values.tolist(), strict=True)
        if found := [[at, f"{value:.15g}"] for at, value in pairs if value == value]:
            result.append({"metric": labels, "values": found})
    return {"status": "success", "data": {"resultType": "matrix", "result": result}}
