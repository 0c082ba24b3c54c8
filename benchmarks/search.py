"""Plan the Azure hour at 10× with the default search, and fail if it costs too much.

python benchmarks/search.py AZURE_2023_CONVERSATION_TRACE
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from planner.sizing.results import CapacityPlan

MAX_CPU_S = 15
RUNS = 3
SERVECAST = [sys.executable, "-c", "from planner.cli.main import main; main()"]
QUESTION = (
    "--model llama-3.1-8b --gpu h100 --rate-scale 10 --slo ttft.p99=500ms --slo tpot.p99=50ms"
)


def timed(trace: str, question: str, database: Path) -> tuple[float, float, CapacityPlan]:
    """CPU and wall seconds of the whole command, from start-up to the saved plan."""
    command = [*SERVECAST, "plan", trace, *question.split(), "--db", str(database), "--json"]
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    after, wall_s = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter() - start
    if done.returncode:
        sys.exit(done.stderr)
    cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return cpu_s, wall_s, json.loads(done.stdout)


def main(trace: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        # The first run may have to compile the simulator, so the median counts.
        runs = [timed(trace, QUESTION, Path(folder, "plans.db")) for _ in range(RUNS)]
    cpu_s, wall_s, plan = sorted(runs, key=lambda run: run[0])[RUNS // 2]
    search, gpus = plan["search"], plan["minimum"]["gpus"]
    print(f"{gpus} GPUs, from {search['designs']} designs in {search['replays']} replays")
    print(f"{cpu_s:.1f} CPU-seconds, {wall_s:.1f} s on the clock (median of {RUNS})")
    if not plan["minimum"]["met"] or not plan["one_fewer"] or plan["one_fewer"]["met"]:
        sys.exit("The answer is not a minimum")
    if cpu_s > MAX_CPU_S:
        sys.exit(f"Over the budget of {MAX_CPU_S} CPU-seconds")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
