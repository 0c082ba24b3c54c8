"""Whole-process CPU time and peak memory of servecast and of NVIDIA's AISimulate, on the same work.

    python -m venv RIVAL && RIVAL/bin/pip install aisimulate==VERSION
    python benchmarks/side_by_side.py --aisimulate RIVAL/bin/aisimulate [--week]

docs/speed.md names the version. Without --aisimulate, only servecast runs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from planner.trace.read import read_trace
from planner.trace.shape import scale_rate
from planner.trace.trace import NS, Trace

SERVECAST = str(Path(sys.executable).with_name("servecast"))
ENGINE = "--model llama-3.1-8b --gpu h100 --max-num-seqs 256 --max-num-batched-tokens 2048"
REPEATS = 3  # the first warms up
WEEK_S = 7 * 24 * 3600
RIVAL_CONFIG = """\
traffic:
  source: {{type: trace, paths: [{trace}], format: mooncake}}
  load: {{type: trace_timestamps}}
engine:
  mode: aggregated
  model: meta-llama/Meta-Llama-3.1-8B
  hardware: h100_sxm
  backend: vllm
  workers:
    aggregated:
      parallelism: {{replicas: 8, tensor: 1}}
      scheduler: {{max_batched_tokens: 2048, max_sequences: 256}}
"""


@dataclass(frozen=True, order=True)
class Usage:
    cpu_s: float
    peak_mib: float

    def __str__(self) -> str:
        return f"{self.cpu_s:,.2f} s, {self.peak_mib:,.0f} MiB"


def measure(command: Sequence[object], folder: Path, repeats: int, **changes: str) -> Usage:
    """The least of some runs. A launcher starts each, as a child's peak includes its parent's."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "SERVECAST_DB": "absent.db", **changes}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    launcher = (
        "import resource, subprocess, sys\n"
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)\n"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN)\n"
        "print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)"
    )
    usages = []
    for _ in range(repeats):
        words = [sys.executable, "-c", launcher, *map(str, command)]
        done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        usages.append(Usage(*map(float, done.stdout.split())))
    return min(usages)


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


def main(data: Path, rival: str | None, week: bool, folder: Path) -> None:
    def ours(trace: Path, flags: str = "--replicas 8", repeats: int = REPEATS, **env: str) -> Usage:
        command = [SERVECAST, "replay", trace, *ENGINE.split(), *flags.split(), "--json"]
        return measure(command, folder, repeats, **env)

    def theirs(trace: Path) -> Usage:
        (folder / "run.yaml").write_text(RIVAL_CONFIG.format(trace=trace))
        flags = ("predict", "-c", "run.yaml", "--overwrite", "--output-dir", "out")
        return measure([rival, *flags], folder, REPEATS)

    def show(work: str, usage: Usage, other: Usage | None = None, scale: int = 1) -> None:
        ratio = f"{other}; {scale * other.cpu_s / usage.cpu_s:,.1f}× the CPU" if other else ""
        print(f"{work:<52}{usage!s:<24}{ratio}", flush=True)

    azure = scale_rate(read_trace(data / "traces" / "azure2023_conv.csv"), 10)
    mooncake = data / "traces" / "mooncake_conversation.jsonl"
    hour, ten, hundred = (tiled(azure, n, folder / f"{n}.csv") for n in (1, 10, 100))

    print(f"{'':<52}{'servecast':<24}AISimulate")
    show("--help", measure([SERVECAST, "--help"], folder, REPEATS))
    show("First run, compiling", ours(hour, repeats=1, NUMBA_CACHE_DIR=str(folder / "cache")))
    show("Azure hour at 10×", ours(hour), theirs(as_mooncake(hour)) if rival else None)
    tiled_by_them = theirs(as_mooncake(ten)) if rival else None
    show("Tiled to 193,660", ours(ten), tiled_by_them)
    show("Mooncake hour", ours(mooncake), theirs(mooncake) if rival else None)
    show("Tiled to 1.9 million, against their 193,660", ours(hundred), tiled_by_them, scale=10)
    show("The same, overloading one replica", ours(hundred, "--replicas 1"))
    show("The same, least-loaded", ours(hundred, "--replicas 8 --router least-loaded"))
    wide = "--replicas 1000 --router least-loaded --rate-scale 125"
    show("The same over 1,000 replicas, at 125× the rate", ours(hundred, wide))
    if week:
        long = tiled(azure, 1400, folder / "week.csv", speed=1400 * azure.span_s / WEEK_S)
        show("27 million in a week, 64 replicas", ours(long, "--replicas 64", 1))
        show("The same at 10× the rate", ours(long, "--replicas 64 --rate-scale 10", 1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--aisimulate", help="path of its command")
    parser.add_argument("--week", action="store_true", help="also replay 27 million requests")
    arguments = parser.parse_args()
    reference = Path(os.environ.get("SERVECAST_REFERENCE_DATA", "../shared/data")).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        main(reference, arguments.aisimulate, arguments.week, Path(scratch))
