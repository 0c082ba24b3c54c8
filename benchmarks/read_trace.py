"""Read a week of traffic in the Azure 2024 format, and fail if it costs too much.

python benchmarks/read_trace.py [ROWS]
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

ROWS = 27_000_000
MAX_CPU_S, MAX_GIB = 60, 3
START_US = 1_715_299_200 * 10**6  # 10 May 2024
MEAN_GAP_US = 7 * 86_400 * 10**6 / ROWS


def write_log(path: Path, rows: int) -> dict[str, int]:
    """Write the log, a little out of order as real ones are. Return its true totals."""
    random, clock = np.random.default_rng(0), START_US
    totals = {"requests": rows, "prompt_tokens": 0, "output_tokens": 0}
    with path.open("wb") as file:
        file.write(b"TIMESTAMP,ContextTokens,GeneratedTokens\n")
        for done in range(0, rows, 500_000):
            size = min(500_000, rows - done)
            times = clock + random.exponential(MEAN_GAP_US, size).astype(np.int64).cumsum()
            clock = int(times[-1])
            stamps = pa.array(times + random.integers(0, 50_000, size), pa.timestamp("us"))
            text = pc.replace_substring(stamps.cast(pa.string()), ".000000", "")
            prompt, output = (random.lognormal(mu, 0.9, size).astype(int) + 1 for mu in (7, 4.5))
            table = pa.table(
                [pc.binary_join_element_wise(text, "+00:00", ""), prompt, output], [*"abc"]
            )
            csv.write_csv(table, file, csv.WriteOptions(include_header=False, quoting_style="none"))
            totals["prompt_tokens"] += int(prompt.sum())
            totals["output_tokens"] += int(output.sum())
    return totals


def main(rows: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "week.csv")
        totals = write_log(path, rows)
        size = path.stat().st_size
        program = "from planner.cli.main import main; main()"
        command = [sys.executable, "-c", program, "trace", "inspect", str(path), "--json"]
        found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = usage.ru_utime + usage.ru_stime
    gib = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    print(f"{rows:,} rows, {size / 1e9:.2f} GB: {cpu_s:.1f} CPU-seconds, {gib:.2f} GiB at the peak")
    if wrong := [name for name, total in totals.items() if found[name] != total]:
        sys.exit(f"Misread: {', '.join(wrong)}")
    if cpu_s > MAX_CPU_S or gib > MAX_GIB:
        sys.exit(f"Over the budget of {MAX_CPU_S} CPU-seconds and {MAX_GIB} GiB")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else ROWS)
