"""What prefix caching and sessions cost: `python -m benchmarks.prefix_caching`.

Exits with status 1 if a replay of the Mooncake hour takes over half of release 1's CPU, or a
whole command over 10 CPU-seconds for 1,000 recorded sessions.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.beside_release import CHECKOUT, unpack_release
from benchmarks.side_by_side import SERVECAST, measure
from planner.trace.draw import SessionPool
from planner.trace.read import read_trace
from planner.trace.write import write_trace

MOST_OF_RELEASE, MOST_CPU_S, ROUNDS = 0.5, 10, 3
# Release 1 charged top-p as a sort, which would give it other steps to simulate.
TIMED = """
import pathlib, sys
from benchmarks.{module} import read_trace, speed
trace = read_trace(pathlib.Path(sys.argv[1]))
for router in sys.argv[2:]:
    print(len(trace) / speed(trace, replicas=8, router=router, top_p_sampling=False))
"""
ROUTERS = ("round-robin", "prefix-aware")
# The longest prompt has 879,000 tokens, and none may be spared the work by being rejected.
FLEET = "--model llama-3.1-8b --gpu b200 --replicas 32 --max-model-len 1M --closed-loop"
VARIANTS = (
    "--router session-affinity",
    "--router weighted-prefix --kv-offloading-size 200",
    "--router approximate-prefix --scheduler sglang",
    "--router session-affinity --model gpt-oss-120b",
)


def replay_cpu_s(tree: Path, module: str, trace: Path) -> list[float]:
    """For each router, with the trace in memory. A process imports from the folder it is in."""
    words = [sys.executable, "-c", TIMED.format(module=module), str(trace), *ROUTERS]
    return [float(line) for line in subprocess.check_output(words, cwd=tree).split()]


def mooncake_holds(trace: Path, folder: Path) -> bool:
    trees = {"engine": unpack_release(folder), "simulator": CHECKOUT}
    before, after = (replay_cpu_s(tree, module, trace) for module, tree in trees.items())
    for router, then, now in zip(ROUTERS, before, after, strict=True):
        print(f"Mooncake hour, {router}: {now:.3f} s, {now / then:.0%} of release 1's {then:.3f} s")
    return all(now <= MOST_OF_RELEASE * then for then, now in zip(before, after, strict=True))


def sessions_hold(recorded: Path, folder: Path) -> bool:
    drawn, path, times = SessionPool(read_trace(recorded)).whole(1000, 3600), "drawn.csv", []
    write_trace(drawn, folder / path)
    print(f"1,000 sessions: {len(drawn):,} requests, {drawn.prompt_tokens.sum():,} prompt tokens")
    for flags in VARIANTS:
        command = (SERVECAST, "replay", path, *FLEET.split(), *flags.split())
        usage = min(measure(command, folder) for _ in range(ROUNDS))
        print(f"{flags:<55}{usage}")
        times.append(usage.cpu_s)
    return max(times) < MOST_CPU_S


if __name__ == "__main__":
    data = Path(os.environ.get("SERVECAST_REFERENCE_DATA", "../shared/data")).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        held = [
            mooncake_holds(data / "traces" / "mooncake_conversation.jsonl", Path(scratch)),
            sessions_hold(data / "sessions" / "claude_code.jsonl.gz", Path(scratch)),
        ]
    if not all(held):
        sys.exit("A figure is over its limit.")
