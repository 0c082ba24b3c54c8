"""The simulator's requests per CPU-second: `python benchmarks/simulator.py [REFERENCE_DATA]`.

Each figure is the best of ten replays of a trace that is already in memory. Exits with status 1
if the first falls short of its goal.
"""

import os
import sys
import time
from pathlib import Path
from typing import Any

from planner.cost.select import Costs
from planner.engines import deploy
from planner.replay import replay
from planner.trace.read import read_trace
from planner.trace.shape import scale_rate
from planner.trace.trace import Trace

GOAL = 400_000


def speed(trace: Trace, fast_forward: bool = True, **settings: Any) -> float:
    deployment = deploy({"model": "llama-3.1-8b", "gpu": "h100", **settings})
    cost, times = Costs().of(deployment), []
    for _ in range(10):
        start = time.process_time()
        replay(trace, deployment, cost, fast_forward=fast_forward)
        times.append(time.process_time() - start)
    return len(trace) / min(times)


def main(data: Path) -> None:
    azure = scale_rate(read_trace(data / "traces" / "azure2023_conv.csv"), 10)
    mooncake = read_trace(data / "traces" / "mooncake_conversation.jsonl")
    speeds = {
        "Azure hour at 10×, 8 replicas, round-robin": speed(azure, replicas=8),
        "The same, least-loaded": speed(azure, replicas=8, router="least-loaded"),
        "The same, 1,000 replicas": speed(azure, replicas=1000, router="least-loaded"),
        "Azure hour at 10×, 1 replica (overloaded)": speed(azure),
        "Mooncake hour, 8 replicas, prefix caching": speed(mooncake, replicas=8),
    }
    for work, rate in speeds.items():
        print(f"{work:<45}{rate:>10,.0f} requests per CPU-second")
    fleets: dict[str, dict[str, Any]] = {
        "SGLang": {"scheduler": "sglang", "replicas": 8},
        "Speculation": {"num_speculative_tokens": 3, "acceptance_length": 2.4, "replicas": 8},
        "Two stages": {"pipeline_parallel_size": 2, "replicas": 4},
        "Two pools": {"prefill_replicas": 4, "replicas": 4},
        "Sliding windows": {"model": "gpt-oss-20b", "replicas": 8},
    }
    for work, settings in fleets.items():
        quick, stepped = (speed(azure, on, **settings) for on in (True, False))
        print(f"{work:<45}{quick:>10,.0f}, or {stepped:,.0f} without fast-forwarding")
    if next(iter(speeds.values())) < GOAL:
        sys.exit(f"The first figure is short of {GOAL:,}.")


if __name__ == "__main__":
    default = os.environ.get("SERVECAST_REFERENCE_DATA", "../shared/data")
    main(Path(sys.argv[1] if len(sys.argv) > 1 else default))
