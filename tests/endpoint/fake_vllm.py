"""A streaming server whose step cost is known, and a clock that skips the waiting."""

import asyncio
import json
import random
import selectors
import socket
from contextlib import suppress
from dataclasses import dataclass, field


def step_ms(batch):
    """The truth, for each request's tokens in the step and tokens before them."""
    tokens = sum(n for n, _ in batch)
    pairs = sum(n * (before + n / 2) for n, before in batch if n > 1)
    curve = 20 + 0.1 * tokens + 0.15 * max(0, tokens - 64)
    return curve + 0.3 * len(batch) + 0.002 * sum(before for _, before in batch) + 2e-4 * pairs


FRONTEND_MS = 7


@dataclass
class Request:
    prompt: list
    max_tokens: int
    tokens: asyncio.Queue
    computed: int = 0
    generated: int = 0
    gone: bool = False

    def abort(self):
        self.gone = True
        self.tokens.put_nowait(0)


@dataclass
class FakeVllm:
    cost: object = step_ms
    max_num_batched_tokens: int = 256
    max_num_seqs: int = 64
    max_model_len: int = 2048
    blocks: int = 1024
    overlap: bool = False  # async scheduling
    noise: float = 0.0
    tokens_per_chunk: int = 1
    strict: bool = False  # knows nothing of vLLM's own fields and pages, and adds a first token
    engines: int = 1
    remote_prefill_ms: float = 0.0  # per token, spent outside the engine
    key: str | None = None
    fault: str | int | None = None
    healthy_requests: int = 0  # before the fault sets in
    strangers_after_s: float | None = None
    stranger_gap_s: float = 0.5
    sglang: bool = False  # its metrics, whose gauge of running requests has gone stale
    pages: dict = field(default_factory=dict)  # another engine's, by path
    # What it saw.
    prompts: list = field(default_factory=list)
    arrivals: list = field(default_factory=list)
    prompt_tokens: int = 0
    most_at_once: int = 0
    most_kv_tokens: int = 0
    busy_until: float = 0.0

    def __post_init__(self):
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.socket.getsockname()[1]}"
        self.random = random.Random(0)

    async def serving(self, work):
        self.queue, self.woken = [], asyncio.Event()
        server = await asyncio.start_server(self.connection, sock=self.socket.dup())
        tasks = [asyncio.create_task(job) for job in (self.engine(), self.strangers())]
        try:
            return await work
        finally:
            server.close()
            for task in tasks:
                task.cancel()

    async def engine(self):
        while True:
            self.queue = [r for r in self.queue if not r.gone and r.generated < r.max_tokens]
            if not self.queue:
                self.woken.clear()
                await self.woken.wait()
                self.known = list(self.queue)
            # With async scheduling, a batch was chosen when the step before it began.
            visible = [r for r in self.queue if not self.overlap or any(r is k for k in self.known)]
            self.known, budget, batch = list(self.queue), self.max_num_batched_tokens, []
            for request in visible[: self.max_num_seqs]:
                wanted = len(request.prompt) + request.generated - request.computed
                if n := min(wanted, budget):
                    batch.append((request, n))
                    budget -= n
            if not batch:
                continue
            ms = self.cost([(n, request.computed) for request, n in batch])
            await asyncio.sleep(ms / 1e3 * self.random.lognormvariate(0, self.noise))
            self.busy_until = asyncio.get_running_loop().time()
            self.most_kv_tokens = max(self.most_kv_tokens, sum(r.computed for r in self.queue))
            for request, n in batch:
                request.computed += n
                if request.computed >= len(request.prompt):
                    self.prompt_tokens += 0 if request.generated else len(request.prompt)
                    request.generated += 1
                    request.tokens.put_nowait(request.generated)

    async def strangers(self):
        if self.strangers_after_s is not None:
            await asyncio.sleep(self.strangers_after_s)
            while True:
                self.add([0] * 100, 10)
                await asyncio.sleep(self.stranger_gap_s)

    def add(self, prompt, max_tokens):
        self.queue.append(request := Request(prompt, max_tokens, asyncio.Queue()))
        self.most_at_once = max(self.most_at_once, sum(not r.gone for r in self.queue))
        self.woken.set()
        return request

    async def connection(self, reader, writer):
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {k.lower(): v for k, v in (line.split(": ", 1) for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                if reply := await self.answer(first.split()[1], headers, body, reader, writer):
                    status, text = reply[0], reply[1].encode()
                    head = f"HTTP/1.1 {status} X\r\ncontent-length: {len(text)}\r\n\r\n"
                    writer.write(head.encode() + text)
        writer.close()

    async def answer(self, path, headers, body, reader, writer):
        def error(status):
            said = f"trouble for {headers.get('authorization')}"
            return status, json.dumps({"error": {"message": said}})

        if (
            self.key
            and path.startswith("/v1")
            and headers.get("authorization") != f"Bearer {self.key}"
        ):
            return error(401)
        if path in self.pages:
            return 200, json.dumps(self.pages[path])
        if path == "/v1/models":
            return 200, json.dumps(
                {"data": [{"id": "served", "max_model_len": self.max_model_len}]}
            )
        if path == "/metrics" and self.sglang:
            totals = {"num_running_reqs": 3, "max_total_num_tokens": 9000}
            totals["prompt_tokens_total"] = self.prompt_tokens
            return 200, "".join(f'sglang:{k}{{tp_rank="0"}} {v:.1f}\n' for k, v in totals.items())
        if path == "/version" and not self.strict:
            return 200, '{"version": "0.0.1"}'
        if path == "/metrics" and not self.strict:
            return 200, self.metrics()
        if path != "/v1/completions":
            return error(404)
        body = json.loads(body)
        fault = self.fault if len(self.prompts) >= self.healthy_requests else None
        too_long = len(body["prompt"]) + self.strict + body["max_tokens"] > self.max_model_len
        if too_long or (self.strict and len(body["stream_options"]) > 1):
            return error(400)
        return (
            error(fault)
            if isinstance(fault, int)
            else await self.stream(body, fault, reader, writer)
        )

    def metrics(self):
        size = f'block_size="16",num_gpu_blocks="{self.blocks}"'
        caches = [f'vllm:cache_config_info{{engine="{n}",{size}}} 1.0' for n in range(self.engines)]
        running = f'vllm:num_requests_running{{engine="0"}} {len(self.queue):.1f}'
        return "\n".join([*caches, running, f"vllm:prompt_tokens_total {self.prompt_tokens:.9e}\n"])

    async def stream(self, body, fault, reader, writer):
        def write(data):
            writer.write(b"%x\r\n%s\r\n" % (len(data), data))

        def event(**chunk):
            write(f"data: {json.dumps(chunk)}\n\n".encode())

        prompt = [1] * self.strict + body["prompt"]
        self.prompts.append(prompt)
        self.arrivals.append(asyncio.get_running_loop().time())
        last = min(3, body["max_tokens"]) if fault == "eos" else body["max_tokens"]
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n")
        writer.write(b"transfer-encoding: chunked\r\n\r\n")
        await asyncio.sleep((FRONTEND_MS + self.remote_prefill_ms * len(prompt)) / 1e3)
        request, count = self.add(prompt, last), 0
        closed = asyncio.create_task(reader.read(1))
        closed.add_done_callback(lambda _: request.abort())
        try:
            while count < last:
                count = await request.tokens.get()
                if fault == "stall":
                    await closed
                if request.gone or (fault == "cut" and count == min(2, last)):
                    raise ConnectionError
                if fault == "error event":
                    event(error={"message": "engine died"})
                usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
                if count == last or (count - 1) % self.tokens_per_chunk == 0:
                    reason = "length" if count == last else None
                    choices = [{"text": "x", "finish_reason": reason}]
                    event(choices=choices, usage=None if self.strict else usage)
        finally:
            closed.cancel()
            await asyncio.gather(closed, return_exceptions=True)
        if fault != "no usage":
            event(choices=[], usage=usage)
        write(b"data: [DONE]\n\n")
        write(b"")


class Skipping(selectors.DefaultSelector):
    """Where it would sleep, it moves the clock instead. Loopback delivers at once."""

    time = 0.0

    def select(self, timeout=None):
        if not (ready := super().select(0)):
            self.time += timeout
        return ready


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(Skipping())

    def time(self):
        return self._selector.time
