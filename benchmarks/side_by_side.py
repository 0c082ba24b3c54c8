"""Whole-process CPU time and peak memory of servecast and of NVIDIA's AISimulate, on the same work.

    python -m venv RIVAL && RIVAL/bin/pip install aisimulate==VERSION
    python -m benchmarks.side_by_side --aisimulate RIVAL/bin/aisimulate [--week] [--only TEXT]

docs/speed.md names the version. Without --aisimulate, only servecast runs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from planner.trace.read import read_trace
from planner.trace.shape import scale_rate
from planner.trace.trace import NS, Trace

SERVECAST = str(Path(sys.executable).with_name("servecast"))
ENGINE = "--gpu h100 --max-num-seqs 256 --max-num-batched-tokens 2048"
FASTER = "--rate-scale 125"
ROUNDS = 3  # the first warms up
WEEK_S = 7 * 24 * 3600
RIVAL_CONFIG = """\
traffic:
  source: {{type: trace, paths: [{trace}], format: mooncake}}
  load: {{type: trace_timestamps}}
engine:
  mode: aggregated
  model: {model}
  hardware: h100_sxm
  backend: vllm
  workers:
    aggregated:
      parallelism: {{replicas: 8, {layout}}}
      scheduler: {{max_batched_tokens: 2048, max_sequences: 256}}
"""

Command = tuple[object, ...]


@dataclass(frozen=True)
class Model:
    """As each tool names it and its layout."""

    ours: str
    theirs: str
    layout: str


DENSE = Model("--model llama-3.1-8b", "meta-llama/Meta-Llama-3.1-8B", "tensor: 1")
EXPERTS = Model(
    "--model qwen3-30b-a3b --tp 2 --enable-expert-parallel",
    "Qwen/Qwen3-30B-A3B",
    "tensor: 2, moe_tensor: 1, moe_expert: 2",
)


@dataclass(frozen=True)
class Row:
    work: str
    ours: Command
    theirs: Command = ()
    scale: int = 1  # how many times more requests ours serves


@dataclass(frozen=True, order=True)
class Usage:
    cpu_s: float
    peak_mib: float

    def __str__(self) -> str:
        return f"{self.cpu_s:,.2f} s, {self.peak_mib:,.0f} MiB"


def measure(command: Command, folder: Path) -> Usage:
    """A launcher starts it, as a child's peak includes its parent's."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "SERVECAST_DB": "absent.db"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    launcher = (
        "import resource, subprocess, sys\n"
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)\n"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN)\n"
        "print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)"
    )
    words = [sys.executable, "-c", launcher, *map(str, command)]
    done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return Usage(*map(float, done.stdout.split()))


def tiled(trace: Trace, copies: int, path: Path, speed: float = 1) -> Path:
    """The trace again and again, end to end, as a native CSV file."""
    period = trace.span_s * (1 + 1 / len(trace))
    with path.open("wb") as file:
        for copy in range(copies):
            seconds = np.round((trace.arrival_ns / NS + copy * period) / speed, 6)
            lengths = {"prompt_tokens": trace.prompt_tokens, "output_tokens": trace.output_tokens}
            options = pyarrow.csv.WriteOptions(include_header=not copy)
            pyarrow.csv.write_csv(pa.table({"arrival_s": seconds, **lengths}), file, options)
    return path


def as_mooncake(native: Path) -> Path:
    """AISimulate reads only this format, and needs hashes; here no two requests share one."""
    trace, path, used = read_trace(native), native.with_suffix(".jsonl"), 0
    columns = (trace.arrival_ns / 1e6, trace.prompt_tokens, trace.output_tokens)
    with path.open("w") as file:
        for ms, prompt, output in zip(*(column.tolist() for column in columns), strict=True):
            ids = list(range(used, used := used - (-prompt // 512)))
            row = {"timestamp": ms, "input_length": prompt, "output_length": output}
            print(json.dumps(row | {"hash_ids": ids}), file=file)
    return path


def ours(trace: Path, flags: str = "--replicas 8", model: Model = DENSE) -> Command:
    return (SERVECAST, "replay", trace, *f"{model.ours} {ENGINE} {flags} --json".split())


def main(data: Path, rival: str | None, week: bool, only: str | None, folder: Path) -> None:
    def theirs(trace: Path, model: Model = DENSE) -> Command:
        config = folder / f"{trace.stem}-{Path(model.theirs).name}.yaml"
        config.write_text(RIVAL_CONFIG.format(trace=trace, model=model.theirs, layout=model.layout))
        return (rival, "predict", "-c", config, "--overwrite", "--output-dir", "out")

    azure = scale_rate(read_trace(data / "traces" / "azure2023_conv.csv"), 10)
    mooncake = data / "traces" / "mooncake_conversation.jsonl"
    hour, ten, hundred = (tiled(azure, n, folder / f"{n}.csv") for n in (1, 10, 100))
    their_ten, by_load = theirs(as_mooncake(ten)), "--router least-loaded --replicas"
    rows = [
        Row("--help", (SERVECAST, "--help")),
        Row("Azure hour at 10×", ours(hour), theirs(as_mooncake(hour))),
        Row(
            "Azure hour at 10×, with experts",
            ours(hour, model=EXPERTS),
            theirs(as_mooncake(hour), EXPERTS),
        ),
        Row("Tiled to 193,660", ours(ten), their_ten),
        Row("Tiled to 1.9 million, against their 193,660", ours(hundred), their_ten, scale=10),
        Row("The same, overloading one replica", ours(hundred, "--replicas 1")),
        Row("The same, least-loaded", ours(hundred, f"{by_load} 8")),
        Row("The same over 1,000, at 125× the rate", ours(hundred, f"{by_load} 1000 {FASTER}")),
        Row("Mooncake hour", ours(mooncake), theirs(mooncake)),
    ]
    if week:
        long = tiled(azure, 1400, folder / "week.csv", speed=1400 * azure.span_s / WEEK_S)
        rows.append(Row("27 million in a week, 64 replicas", ours(long, "--replicas 64")))

    rows = [row for row in rows if (only or "") in row.work]

    # Whole rounds, so that a slow spell of the machine does not fall on one command alone.
    commands = dict.fromkeys(c for row in rows for c in (row.ours, rival and row.theirs) if c)
    rounds = [{command: measure(command, folder) for command in commands} for _ in range(ROUNDS)]
    least = {command: min(usages[command] for usages in rounds) for command in commands}

    print(f"{'':<48}{'servecast':<24}AISimulate")
    for row in rows:
        usage, other = least[row.ours], least.get(row.theirs)
        ratio = f"{other}; {row.scale * other.cpu_s / usage.cpu_s:,.1f}× the CPU" if other else ""
        print(f"{row.work:<48}{usage!s:<24}{ratio}")
    if not only:
        cold = measure(("env", f"NUMBA_CACHE_DIR={folder / 'cache'}", *ours(hour)), folder)
        print(f"{'First run, compiling':<48}{cold}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--aisimulate", help="path of its command")
    parser.add_argument("--week", action="store_true", help="also replay 27 million requests")
    parser.add_argument("--only", metavar="TEXT", help="only the rows with this in their names")
    arguments = parser.parse_args()
    reference = Path(os.environ.get("SERVECAST_REFERENCE_DATA", "../shared/data")).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        main(reference, arguments.aisimulate, arguments.week, arguments.only, Path(scratch))
