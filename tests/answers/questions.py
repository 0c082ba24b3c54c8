"""Replays across every scheduler, router and option, asked only through the command line.

`python -m tests.answers.questions > FILE`, with a release first on PYTHONPATH, records its answers.
"""

import contextlib
import hashlib
import io
import json
import random
import tempfile
from itertools import product
from pathlib import Path

from planner.cli.main import main

SCHEDULERS = ("vllm", "sglang", "trtllm", "tgi", "sarathi", "orca", "dynamic", "static")
ROUTERS = ("round-robin", "least-loaded", "random", "power-of-two", "prefix-aware")
OPTIONS = {
    "plain": "",
    "small-pool": "--kv-cache-tokens 1600",
    "synchronous": "--no-async-scheduling --kv-cache-tokens 1600",
    "asynchronous": "--async-scheduling --kv-allocation paged --kv-cache-tokens 1600",
    "limits": "--max-num-seqs 4 --max-num-batched-tokens 640",
    "chunks": "--enable-chunked-prefill --max-num-batched-tokens 96 --max-num-seqs 32",
    "chunk-cap": "--enable-chunked-prefill --long-prefill-token-threshold 48",
    "unchunked": "--no-enable-chunked-prefill --max-num-batched-tokens 700",
    "uncached": "--no-enable-prefix-caching --kv-cache-tokens 1600",
    "cached": "--enable-prefix-caching --kv-allocation paged --kv-cache-tokens 3200",
    "watermark": "--watermark 0.2 --no-scheduler-reserve-full-isl --kv-cache-tokens 1600",
    "reserved": "--kv-allocation max-model-len --kv-cache-tokens 3200",
    "swap": "--preemption-mode swap --kv-allocation paged --kv-cache-tokens 1600",
    "priority": "--scheduling-policy priority --kv-cache-tokens 1600",
    "shortest": "--scheduling-policy shortest-prompt --max-num-seqs 4",
    "fair": "--scheduling-policy fair-share --max-num-seqs 4",
    "samples": "--parallel-samples 3",
    "shedding": "--max-queued-requests 2 --max-concurrent-requests 7 --max-num-seqs 4",
    "timeouts": "--timeout-s 0.6 --max-num-seqs 6",
    "failure": "--fail-replica-at-s 0.9",
    "two-pools": "--prefill-replicas 2 --kv-link-gb-s 2",
    "padded": "--pad-prompts",
}
FRONT_END = {"frontend_ms": 3.0, "frontend_token_ms": 0.002, "frontend_sequence_ms": 0.05}
STEP = {
    "curve_tokens": [1, 64, 512],
    "curve_ms": [5.0, 5.5, 14.0],
    "sequence_ms": 0.01,
    "kv_token_ms": 0.00004,
    "pair_ms": 0.000002,
    "prefill_ms": 0.4,
    "host_ms": 1.0,
    "host_sequence_ms": 0.02,
    "graph_padding": True,
}
FIGURES = (
    *("requests", "ttft_ms", "tpot_ms", "itl_ms", "e2e_ms", "longest_wait_ms", "preemptions"),
    *("retries", "prefix_hit_rate", "mean_batch_size", "slot_use"),
    *("padding_share", "prefill_pool"),
)


def questions():
    """Every pair of a scheduler and an option, and so of a router and either."""
    for number, (option, scheduler) in enumerate(product(OPTIONS, SCHEDULERS)):
        yield scheduler, ROUTERS[number % len(ROUTERS)], option


def write_trace(path, shortest):
    rng, now = random.Random(1), 0.0
    lines = ["arrival_s,prompt_tokens,output_tokens,max_tokens,priority,tenant,hash_ids"]
    for number in range(120):
        now += rng.random() / 30
        prompt, output, family = (
            int(8 + 400 * rng.random()),
            max(shortest, int(1 + 90 * rng.random())),
            number % 7,
        )
        hashes = [100 * family + depth for depth in range(min(family, prompt // 32))]
        row = (
            f"{now:.6f}",
            prompt,
            output,
            output + number % 40,
            number % 3,
            "abc"[number % 5 % 3],
        )
        lines.append(",".join(map(str, row)) + f',"{hashes}"')
    path.write_text("\n".join(lines))


def answer(folder, scheduler, router, option, plain=()):
    """Digests of every request's times, of every step, and of the figures; or the exit status."""
    trace, profile, requests, steps = (folder / name for name in ("t.csv", "p.json", "r", "s"))
    # Release 1 let requests that never reach a decode pool take turns at its router.
    write_trace(trace, shortest=2 if option == "two-pools" else 1)
    # And it left the front end's delay out of timeouts, and of choosing the slowest sample.
    step = STEP if option in ("timeouts", "samples") else STEP | FRONT_END
    facts = {"name": "p", "source": "measured", "gpu": "h100", "engine": "", "band": 0.1}
    profile.write_text(json.dumps({"format": 1, **facts, "step": step}))
    flags = f"--scheduler {scheduler} --router {router} --replicas 3 {OPTIONS[option]}"
    flags += " --model llama-3.1-8b --max-model-len 512 --tokens-per-hash 32 --json"
    outputs = ("--profile", profile, "--requests-out", requests, "--steps-out", steps)
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(io.StringIO()):
        try:
            main(["replay", str(trace), *flags.split(), *map(str, outputs)])
        except SystemExit as stop:
            if stop.code:
                return {"status": stop.code}
    summary = json.loads(printed.getvalue(), parse_float=lambda text: float(f"{float(text):.7g}"))
    parts = [summary["attribution"][metric]["slowest"] for metric in ("ttft", "e2e")]
    texts = {
        "requests": requests.read_text(),
        "steps": steps.read_text(),
        "figures": json.dumps([summary[key] for key in FIGURES], sort_keys=True),
        "memory": json.dumps([summary["kv_use"]["mean"], summary["kv_wasted_share"]])
        if summary["kv_use"]
        else "",
        "parts": json.dumps([{name: ms for name, ms in part.items() if ms} for part in parts]),
    }
    digests = {name: hashlib.sha256(text.encode()).hexdigest()[:8] for name, text in texts.items()}
    return digests | {name: json.loads(texts[name]) for name in plain}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        answers = {" ".join(each): answer(Path(scratch), *each) for each in questions()}
    lines = (f"{json.dumps(name)}: {json.dumps(found)}" for name, found in answers.items())
    print("{\n" + ",\n".join(lines) + "\n}")
