"""Time vLLM's own steps on a CPU, then predict bursty traces that its server is sent.

    python -m benchmarks.vllm_steps --python VENV/bin/python --out FOLDER

The steps are timed with dummy weights and no server, and nothing is fitted to the traces. The
engine has one core to itself, and all else runs on the others. This takes about 4 minutes.
"""

import argparse
import os
from pathlib import Path

from benchmarks.live_vllm import (
    CALIBRATED,
    CONFIGURATIONS,
    ENVIRONMENT,
    FLAGS,
    LOADS,
    METRICS,
    MODEL,
    bursty,
    servecast,
    serving,
)
from planner.trace.write import write_trace

GREEDY = ("--override-generation-config", '{"temperature": 0}')  # as `validate --endpoint` asks


def calibrate(python: str, model: str, folder: Path, budget: str) -> str:
    seqs, tokens = CONFIGURATIONS[CALIBRATED]
    [profile] = servecast(
        folder,
        *("calibrate", "run", "--engine", "vllm", "--engine-python", python, "--model", model),
        *(
            "--max-num-seqs",
            seqs,
            "--max-num-batched-tokens",
            tokens,
            "--budget",
            budget,
            "--fresh",
        ),
        engine_flags=(*FLAGS, *GREEDY),
    )["profiles"]
    errors = ", ".join(f"{kind} {error:.1%}" for kind, error in profile["held_out_error"].items())
    print(f"{profile['provenance'][0]} Held-out error: {errors}. Load average {_load()}.\n")
    return str(profile["name"])


def _load() -> str:
    return f"{os.getloadavg()[0]:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="the interpreter of vLLM's environment")
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--budget", default="100s", help="of the calibration, with vLLM's start")
    parser.add_argument("--model", default=MODEL, help="or a folder that holds it")
    options = parser.parse_args()
    folder = options.out
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(ENVIRONMENT)
    *others, core = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [core])
    profile = calibrate(options.python, options.model, folder, options.budget)

    os.sched_setaffinity(0, others or [core])
    print("| Load | Mean | Measured ms | Predicted ms | Error | Load average |")
    print("|---|---|--:|--:|--:|--:|")
    vllm, log = str(Path(options.python).with_name("vllm")), folder / "server.log"
    with serving(vllm, core, *CONFIGURATIONS[CALIBRATED], log, others, options.model) as url:
        for seed, (load, rate) in enumerate(LOADS.items()):
            write_trace(bursty(rate, seed), trace := folder / f"{load}.csv")
            flags = "--endpoint", url, "--yes", "--profile", profile, "--from-vllm", log
            [run] = servecast(folder, "validate", trace, *flags)["runs"]
            for metric, label in METRICS.items():
                measured, said = run["measured"][metric], run["predicted"][metric]
                figures = f"{measured:,.1f} | {said:,.1f} | {said / measured - 1:+.1%}"
                print(f"| {load} | {label} | {figures} | {_load()} |", flush=True)


if __name__ == "__main__":
    main()
