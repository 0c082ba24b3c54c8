"""Calibrate from real vLLM on a CPU, then predict bursty traces that the fit never saw.

    python -m benchmarks.live_vllm --vllm VENV/bin/vllm --out FOLDER

vLLM is no dependency of this project: install its CPU build in an environment of its own. It runs
on loopback, on one thread and one core, and the client on the others. This takes about 10 minutes.
Results in FOLDER are kept, so a second call runs only what is missing, and prints the table.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from calibration.serving.predict import predict
from calibration.serving.runs import runs_of_trace
from planner.engines.servers import read_server
from planner.store.costs import load_costs
from planner.trace.read import read_trace
from planner.trace.trace import NS, Trace
from planner.trace.write import write_trace

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# --max-num-seqs and --max-num-batched-tokens
CONFIGURATIONS = {"wide": (16, 256), "narrow": (4, 64)}
CALIBRATED = "wide"
LOADS = {"light": 0.5, "heavy": 1.5}  # requests per second
SECONDS, REPEATS = 24, 3
METRICS = {"ttft_mean_ms": "TTFT", "tpot_mean_ms": "TPOT"}
FLAGS = (
    *("--dtype", "bfloat16", "--enforce-eager", "--max-model-len", "2048", "--block-size", "32"),
    *("--kv-cache-memory-bytes", "536870912"),
)
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}


def bursty(rate: float, seed: int) -> Trace:
    """Gaps twice as variable as Poisson's, with log-normal lengths."""
    random, count = np.random.default_rng(seed), round(rate * SECONDS)
    gaps = random.gamma(0.25, size=count)
    arrival = (gaps.cumsum() - gaps[0]) / gaps[1:].sum() * SECONDS * NS
    prompt = random.lognormal(np.log(150), 0.7, count).clip(16, 1000)
    output = random.lognormal(np.log(20), 0.5, count).clip(4, 100)
    return Trace(arrival.astype(np.int64), prompt.astype(np.int32), output.astype(np.int32))


@contextmanager
def serving(
    vllm: str,
    core: int,
    seqs: int,
    tokens: int,
    log: Path,
    front_end: Sequence[int] = (),
    model: str = MODEL,
) -> Iterator[str]:
    """`front_end` holds other cores for the API server, which otherwise shares the engine's."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = (
        f"--host 127.0.0.1 --port {port} --max-num-seqs {seqs} --max-num-batched-tokens {tokens}"
    )
    command = ["taskset", "-c", str(core), vllm, "serve", model, *FLAGS, *flags.split()]
    with log.open("w") as output:
        server = subprocess.Popen(
            command, env=os.environ | ENVIRONMENT, stdout=output, stderr=output, process_group=0
        )
    try:
        url = f"http://127.0.0.1:{port}"
        while not _healthy(url):
            if server.poll() is not None:
                sys.exit(f"vLLM did not start. See {log}.")
            time.sleep(1)
        for thread in Path(f"/proc/{server.pid}/task").iterdir() if front_end else ():
            os.sched_setaffinity(int(thread.name), front_end)
        yield url
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def _healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.HTTPError:
        return False


def servecast(folder: Path, *words: object, engine_flags: Sequence[str] = ()) -> Any:
    program, database = Path(sys.executable).with_name("servecast"), folder / "servecast.db"
    command = [str(word) for word in (program, *words, "--db", database, "--json")]
    command += ["--", *engine_flags] if engine_flags else []
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def measure(vllm: str, core: int, folder: Path) -> None:
    """Calibration is spread between the repeats, since a shared machine's speed drifts."""
    for seed, (load, rate) in enumerate(LOADS.items()):
        write_trace(bursty(rate, seed), folder / f"{load}.csv")
    for name, limits in CONFIGURATIONS.items():
        if not (missing := [n for n in range(REPEATS) if not (folder / f"{name}-{n}").exists()]):
            continue
        with serving(vllm, core, *limits, log := folder / f"{name}.log") as url:
            for repeat in missing:
                if name == CALIBRATED:
                    flags = f"--model {MODEL} --gpu cpu --budget 50s --concurrency 16".split()
                    servecast(folder, "calibrate", "endpoint", url, *flags, "--yes")
                for load in LOADS:
                    servecast(
                        folder,
                        *("validate", folder / f"{load}.csv", "--endpoint", url, "--yes"),
                        *("--profile", newest_profile(folder), "--from-vllm", log),
                        *("--requests-out", folder / f"{name}-{load}-{repeat}.csv"),
                    )
                (folder / f"{name}-{repeat}").write_text(f"{os.getloadavg()[0]:.1f}")


def newest_profile(folder: Path) -> str:
    return str(servecast(folder, "calibrate", "list")["profiles"][0]["name"])


def report(folder: Path) -> None:
    """Spread is the range of the repeats over their mean."""
    print("| Load | Limits | Mean | Measured ms | Spread | Predicted ms | Error | Load average |")
    print("|---|---|---|---:|---:|---:|---:|---:|")
    costs = load_costs(newest_profile(folder), None, str(folder / "servecast.db"))
    means: dict[tuple[str, str, str], tuple[float, float]] = {}
    for load, name in product(LOADS, CONFIGURATIONS):
        settings = read_server(folder / f"{name}.log").settings
        logs = [read_trace(folder / f"{name}-{load}-{n}.csv") for n in range(REPEATS)]
        runs = [run for log in logs for run in runs_of_trace(log, settings, on_time=True)]
        predicted = predict(runs[0], costs.of)
        busy = sorted(float((folder / f"{name}-{n}").read_text()) for n in range(REPEATS))
        for metric, label in METRICS.items():
            repeats = np.array([run.measured[metric] for run in runs])
            measured, said = means[load, metric, name] = repeats.mean(), predicted[metric]
            print(
                f"| {load} | {name} | {label} | {measured:,.1f} | {np.ptp(repeats) / measured:.1%} "
                f"| {said:,.1f} | {said / measured - 1:+.1%} | {busy[0]} to {busy[-1]} |"
            )
    for load, metric in product(LOADS, METRICS):
        both = np.array([means[load, metric, name] for name in CONFIGURATIONS])
        truly, chosen = (list(CONFIGURATIONS)[best] for best in both.argmin(axis=0))
        print(f"Lower {METRICS[metric]} at {load} load: measured {truly}, predicted {chosen}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", required=True, help="the vllm program of its own environment")
    parser.add_argument("--out", required=True, type=Path)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    *others, core = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others or [core])
    measure(options.vllm, core, options.out)
    report(options.out)


if __name__ == "__main__":
    main()
