"""Turn the Azure and Mooncake hours into metrics, and plan from those and from the log.

python -m benchmarks.from_metrics DATA [SEEDS]

The metrics are those of the fleet that the log's plan recommends, as simulated. Every plan has
the same engine settings, so that only its traffic differs. It prints the table of docs/metrics.md.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import exporter
from planner.cost.select import Costs
from planner.replay import Replay, replay
from planner.sizing.design import design_of
from planner.sizing.question import Question
from planner.sizing.search import Search
from planner.sizing.trial import Conditions, Evaluator, Trial
from planner.trace.options import ReadOptions, Shape
from planner.trace.read import read_trace
from planner.trace.shape import reshape
from planner.trace.synthesis import BURSTY, resample
from planner.trace.trace import NS, Trace

FLEET = {"model": "llama-3.1-8b", "gpu": "h100", "tp": 1}
AZURE = Question(FLEET, ["ttft.p99=500ms", "tpot.p99=50ms"])
MOONCAKE = Question(FLEET, ["ttft.p99=10s", "tpot.p99=100ms"])
ROUTED = Question(FLEET | {"router": "approximate-prefix"}, MOONCAKE.slo)
CASES = {
    "Azure": ("azure2023_conv.csv", Shape(), AZURE),
    "Azure × 10": ("azure2023_conv.csv", Shape(rate_scale=10), AZURE),
    "Mooncake": ("mooncake_conversation.jsonl", Shape(), MOONCAKE),
    "Mooncake, routed by prefix": ("mooncake_conversation.jsonl", Shape(), ROUTED),
}


def size(trace: Trace, question: Question, guess: int) -> tuple[Trial, Trial, float]:
    """The minimum, the recommended fleet, and the multiple of the traffic that `guess` carries."""
    design = design_of(question.given(), question, Costs())
    evaluator = Evaluator(trace, question.objectives())
    search = Search(evaluator, [design], lambda trials: map(evaluator.run, trials))
    least = search.fewest(Trial(design, guess))
    assert least
    robust = search.fewest(Trial(design, least.replicas, Conditions(band_position=1.0)))
    return least, robust or least, search.load_limits(Trial(design, guess))[0] or 0


def served(result: Replay) -> exporter.Served:
    rows = result.requests
    times = (rows[name] / NS + 1e-3 for name in ("arrival", "first_token", "last_token"))
    counts = (rows["prompt"], result.generated, rows["cached"])
    return exporter.Served(*times, *(column.astype(float) for column in counts))


def inputs(requests: exporter.Served, pods: int) -> Iterator[tuple[str, bytes]]:
    for step in (15, 60):
        scrapes = np.arange(0.0, requests.end.max() + step, step)
        series = [
            each
            for pod in range(pods)
            for each in exporter.of_pod(
                exporter.vllm(requests.take(slice(pod, None, pods)), scrapes), f"pod-{pod}"
            )
        ]
        yield (
            f"vLLM's metrics, every {step} s",
            json.dumps(exporter.reply(series, scrapes)).encode(),
        )
    minute = (requests.arrival // 60).astype(int)
    amounts = (None, requests.prompt, requests.output, requests.cached)
    sums = np.array([np.bincount(minute, each) for each in amounts], int).T
    rows = (f"{exporter.START + 60 * n},{','.join(map(str, row))}\n" for n, row in enumerate(sums))
    header = "start_time,num_model_requests,input_tokens,output_tokens,input_cached_tokens\n"
    yield "Usage buckets of a minute", (header + "".join(rows)).encode()


def _span(values: list[float], form: str = "g") -> str:
    return "–".join(dict.fromkeys(f"{value:{form}}" for value in (min(values), max(values))))


def main(data: str, seeds: str = "3") -> None:
    print("| Hour | Planned from | Minimum | Recommended | Minimum in bursts | Holds to | Hits |")
    print("|---|---|---|---|---|---|---|")
    for name, (file, shape, question) in CASES.items():
        log = reshape(read_trace(Path(data, "traces", file)), shape)
        fleet = size(log, question, 2)[1]
        least, _, holds = size(log, question, fleet.replicas)
        requests = served(replay(log, fleet.deployment, fleet.design.cost))
        hits = requests.cached.sum() / requests.prompt.sum()
        print(f"| {name} | The log | {least.gpus} | {fleet.gpus} | | {holds:.2f}× | {hits:.1%} |")
        for label, saved in inputs(requests, fleet.replicas):
            found = []
            for seed in range(int(seeds)):
                trace = read_trace(saved, ReadOptions(seed=seed))
                least, robust, holds = size(trace, question, fleet.replicas)
                bursty = size(resample(trace, None, BURSTY), question, least.replicas)[0]
                again = served(replay(trace, fleet.deployment, fleet.design.cost))
                hits = again.cached.sum() / again.prompt.sum()
                found.append((least.gpus, robust.gpus, bursty.gpus, holds, hits))
            *counts, loads, shares = map(list, zip(*found, strict=True))
            cells = (
                *map(_span, counts),
                _span(loads, ".2f") + "×",
                _span([100 * x for x in shares], ".1f") + "%",
            )
            print(f"| | {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
