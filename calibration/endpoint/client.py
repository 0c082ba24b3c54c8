"""Streamed completions of exact lengths, with the time at which each chunk arrived."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx
import numpy as np

from planner.errors import InputError

KEY_VARIABLE = "OPENAI_API_KEY"
ORDINARY_IDS = (1000, 20_000)  # in any common vocabulary, and clear of its special tokens
CONNECT_S = 10.0
KEEP_ALIVE_S = 2.0  # under uvicorn's 5 s, so that no request meets a closing connection
REMEDIES = {
    401: f"Set {KEY_VARIABLE} to a key that it accepts.",
    403: f"Set {KEY_VARIABLE} to a key that may use this model.",
    404: "Give the URL that /v1/completions is under, and check --served-model-name.",
    429: "It is limiting the rate. Lower --concurrency, or go round the gateway.",
}


class ServerError(InputError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def now() -> float:
    return asyncio.get_running_loop().time()


def token_ids(count: int, seed: Sequence[int] | None = None) -> list[int]:
    """Without a seed, no cache has seen them."""
    ids: list[int] = np.random.default_rng(seed).integers(*ORDINARY_IDS, count).tolist()
    return ids


@dataclass
class Stream:
    prompt_tokens: int  # by the server's count, once it has given one
    output_tokens: int  # asked for
    followed: bool = True  # or else left open and unread after its first token
    sent: float = 0.0
    times: list[float] = field(default_factory=list)  # of each chunk
    counts: list[float] = field(default_factory=list)  # output tokens up to each chunk
    done: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def generated(self) -> int:
        return round(self.counts[-1]) if self.counts else 0


class Client:
    """Talks to one server, directly: a proxy's delays would be taken for the engine's."""

    def __init__(self, url: str, stall_s: float) -> None:
        self.url, self.stall_s = _base(url), stall_s
        self.model = ""
        self.added_tokens = 0  # that the server puts before a prompt
        self.tokens_per_chunk = 1.0  # assumed of a chunk that carries no count
        self.stream_options = {"include_usage": True, "continuous_usage_stats": True}
        self.prompt_tokens_sent = 0
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds characters that no key has. Set it again.")
        self._trust = httpx.create_ssl_context()
        # One connection each: a shared pool takes time quadratic in its connections.
        self._idle: list[httpx.AsyncClient] = []
        self._open, self._heard = 0, 0.0

    @asynccontextmanager
    async def session(self) -> AsyncIterator[asyncio.TaskGroup]:
        """Tasks that end with the block. The first failure, or a stall, ends them all."""

        class Over(Exception): ...

        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._watch())
                yield tasks
                raise Over
        except ExceptionGroup as group:
            for error in group.exceptions:
                if not isinstance(error, Over):
                    raise error from None
        finally:
            while self._idle:
                await self._idle.pop().aclose()

    async def get(self, path: str) -> str:
        async with self._request("GET", path) as response:
            await response.aread()
            return response.text

    async def complete(self, stream: Stream, prompt: list[int] | None = None) -> Stream:
        """Fill `stream` as its chunks arrive."""
        prompt = prompt or token_ids(stream.prompt_tokens)
        body = {
            "model": self.model,
            "prompt": prompt[: max(1, len(prompt) - self.added_tokens)],
            "max_tokens": stream.output_tokens,
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
            "stream_options": self.stream_options,
        }
        self.prompt_tokens_sent += stream.prompt_tokens
        stream.sent, reason, total = now(), None, None
        async with self._request("POST", "/v1/completions", json=body) as response:
            if "text/event-stream" not in response.headers.get("content-type", ""):
                raise ServerError(f"{self.url} did not stream its reply. Go round any gateway.")
            async for line in response.aiter_lines():
                if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
                    finish, counted = self._take(stream, data)
                    reason, total = finish or reason, counted or total
                if stream.times and not stream.followed:
                    await asyncio.Future()
        if reason in (None, "abort", "error"):
            raise self._cut()
        if total is None:
            raise ServerError(
                f"{self.url} reports no token counts. It must honour stream_options.include_usage; "
                "go round any gateway that drops it."
            )
        if total < stream.output_tokens:
            raise ServerError(
                f"The server stopped after {total} of {stream.output_tokens} tokens. It ignores "
                "ignore_eos or caps outputs, so lengths cannot be set. Go round any gateway that "
                "drops that field."
            )
        stream.counts[-1], stream.done = total, True
        stream.changed.set()
        return stream

    def _take(self, stream: Stream, data: str) -> tuple[str | None, int | None]:
        """Record a chunk. Return why the stream ends and its tokens so far, if it says."""
        self._heard = now()
        try:
            chunk = json.loads(data)
            if chunk.get("error"):
                raise ServerError(f"The server failed mid-stream{self._said(data)}. Check its log.")
            usage, choices = chunk.get("usage") or {}, chunk.get("choices") or [{}]
            stream.prompt_tokens = int(usage.get("prompt_tokens") or stream.prompt_tokens)
            counted = int(usage["completion_tokens"]) if "completion_tokens" in usage else None
            reason, text = choices[0].get("finish_reason"), choices[0].get("text")
        except ServerError:
            raise
        except (ValueError, TypeError, AttributeError, LookupError):
            raise ServerError(f"{self.url} streams something other than completions.") from None
        # A last chunk may only say why the stream ends.
        if text is not None and (text or not reason or counted or not stream.counts):
            before = stream.counts[-1] if stream.counts else 0
            guess = before + self.tokens_per_chunk if before else 1
            if (count := guess if counted is None else counted) > before:
                stream.times.append(self._heard)
                stream.counts.append(count)
                stream.changed.set()
        return reason if stream.counts else None, counted

    @asynccontextmanager
    async def _request(self, method: str, path: str, **body: Any) -> AsyncIterator[httpx.Response]:
        http = self._idle.pop() if self._idle else self._connection()
        if not self._open:
            self._heard = now()
        self._open += 1
        try:
            async with http.stream(method, self.url + path, **body) as response:
                if not response.is_success:
                    await response.aread()
                    raise self._refusal(response, path)
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            cause = "it refuses connections" if "attempts failed" in str(error) else str(error)
            raise ServerError(
                f"Cannot connect to {self.url}: {cause or 'it does not answer'}. "
                "Check the URL, and that the server has started."
            ) from None
        except httpx.HTTPError:
            raise self._cut() from None
        finally:
            self._open -= 1
            self._idle.append(http)

    def _connection(self) -> httpx.AsyncClient:
        limits = httpx.Limits(keepalive_expiry=KEEP_ALIVE_S)
        return httpx.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            timeout=httpx.Timeout(None, connect=CONNECT_S),
            transport=httpx.AsyncHTTPTransport(verify=self._trust, limits=limits),
        )

    async def _watch(self) -> None:
        """One request may queue for long. A stall is silence on all of them."""
        while not (self._open and now() - self._heard > self.stall_s):
            await asyncio.sleep(self.stall_s / 10)
        raise ServerError(
            f"The server stalled: it sent nothing for {self.stall_s:.0f} s. Check its log."
        )

    def _cut(self) -> ServerError:
        return ServerError(
            "The server cut a reply short. Check its log, and the timeout of any gateway."
        )

    def _refusal(self, response: httpx.Response, path: str) -> ServerError:
        status = response.status_code
        other = "Check its log." if status >= 500 else "Check the URL and the engine flags."
        # What a server says of a key may hold part of it.
        said = "" if status in (401, 403) else self._said(response.text)
        answer = f"{status} {httpx.codes.get_reason_phrase(status)}{said}"
        return ServerError(
            f"{self.url}{path} answered {answer}. {REMEDIES.get(status, other)}", status
        )

    def _said(self, body: str) -> str:
        try:
            reply = json.loads(body)
            body = str(reply.get("error", reply)["message"])
        except (ValueError, TypeError, AttributeError, LookupError):
            pass
        words = " ".join((body.replace(self._key, "***") if self._key else body).split())
        return f": {words[:200]!r}" if words else ""


def _base(url: str) -> str:
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.userinfo or parsed.query:
        raise InputError(f"Give the URL without a password or query. A key goes in {KEY_VARIABLE}.")
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65_535:
        raise InputError("Cannot read the URL. Write it as http://HOST:8000 or https://HOST/v1.")
    base = str(parsed.copy_with(fragment=None)).rstrip("/")
    return base.removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
