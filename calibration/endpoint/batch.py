"""A batch of running decodes, and the engine's steps as they show in its streams.

Each step gives every running request a token, so the gaps in the oldest stream are step times.
A prompt sent meanwhile is computed in the steps that end with its first token.
"""

import asyncio
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from calibration.endpoint.client import Client, ServerError, Stream, now
from calibration.harness.records import OK
from calibration.harness.shapes import BatchShape, Requests
from calibration.steps.live import MISFIT, UNEVEN

FEWEST_GAPS, SHORTEST_WINDOW_S = 8, 0.25
WIDEST_SPREAD, MOST_SKEW = 0.5, 1.1  # of gaps: interquartile range and mean, over the median
# A first token comes at most this many decode steps after the other tokens of its step, or before.
LATE, EARLY = 0.7, 0.3
SLOW = 1.5  # a step that holds a whole token budget takes at least this many decode steps
ALWAYS_SLOW = 2000  # and so does one of this many tokens, on any hardware
# A request is queued if it has not started so many steps and seconds after its turn.
PATIENCE_STEPS, PATIENCE_S = 20, 1.0


class Spent(Exception):
    """The oldest decode has used up its tokens."""


class Queued(Exception):
    """The server admits no more requests."""


@dataclass(frozen=True)
class Step:
    shape: BatchShape
    status: str
    ms: float
    spread: float | None = None
    repeats: int = 1


class DecodeBatch:
    def __init__(self, client: Client, tasks: asyncio.TaskGroup, output_tokens: int) -> None:
        self.client, self.tasks, self.output_tokens = client, tasks, output_tokens
        self.decodes: list[Stream] = []
        self.leads: list[int] = []  # each one's cached tokens, less the clock's output
        self.decode_s = 0.0  # a step of these decodes alone, as last timed

    @property
    def clock(self) -> Stream:
        return self.decodes[0]

    @property
    def kv_tokens(self) -> int:
        return sum(lead + self.clock.generated for lead in self.leads)

    async def grow(self, size: int, context: int, chunk: int) -> None:
        """Of those added, only the last is followed: the first that the engine would preempt.

        Reading every stream of a large batch would take longer than a GPU's step.
        """
        numbers = range(len(self.decodes) + 1, size + 1)
        added = [self._send(Stream(context, self.output_tokens, n == size)) for n in numbers]
        self.decodes += added
        await self._started(added, chunk)
        await self._tick()
        self.leads += [s.prompt_tokens - round(self.clock.counts[self._gap_of(s)]) for s in added]

    async def decode(self) -> Step:
        """The mean of several steps, which evens out the jitter of their delivery."""
        await self._tick()
        clock, first = self.clock, len(self.clock.times) - 1
        while (
            len(clock.times) <= first + FEWEST_GAPS
            or now() < clock.times[first] + SHORTEST_WINDOW_S
        ):
            await self._tick()
        times, counts = np.array(clock.times[first:]), np.array(clock.counts[first:])
        steps = counts[-1] - counts[0]
        low, median, high = np.percentile(np.diff(times) / np.diff(counts), [25, 50, 75])
        self.decode_s, spread = float(median), float((high - low) / max(median, 1e-9))
        middle = first + len(times) // 2
        abreast = all(s.times[-1] >= clock.times[middle] for s in self.decodes if s.followed)
        mean = float((times[-1] - times[0]) / steps)
        even = abreast and spread <= WIDEST_SPREAD and mean <= MOST_SKEW * median
        return Step(self._shape(middle), OK if even else UNEVEN, 1e3 * mean, spread, round(steps))

    async def inject(self, prompts: Sequence[int], chunk: int) -> list[Step]:
        """Time one prompt of any length, or several that together fit in a `chunk`."""
        by_gap = defaultdict(list)
        for stream in await self._injected(prompts, chunk):
            by_gap[self._gap_of(stream)].append(stream)
        steps = []
        for last, streams in by_gap.items():
            pieces = [
                [
                    Requests(1, min(chunk, stream.prompt_tokens - done), done)
                    for stream in streams
                    if done < stream.prompt_tokens
                ]
                for done in range(0, max(stream.prompt_tokens for stream in streams), chunk)
            ]
            gaps = range(max(1, last + 1 - len(pieces)), last + 1)
            fits = len(gaps) == len(pieces) and all(self._in_step(s, last) for s in streams)
            fits &= all(self._slow(gap) and self._tokens(gap) == 1 for gap in gaps[:-1])
            fits &= len(gaps) == 1 or self._tokens(last) == 1
            fits &= gaps[0] - 1 in by_gap or not self._continues(gaps[0])
            steps += [
                Step(self._shape(gap, piece), OK if fits else MISFIT, self._ms(gap))
                for gap, piece in zip(gaps, pieces, strict=False)
            ]
        return steps

    async def splits(self, prompt: int) -> bool:
        """Whether the engine takes more than one step over so long a prompt."""
        (stream,) = await self._injected([prompt], chunk=32)
        gap = self._gap_of(stream)
        if prompt >= ALWAYS_SLOW and not (self._slow(gap) or self._slow(gap - 1)):
            raise ServerError(
                "The server splits prompts into steps too short to tell from decodes. "
                "Give its --max-num-batched-tokens, or --from-vllm."
            )
        return self._continues(gap)

    def _send(self, stream: Stream) -> Stream:
        self.tasks.create_task(self.client.complete(stream))
        return stream

    async def _injected(self, prompts: Sequence[int], chunk: int) -> list[Stream]:
        streams = [self._send(Stream(tokens, 1)) for tokens in prompts]
        await self._started(streams, chunk)
        await self._until(lambda: all(stream.done for stream in streams))
        return streams

    async def _tick(self) -> None:
        self.clock.changed.clear()
        if not self.clock.done:
            await self.clock.changed.wait()
        if self.clock.done:
            raise Spent

    async def _until(self, reached: Callable[[], bool]) -> None:
        await self._tick()
        while not reached():
            await self._tick()

    async def _started(self, streams: list[Stream], chunk: int) -> None:
        while waiting := [stream for stream in streams if not stream.times]:
            turn = self.clock.generated + max(s.prompt_tokens for s in waiting) / chunk
            deadline = now() + PATIENCE_S
            while not any(stream.times for stream in waiting):
                if self.clock.generated > turn + PATIENCE_STEPS and now() > deadline:
                    raise Queued
                await self._tick()

    def _gap_of(self, stream: Stream) -> int:
        """The chunk of the clock that covers the step of this stream's first token."""
        times = self.clock.times
        return min(bisect_left(times, stream.times[0] - LATE * self.decode_s), len(times) - 1)

    def _in_step(self, stream: Stream, gap: int) -> bool:
        ahead = self.clock.times[gap] - stream.times[0]
        return ahead <= (self._tokens(gap) - 1 + EARLY) * self.decode_s

    def _tokens(self, gap: int) -> int:
        return round(self.clock.counts[gap] - self.clock.counts[gap - 1])

    def _ms(self, gap: int) -> float:
        """The gap's one step that may hold a prompt. Any others in it only decode."""
        whole = self.clock.times[gap] - self.clock.times[gap - 1]
        return 1e3 * max(1e-6, whole - (self._tokens(gap) - 1) * self.decode_s)

    def _slow(self, gap: int) -> bool:
        return self._ms(gap) > SLOW * 1e3 * self.decode_s

    def _continues(self, gap: int) -> bool:
        """Whether the step before held a chunk too. It would be a full one, so no shorter."""
        before, own = (self._ms(g) - 1e3 * self.decode_s for g in (gap - 1, gap))
        return self._slow(gap - 1) and before > own / 2

    def _shape(self, gap: int, prefills: Sequence[Requests] = ()) -> BatchShape:
        contexts = Counter(lead + round(self.clock.counts[gap - 1]) for lead in self.leads)
        decodes = (Requests(number, 1, context) for context, number in sorted(contexts.items()))
        return BatchShape((*decodes, *prefills))
