"""Sends a slice of a trace to a server at its own arrival times, and times the replies."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from calibration.endpoint.client import Client, ServerError, Stream, now, token_ids
from calibration.endpoint.server import Endpoint, disturbed, greet, settled
from planner.errors import InputError
from planner.trace.trace import NS, Trace

SENDING_SHARE = 0.8  # of the time budget; the rest is for the last requests to finish
LATE_S, LATE_SHARE = 0.01, 0.1  # lateness counts above both this time and this share of TTFT


@dataclass(frozen=True)
class Served:
    trace: Trace  # with the latencies of the requests that finished, and warnings
    failure: ServerError | None


def slice_of(trace: Trace, replicas: int, length_limit: int | None, seconds: float) -> Trace:
    """One replica's share of the trace's beginning."""
    notes, rows = [], np.arange(0, len(trace), replicas)
    if replicas > 1:
        notes.append(f"The server stands for one of {replicas} replicas, dealt requests in turn.")
    fits = trace.prompt_tokens[rows] + trace.output_tokens[rows] <= (length_limit or np.inf)
    if not fits.any():
        raise InputError(f"No request fits the server's {length_limit:,} tokens. Use shorter ones.")
    if not fits.all():
        notes.append(f"{(~fits).sum():,} requests are over {length_limit:,} tokens, and left out.")
    rows = rows[fits]
    arrival = trace.arrival_ns[rows] - trace.arrival_ns[rows[0]]
    in_time = arrival <= SENDING_SHARE * seconds * NS
    if not in_time.all():
        notes.append(
            f"The budget covers the first {in_time.sum():,} of {len(rows):,} requests. "
            "--busiest or --window chooses another stretch."
        )
    kept = trace.take(rows[in_time])
    return replace(kept, arrival_ns=arrival[in_time], warnings=(*trace.warnings, *notes))


async def send(
    client: Client,
    server: Endpoint,
    trace: Trace,
    concurrency: int,
    seconds: float,
    progress: Callable[[float], None],
) -> Served:
    """Latency counts from when a request was due, so a late client hides nothing."""
    deadline, salt = now() + seconds, secrets.randbits(32)
    async with client.session():
        await greet(client)
        before, sent = await settled(client, server), client.prompt_tokens_sent
    lengths = zip(trace.prompt_tokens.tolist(), trace.output_tokens.tolist(), strict=True)
    streams = [Stream(prompt, output) for prompt, output in lengths]
    seats, due = asyncio.Semaphore(concurrency), now() + trace.arrival_ns / NS
    failure, notes, capped = None, [], False

    async def serve(stream: Stream, prompt: list[int]) -> None:
        await client.complete(stream, prompt)
        seats.release()

    try:
        async with asyncio.timeout_at(deadline), client.session() as tasks:
            running = []
            for index, stream in enumerate(streams):
                prompt = _prompt(trace, index, salt)
                await asyncio.sleep(due[index] - now())
                capped |= seats.locked()
                await seats.acquire()
                running.append(tasks.create_task(serve(stream, prompt)))
                progress(index / len(streams))
            await asyncio.wait(running)
            if before and disturbed(
                before, await settled(client, server), client.prompt_tokens_sent - sent
            ):
                notes.append(
                    "The server had other traffic, so it was slower than it would be alone."
                )
    except TimeoutError:
        pass
    except ServerError as error:
        failure = error

    done = np.array([stream.done for stream in streams])
    if not done.any():
        raise failure or InputError("No request finished in time. Raise --budget.")
    times = np.array(
        [(s.sent, s.times[0], s.times[-1]) if s.done else (np.nan,) * 3 for s in streams]
    )
    late, ttft, e2e = 1e3 * (times.T - due)
    if not done.all():
        cause = "the server failed" if failure else "--budget ran out"
        notes.append(
            f"{(~done).sum():,} of {len(done):,} requests had not finished when {cause}. Both "
            "sides leave them out, so the figures flatter the server."
        )
    if (behind := late > np.maximum(1e3 * LATE_S, LATE_SHARE * ttft)).sum() > 0.02 * len(late):
        remedy = "Raise --concurrency." if capped else "Use a lower rate or an idler machine."
        notes.append(
            f"The client could not keep up: {behind.sum():,} requests left late, by up to "
            f"{np.nanmax(late):,.0f} ms, which counts in their latency. {remedy}"
        )
    timed = replace(trace, ttft_ms=ttft, e2e_ms=e2e, warnings=(*trace.warnings, *notes))
    return Served(timed, failure)


def _prompt(trace: Trace, index: int, salt: int) -> list[int]:
    """Shares what the trace says that it shares, and nothing with an earlier run."""
    length = int(trace.prompt_tokens[index])
    ids: list[int] = []
    if prefixes := trace.prefixes:
        for block in prefixes.ids[prefixes.offsets[index] : prefixes.offsets[index + 1]]:
            ids += token_ids(min(prefixes.tokens_per_hash, length - len(ids)), (salt, block))
    return ids + token_ids(length - len(ids))
