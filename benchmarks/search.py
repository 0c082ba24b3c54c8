"""Searches beside release 1's, in one run: `python -m benchmarks.search [ROW ...]`.

Each figure is a whole process, run once with the simulator already compiled. Without names, all
rows but `week` run. Exits with status 1 if one misses its goal.
"""

import json
import math
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.beside_release import CHECKOUT, unpack_release
from benchmarks.side_by_side import SERVECAST, WEEK_S, Command, Usage, measure, ours, tiled
from planner.sizing.results.plan import CapacityPlan
from planner.trace.read import read_trace
from planner.trace.shape import scale_rate

AZURE, MOONCAKE = "azure2023_conv.csv", "mooncake_conversation.jsonl"
SMALL = "--model llama-3.1-8b --gpu h100 --slo ttft.p99=500ms --slo tpot.p99=50ms"
WEEK_SPEED_UP, WEEK_MIB = 1.5, 3 * 1024


@dataclass(frozen=True)
class Row:
    trace: str
    flags: str
    speed_up: float | None  # the goal; None where release 1 cannot plan it
    most_cpu_s: float = math.inf


ROWS = {
    "azure": Row(AZURE, f"{SMALL} --rate-scale 10", 2),
    "mooncake": Row(
        MOONCAKE, "--model llama-3.1-70b --gpu h100 --slo ttft.p99=10s --slo tpot.p99=100ms", 4
    ),
    "gpus": Row(
        AZURE,
        "--model llama-3.3-70b --copies 5 --search gpu=h100,h200,b200,a100,l40s "
        "--slo ttft.p99=1s --slo tpot.p99=50ms",
        4,
    ),
    "deepseek": Row(
        AZURE,
        "--model deepseek-r1 --gpu b200 --rate-scale 5 --search scheduler=vllm,sglang,trtllm "
        "--slo ttft.p99=3s --slo tpot.p99=50ms",
        None,
        60,
    ),
    "copies-8": Row(AZURE, f"{SMALL} --window 0:2m --copies 8", 0),
    "copies-80": Row(AZURE, f"{SMALL} --window 0:2m --copies 80", 0),
}


def using(tree: Path, command: Command, folder: Path) -> Usage:
    return measure(("env", f"PYTHONPATH={tree}", *command), folder)


def timed(
    trace: Path, flags: str, folder: Path, tree: Path = CHECKOUT
) -> tuple[Usage, CapacityPlan]:
    outputs = ("--db", f"{tree.name}.db", "--report", "plan.json")
    usage = using(tree, (SERVECAST, "plan", trace, *flags.split(), *outputs), folder)
    return usage, json.loads((folder / "plan.json").read_text())


def main(names: list[str], traces: Path, folder: Path) -> None:
    release, missed = unpack_release(folder), []

    def planned(tree: Path, row: Row) -> tuple[Usage, str]:
        usage, plan = timed(traces / row.trace, row.flags, folder, tree)
        fleet = f"{plan['minimum']['gpus']} {plan['minimum']['gpu']}"
        return usage, f"{usage}; {fleet} in {plan['search']['replays']:,} replays"

    for tree in (release, CHECKOUT):  # which compiles
        using(tree, ours(traces / AZURE), folder)
    print(f"{'':<12}{'Release 1':<50}This checkout", flush=True)
    for name in names:
        if name == "week":
            hour = scale_rate(read_trace(traces / AZURE), 10)
            week = tiled(hour, 1400, folder / "week.csv", speed=1400 * hour.span_s / WEEK_S)
            command = ours(week, "--replicas 64")
            then, now = (using(tree, command, folder) for tree in (release, CHECKOUT))
            before, after = str(then), str(now)
            met = then.cpu_s >= WEEK_SPEED_UP * now.cpu_s and now.peak_mib < WEEK_MIB
        else:
            row, before = ROWS[name], ""
            now, after = planned(CHECKOUT, row)
            met = now.cpu_s < row.most_cpu_s
            if row.speed_up is not None:
                then, before = planned(release, row)
                met = met and then.cpu_s >= row.speed_up * now.cpu_s
        print(f"{name:<12}{before:<50}{after}", flush=True)
        missed += [] if met else [name]
    if missed:
        sys.exit(f"Slower than its goal: {', '.join(missed)}")


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - {*ROWS, "week"}:
        sys.exit(f"No row {', '.join(unknown)}. There are {', '.join(ROWS)} and week.")
    reference = Path(os.environ.get("SERVECAST_REFERENCE_DATA", "../shared/data")).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:] or list(ROWS), reference / "traces", Path(scratch))
