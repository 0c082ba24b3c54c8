"""The steps of a served run, to test a fit on batches that the grid never makes.

The simulator needs libraries that a GPU's host may lack, so this is continuous batching with
chunked prefill at its plainest: a growing crowd of clients, each sending chat-sized requests.
"""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

from calibration.harness.grid import Limits
from calibration.harness.shapes import BatchShape

STEPS, MOST_CLIENTS = 3000, 256
PROMPT_TOKENS, OUTPUT_TOKENS = 1000, 200  # medians, where the model's length allows
MIXED_FOR_EACH_DECODE = 3


@dataclass
class _Request:
    prompt: int
    length: int
    computed: int = 0


def replayed(limits: Limits) -> Iterator[BatchShape]:
    """Mostly mixed steps, in an order any prefix of which is spread over the run."""
    steps = list(_served(limits))
    random.Random(0).shuffle(steps)
    mixed = (step for step in map(BatchShape.of, steps) if 0 < step.decodes < step.sequences)
    decodes = (step for step in map(BatchShape.of, steps) if step.decodes == step.sequences)
    for group in zip(*[mixed] * MIXED_FOR_EACH_DECODE, decodes, strict=False):
        yield from group


def _served(limits: Limits) -> Iterator[list[tuple[int, int]]]:
    """For each step, each request's tokens and context."""
    draw, running = random.Random(0), list[_Request]()

    def tokens(median: int, share: float) -> int:
        usual = min(median, limits.length * share / 4)
        return max(2, round(min(draw.lognormvariate(math.log(usual), 0.8), limits.length * share)))

    for step in range(STEPS):
        clients = min(MOST_CLIENTS, limits.sequences) ** (step / STEPS)
        while len(running) < clients:
            prompt = tokens(PROMPT_TOKENS, 0.8)
            request = _Request(prompt, prompt + tokens(OUTPUT_TOKENS, 0.2))
            if sum(each.length for each in (*running, request)) > limits.kv_tokens:
                break
            running.append(request)
        budget, batch = limits.tokens, []
        for request in running:  # in order of arrival, which puts decodes first
            if chunk := min(max(1, request.prompt - request.computed), budget):
                batch.append((chunk, request.computed))
                request.computed += chunk
                budget -= chunk
        running = [request for request in running if request.computed < request.length]
        if batch:
            yield batch
