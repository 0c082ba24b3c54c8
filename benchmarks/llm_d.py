"""p90 TTFT of gpt-oss-120b on 16 H100s, beside llm-d's measurements, for docs/schedulers.md.

The traces, beside the reference data, rebuild the published loads with a tenant for each rate.
"""

import os
from pathlib import Path
from typing import Any

import planner

FLEET: dict[str, Any] = {"model": "gpt-oss-120b", "gpu": "h100", "replicas": 16, "block_size": 128}
LONG: dict[str, Any] = {"max_num_seqs": 512}
SHORT: dict[str, Any] = {"gpu_memory_utilization": 0.95}
# Seconds by requests a second, from llm-d/llm-d's guides.
RUNS = (
    ("long", "prefix-aware", LONG, {10: 0.56, 20: 1.04, 25: 10.71, 30: 26.17}),
    ("short", "prefix-aware", SHORT, {20: 0.088, 40: 0.079, 60: 0.094}),
    ("short", "random", SHORT, {20: 0.53, 40: 8.3, 60: 15.7}),
)


def p90_ttft_s(trace: Path, retention: int, **settings: Any) -> dict[int, float]:
    found = planner.predict(trace, prefix_cache_retention_interval=retention, **FLEET, **settings)
    by_tenant = found.requests.groupby("tenant")["ttft_ms"].quantile(0.9)
    return {int(name[1:]): ms / 1000 for name, ms in by_tenant.items() if name[1:].isdigit()}


def main(folder: Path) -> None:
    print("| Prefixes, router | Requests a second | Measured | Every block kept | vLLM 0.33 |")
    print("|---|--:|--:|--:|--:|")
    for length, router, settings, measured in RUNS:
        trace = folder / f"{length}-prefixes.csv"
        kept, sparse = (p90_ttft_s(trace, every, router=router, **settings) for every in (128, 0))
        for rate, seconds in measured.items():
            figures = " | ".join(f"{value:.3g}" for value in (seconds, kept[rate], sparse[rate]))
            print(f"| {length.title()}, `{router}` | {rate} | {figures} |")


if __name__ == "__main__":
    reference = Path(os.environ.get("SERVECAST_REFERENCE_DATA", "../shared/data"))
    main(reference.parent / "cases" / "reports" / "prefix-router-optimistic")
