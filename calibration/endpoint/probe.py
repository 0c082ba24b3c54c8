"""The load that calibrates a server: rounds of a growing batch, with prompts sent into it."""

import math
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from calibration.endpoint.batch import DecodeBatch, Queued, Spent, Step
from calibration.endpoint.client import Client, ServerError, Stream, now
from calibration.harness.records import OK
from calibration.harness.shapes import BatchShape, Requests
from calibration.steps.live import FIRST_TOKEN

SHORTEST = 16  # tokens in a prompt
SMALLEST_BUDGET = 64
MOST_OUTPUT_TOKENS = 2048
KV_SHARE = 0.8  # of the cache, so that nothing is preempted
GROWTH_TOKENS = 64  # that a decode may gain before the batch next grows
MOST_TOGETHER = 4  # prompts sent at once
GOLDEN = (5**0.5 - 1) / 2


@dataclass
class ServerLimits:
    sequences: int
    length: int  # of a prompt and its output
    kv_tokens: int
    tokens: int | None = None  # the engine's budget for a step
    chunk_cap: int | None = None  # --long-prefill-token-threshold
    queued_at: int | None = None  # the batch size at which the server last admitted no more

    @property
    def output_tokens(self) -> int:
        return min(MOST_OUTPUT_TOKENS, self.length // 3)

    @property
    def room(self) -> int:
        return int(KV_SHARE * self.kv_tokens)

    @property
    def longest_prompt(self) -> int:
        return min(self.length - self.output_tokens, self.room // 2)

    def chunk(self, decodes: int) -> int:
        """The most of one prompt that a step with these decodes computes."""
        free = (self.tokens or self.longest_prompt + 1) - decodes
        return max(1, min(free, self.chunk_cap or free))


async def find_token_budget(client: Client, limits: ServerLimits) -> int | None:
    """One more than the longest prompt that a step takes beside a decode. None if all fit."""
    if client.tokens_per_chunk > 1.5:
        raise ServerError(
            "The server streams several tokens in a chunk, which hides where it splits prompts. "
            "Give its --max-num-batched-tokens, or --from-vllm."
        )

    async def exceeds(budget: int) -> bool:
        votes: list[bool] = []
        while max(votes.count(True), votes.count(False)) < 2:
            async with client.session() as tasks:
                batch = DecodeBatch(client, tasks, limits.output_tokens)
                try:
                    await batch.grow(1, SHORTEST, SHORTEST)
                    await batch.decode()
                    votes.append(await batch.splits(budget - 1))
                except (Queued, Spent):
                    raise ServerError(
                        "The server did not start a second request beside the first, so it has "
                        "no batches to time. Check its --max-num-seqs, and that it is idle."
                    ) from None
        return votes[-1]

    fits, most = SMALLEST_BUDGET, limits.longest_prompt + 1
    while not await exceeds(over := min(2 * fits, most)):
        if over == most:
            return None
        fits = over
    middle = fits + 1  # most budgets are powers of two, which this settles at once
    while over - fits > 1:
        fits, over = (fits, middle) if await exceeds(middle) else (middle, over)
        middle = (fits + over) // 2
    return fits


async def run_round(
    client: Client, limits: ServerLimits, number: int, seconds: float, keep: Callable[[Step], None]
) -> None:
    """Lone prompts, then ever more decodes of one context, for about so many seconds."""
    draw, deadline = random.Random(number), now() + seconds
    # The shortest context comes first, as it allows the largest batch.
    context = _between(SHORTEST, limits.longest_prompt, (number * GOLDEN % 1) ** 0.7)
    async with client.session() as tasks:
        for most in (4 * SHORTEST, limits.chunk(0), limits.chunk(0)):
            tokens = _between(SHORTEST // 2, min(most, limits.longest_prompt), draw.random())
            stream = await client.complete(Stream(tokens, 1))
            shape = BatchShape((Requests(1, stream.prompt_tokens, 0),))
            keep(Step(shape, FIRST_TOKEN, 1e3 * (stream.times[0] - stream.sent)))

        batch, size = DecodeBatch(client, tasks, limits.output_tokens), 0
        try:
            with suppress(Spent):
                while (size := _next_size(batch, limits, context, draw)) > len(batch.decodes):
                    await batch.grow(size, context, limits.chunk(size))
                    keep(step := await batch.decode())
                    if step.status == OK and (prompts := _prompts(batch, limits, draw)):
                        for step in await batch.inject(prompts, limits.chunk(size)):
                            keep(step)
                    if now() > deadline:
                        break
        except Queued:
            running = max(2, sum(bool(stream.times) for stream in batch.decodes))
            if running == limits.queued_at:  # once may have been a hiccup
                limits.sequences = running
            limits.queued_at = running


def _between(low: int, high: int, share: float) -> int:
    return round(math.exp((1 - share) * math.log(min(low, high)) + share * math.log(high)))


def _next_size(batch: DecodeBatch, limits: ServerLimits, context: int, draw: random.Random) -> int:
    size = len(batch.decodes)
    wanted = max(size + 1, round(size * draw.uniform(1.3, 2.5)))
    # A prompt can join only while a seat is free, so the last seat is taken by itself.
    seats = min(limits.sequences, limits.chunk(0))
    fitting = (limits.room - batch.kv_tokens - size * GROWTH_TOKENS) // (context + GROWTH_TOKENS)
    most = seats - 1 if size < seats - 1 else seats
    return min(wanted, most, size + fitting)


def _prompts(batch: DecodeBatch, limits: ServerLimits, draw: random.Random) -> list[int]:
    """Attention is told from the token count by long prompts, and by several short ones."""
    size = len(batch.decodes)
    chunk, seats = limits.chunk(size), limits.sequences - size
    longest = min(limits.longest_prompt, limits.room - batch.kv_tokens)
    whole, kind = min(chunk, longest), draw.random()
    if not seats or whole < SHORTEST:
        return []
    if kind < 0.2 and longest > chunk and batch.client.tokens_per_chunk < 1.5:
        return [_between(chunk, longest, draw.random() ** 0.5)]
    if kind < 0.4:
        count = min(seats, MOST_TOGETHER)
        return [draw.randint(whole // 2, whole) // count] * count
    if kind < 0.7:
        return [draw.randint(2, whole)]
    return [_between(4, whole, draw.random())]
