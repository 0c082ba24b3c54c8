"""Read and draw 1,000 coding-agent sessions, and fail if that costs too much.

python benchmarks/read_sessions.py

The sessions are made up in the shape of recorded ones: 35 turns that grow to 105,000 tokens.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from planner.trace.draw import SessionPool
from planner.trace.read import read_trace
from planner.trace.write import write_trace

SESSIONS, TURNS, RECORDED = 1000, 35, 80
BLOCK, TOOL_BLOCKS = 64, 190
MAX_CPU_S, MAX_GIB = 3, 1
TEXT_MB_PER_S = 100  # the allowance, on top, for files that spell out all 38 million ids


def turns(own_ids_from: int) -> Iterator[dict[str, Any]]:
    for turn in range(TURNS):
        blocks = 550 + 32 * turn
        ids = [*range(TOOL_BLOCKS), *range(own_ids_from, own_ids_from + blocks - TOOL_BLOCKS)]
        yield {"t": 20 * turn, "in": blocks * BLOCK, "out": 400, "hash_ids": ids}


def write_logs(folder: Path) -> None:
    requests = [turn | {"api_time": 8, "think_time": 12} for turn in turns(TOOL_BLOCKS)]
    line = json.dumps(
        {"block_size": BLOCK, "tool_tokens": TOOL_BLOCKS * BLOCK, "requests": requests}
    )
    (folder / "recorded.jsonl").write_text(f"{line}\n" * RECORDED)
    (folder / "weka.jsonl").write_text(f"{line}\n" * SESSIONS)
    write_trace(
        SessionPool(read_trace(folder / "recorded.jsonl")).whole(SESSIONS, 600),
        folder / "ranges.csv",
    )
    with (folder / "lists.jsonl").open("w") as file:
        for session in range(SESSIONS):
            for turn in turns(2000 * (session + 1)):
                row = {"arrival_s": session + turn["t"], "session_id": session, "think_s": 12}
                row |= {"prompt_tokens": turn["in"], "output_tokens": turn["out"]}
                print(json.dumps(row | {"hash_ids": turn["hash_ids"]}), file=file)


def measure(path: Path) -> None:
    start = time.process_time()
    trace = read_trace(path)
    if path.stem == "recorded":
        trace = SessionPool(trace).whole(SESSIONS, 600)
    cpu_s = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    gib = peak / (2**30 if sys.platform == "darwin" else 2**20)
    megabytes = path.stat().st_size / 1e6
    print(f"{path.name:15} {megabytes:4.0f} MB: {cpu_s:.1f} CPU-seconds, {gib:.2f} GiB")
    assert trace.prefixes
    blocks = TOOL_BLOCKS + SESSIONS * (550 + 32 * (TURNS - 1) - TOOL_BLOCKS)
    if (len(trace), trace.prefixes.ids.max() + 1) != (SESSIONS * TURNS, blocks):
        sys.exit("Misread")
    if cpu_s > (budget_s := MAX_CPU_S + megabytes / TEXT_MB_PER_S) or gib > MAX_GIB:
        sys.exit(f"Over the budget of {budget_s:.0f} CPU-seconds and {MAX_GIB} GiB")


def main() -> None:
    """Each step has a process of its own, so that its peak of memory is its own too."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, __file__, folder], check=True)
        runs = [
            subprocess.run([sys.executable, __file__, path])
            for path in sorted(Path(folder).iterdir())
        ]
    sys.exit(max(run.returncode for run in runs))


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    elif (given := Path(sys.argv[1])).is_dir():
        write_logs(given)
    else:
        measure(given)
