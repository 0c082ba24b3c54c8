"""The search beside one without shortcuts: `python -m benchmarks.exhaustive [CASES] [FIRST_SEED]`.

Each case is a stretch of a real trace with a model, an engine and an SLO drawn at random. Every
design is replayed at each of its three largest sizes under the search's minimum. Exits with status
1 if one of those passes.
"""

import os
import random
import sys
from pathlib import Path
from unittest.mock import patch

from planner.cost.select import Costs
from planner.sizing import trial
from planner.sizing.question import Question
from planner.sizing.search import EPSILON, LOOKBACK, Search
from planner.sizing.space import build_space
from planner.sizing.trial import Conditions, Evaluator
from planner.trace.read import read_trace
from planner.trace.shape import scale_rate, window
from planner.trace.trace import Trace

FLEETS = [
    ("llama-3.1-8b", "h100"),
    ("llama-3.1-8b", "l40s"),
    ("qwen2.5-14b", "a100"),
    ("llama-3.1-70b", "h100"),
    ("mixtral-8x7b", "h100"),
]
# In units of a time to first token, and of a time for each token, that are drawn for the case.
SLOS = [
    "ttft.p99={first}ms tpot.p99={each}ms",
    "ttft.p90={first}ms itl.p99={stall}ms",
    "95%:ttft={first}ms,tpot={each}ms",
    "ttft.mean={first}ms tpot.mean={each}ms",
    "e2e.p90={whole}ms",
]


def draw(seed: int, azure: Trace, mooncake: Trace) -> tuple[Trace, Question]:
    dice = random.Random(seed)
    long_prompts, start = dice.random() < 0.3, dice.uniform(0, 2500)
    length = dice.choice([200, 200, 900])  # of a long one, the peak is replayed first
    trace = window(mooncake if long_prompts else azure, start, start + length)
    trace = scale_rate(trace, dice.uniform(0.5, 1.5) if long_prompts else dice.uniform(2, 8))
    first, each = dice.randint(300, 2000) * (10 if long_prompts else 1), dice.randint(20, 80)
    slo = dice.choice(SLOS).format(first=first, each=each, stall=2 * each, whole=first + 400 * each)
    model, gpu = dice.choice(FLEETS)
    settings = {
        "model": model,
        "gpu": gpu,
        "scheduler": dice.choice(["vllm", "vllm", "sglang", "trtllm"]),
        "router": dice.choice(["round-robin", "least-loaded"]),
    }
    return trace, Question(settings, slo.split())


def compare(trace: Trace, question: Question) -> tuple[int | None, int | None, int, int]:
    """The GPUs that each search finds, the replays of the first, and those of the check."""
    evaluator, central = Evaluator(trace, question.objectives()), Conditions()
    designs = build_space(trace, question, Costs()).designs
    search = Search(evaluator, designs, lambda trials: map(evaluator.run, trials))
    if not (found := search.cheapest(central)):
        return None, None, 0, 0
    taken, budget = len({each.to_completion() for each in search.tried}), found.gpus - EPSILON
    smaller = [t for n in range(LOOKBACK) for t in search.within(designs, central, budget, n)]
    with patch.object(trial, "SHORTEST_PEAK", len(trace)):
        evaluator = Evaluator(trace, question.objectives())
        plain = Search(evaluator, designs, lambda trials: map(evaluator.run, trials))
        best = plain.best_of(smaller) or found
    return found.gpus, best.gpus, taken, len(smaller)


def main(cases: int = 100, first: int = 0) -> None:
    folder = Path(os.environ.get("SERVECAST_REFERENCE_DATA", "../shared/data"), "traces")
    traces = [read_trace(folder / n) for n in ("azure2023_conv.csv", "mooncake_conversation.jsonl")]
    rows = []
    for seed in range(first, first + cases):
        trace, question = draw(seed, *traces)
        rows.append(row := compare(trace, question))
        print(seed, *question.words(), *row, "DIFFERS" * (row[0] != row[1]), flush=True)
    found, least, taken, every = zip(*(row for row in rows if row[0]), strict=True)
    same = sum(a == b for a, b in zip(found, least, strict=True))
    print(
        f"{same} of {len(found)} minimums agree, in {sum(taken):,} replays against {sum(every):,}"
    )
    sys.exit(same < len(found))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
