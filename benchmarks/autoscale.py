"""Plan autoscaling for a day of 500,000 requests, and fail if it costs too much.

python -m benchmarks.autoscale SERVEGEN_10MIN_CSV
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.search import timed
from benchmarks.side_by_side import SERVECAST

MAX_CPU_S = 180
TRAFFIC = f"--service deepseek-r1 --duration 1d --rate {500_000 / 86_400}"
QUESTION = (
    "--model qwen2.5-14b --gpu l40s --slo ttft.p99=3s --slo tpot.p99=100ms --search autoscale "
    "--price 1.8 --reserved-price 1.1"
)


def main(curve: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        day = str(Path(folder, "day.csv"))
        generate = ["trace", "generate", "--load-curve", curve, *TRAFFIC.split(), "--out", day]
        subprocess.run([SERVECAST, *generate], check=True)
        warm_up = ["replay", day, "--window", "0:1m", "--step-cost", "base_ms=1"]  # may compile
        subprocess.run([SERVECAST, *warm_up], check=True, capture_output=True)
        usage, plan = timed(Path(day), QUESTION, Path(folder))
    found = plan["autoscaling"]
    if not (found and found["met"]):
        sys.exit("No rule was found")
    print(f"{found['rule']}: {found['gpu_hours']:.1f} of {found['fixed_gpu_hours']:.1f} GPU-hours")
    print(f"Reserve {found['reserved_gpus']} GPUs, and save {found['saving']:.0%}")
    print(f"{plan['search']['replays']} replays for the design, {found['replays']} for the rule")
    print(usage)
    if usage.cpu_s > MAX_CPU_S:
        sys.exit(f"Over the budget of {MAX_CPU_S} CPU-seconds")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
