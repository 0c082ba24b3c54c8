"""gpt-oss-120b on 16 H100s, beside llm-d's measurements, for docs/agents.md.

The traces, beside the reference data, rebuild the published loads with a tenant for each rate.
No term was fitted to these runs.
"""

import os
from pathlib import Path
from typing import Any

import pandas as pd

import planner

FLEET: dict[str, Any] = {"model": "gpt-oss-120b", "gpu": "h100", "replicas": 16, "block_size": 128}
LONG: dict[str, Any] = {"max_num_seqs": 512}
SHORT: dict[str, Any] = {"gpu_memory_utilization": 0.95}
# The report says only that the working set fits. This is as much as a node can commonly spare.
OFFLOADED: dict[str, Any] = LONG | {"kv_offloading_size": 200}
ROUTED = ("weighted-prefix", "prefix-aware", "approximate-prefix")
# Their vLLM version is not known, and 0.29 changed which blocks of a sliding window are cached.
RETENTION = {"Every block kept": 128, "vLLM 0.33": 0}

# Seconds by requests a second, from llm-d/llm-d's guides.
RATES = (5, 10, 15, 20, 25, 30)
ON_THE_GPU = {"p90 TTFT": (0.57, 0.56, 0.57, 1.04, 10.71, 26.17)}
WITH_A_HOST = {
    "Mean TTFT": (0.43, 0.37, 0.35, 0.32, 0.34, 0.33),
    "p90 TTFT": (0.56, 0.55, 0.55, 0.56, 0.57, 0.58),
    "Mean end-to-end": (1.80, 1.91, 2.17, 2.60, 3.46, 4.24),
}
RUNS = (
    ("No offloading", "long", LONG, ROUTED, RATES, ON_THE_GPU),
    ("Offloading", "long", OFFLOADED, ROUTED, RATES, WITH_A_HOST),
    ("Prefix routing", "short", SHORT, ROUTED, (20, 40, 60), {"p90 TTFT": (0.088, 0.079, 0.094)}),
    ("Random routing", "short", SHORT, ("random",), (20, 40, 60), {"p90 TTFT": (0.53, 8.3, 15.7)}),
)


def seconds_by_tenant(trace: Path, **settings: Any) -> pd.DataFrame:
    requests = planner.predict(trace, **FLEET, **settings).requests
    assert (requests["status"] == "completed").all()
    tenants = requests.groupby("tenant")
    columns = {
        "Mean TTFT": tenants["ttft_ms"].mean(),
        "p90 TTFT": tenants["ttft_ms"].quantile(0.9),
        "Mean end-to-end": tenants["e2e_ms"].mean(),
    }
    return pd.DataFrame(columns) / 1000


def show(*cells: object) -> None:
    words = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(words)} |")


def main(folder: Path) -> None:
    """Each run by rate under its own router, and then every router's mean absolute error."""
    errors: dict[str, list[str]] = {}
    for title, length, settings, routers, rates, measurements in RUNS:
        trace, tenants = folder / f"{length}-prefixes.csv", [f"r{rate:02}" for rate in rates]
        found = {
            (router, kept): seconds_by_tenant(
                trace, router=router, prefix_cache_retention_interval=every, **settings
            ).loc[tenants]
            for router in routers
            for kept, every in RETENTION.items()
        }
        print()
        show(f"{title}, requests a second", *rates)
        for metric, measured in measurements.items():
            show(f"**{metric}, measured**", *measured)
            for kept in RETENTION:
                show(kept, *found[routers[0], kept][metric])
            errors[f"{title}: {metric}"] = [
                ", ".join(
                    f"{(found[router, kept][metric] / list(measured) - 1).abs().mean():.0%}"
                    for kept in RETENTION
                )
                for router in routers
            ]
    print()
    for name, cells in errors.items():
        show(name, *cells)


if __name__ == "__main__":
    reference = Path(os.environ.get("SERVECAST_REFERENCE_DATA", "../shared/data"))
    main(reference.parent / "cases" / "reports" / "prefix-router-optimistic")
