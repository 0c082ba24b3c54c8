"""vLLM's scheduler written plainly: every block an object, every step taken one at a time.

It shares nothing with the engine, and is itself checked against the recordings of real vLLM.
"""

from collections import deque
from dataclasses import dataclass, field


@dataclass(eq=False)
class Block:
    key: tuple | None = None
    holders: int = 0


@dataclass(eq=False)
class Request:
    name: str
    arrival: int
    prompt: int
    output: int
    priority: int = 0
    hashes: tuple = ()
    computed: int = 0
    pending: int = 0
    in_flight: int = 0
    registered: int = 0
    preemptions: int = 0
    cached: int = 0
    blocks: list = field(default_factory=list)
    times: list = field(default_factory=list)

    @property
    def known(self):
        return self.prompt + len(self.times)


class Engine:
    def __init__(self, config):
        self.config = config
        self.size = config["block_size"]
        self.free = [Block() for _ in range(config["num_gpu_blocks"] - 1)]
        self.by_key = {}
        self.waiting, self.running, self.rows = [], [], []
        self.outstanding = deque()
        self.now = self.gpu_free = self.step = 0

    def key(self, request, block):
        end, span = (block + 1) * self.size, self.config.get("tokens_per_hash", 1)
        if end <= min(request.prompt, len(request.hashes) * span):
            return request.hashes[: (end - 1) // span + 1], end
        return request.name, end

    def register(self, request, tokens):
        while self.config["enable_prefix_caching"] and request.registered < tokens // self.size:
            block = request.blocks[request.registered]
            block.key = self.key(request, request.registered)
            self.by_key.setdefault(block.key, []).append(block)
            request.registered += 1

    def hits(self, request):
        found = []
        while len(found) < (request.known - 1) // self.size:
            blocks = self.by_key.get(self.key(request, len(found)))
            if not blocks:
                break
            found.append(blocks[0])
        return found

    def grow(self, request, tokens):
        short = -(-tokens // self.size) - len(request.blocks)
        if short > len(self.free):
            return False
        for _ in range(short):
            block = self.free.pop(0)
            if block.key:
                self.by_key[block.key].remove(block)
            block.key, block.holders = None, 1
            request.blocks.append(block)
        self.register(request, min(tokens, request.known))
        return True

    def release(self, request):
        self.running.remove(request)
        for block in reversed(request.blocks):
            block.holders -= 1
            if not block.holders:
                self.free.insert(len(self.free) if block.key else 0, block)
        request.blocks, request.registered = [], 0

    def length(self, request):
        return min(request.prompt + request.output, self.config["max_model_len"])

    def schedule(self):
        config, batch, victims = self.config, {}, []
        by_priority = config["policy"] == "priority"
        crowded = len(self.running) + len(self.waiting) > 1
        cap = (crowded and config["long_prefill_token_threshold"]) or float("inf")

        def budget():
            return config["max_num_batched_tokens"] - sum(batch.values())

        for request in list(self.running):
            if request in victims or request.known + request.pending >= self.length(request):
                continue
            if not budget():
                break
            tokens = min(request.known + request.pending - request.computed, cap, budget())
            while request not in victims and not self.grow(request, request.computed + tokens):
                worst = max(self.running, key=lambda r: (r.priority, r.arrival))
                victim = worst if by_priority else self.running[-1]
                self.release(victim)
                batch.pop(victim, None)
                victim.computed = victim.pending = 0
                victim.preemptions += 1
                victims.append(victim)
                self.waiting.insert(0, victim)
            if request not in victims:
                batch[request] = tokens

        if by_priority:
            self.waiting.sort(key=lambda r: (r.priority, r.arrival, r.name))
        while self.waiting and budget() and len(self.running) < config["max_num_seqs"]:
            request = self.waiting[0]
            hits = self.hits(request)
            cached = len(hits) * self.size
            tokens = min(request.known - cached, cap)
            if victims or (tokens > budget() and not config["enable_chunked_prefill"]):
                break
            tokens = min(tokens, budget())
            whole = request.known if config["scheduler_reserve_full_isl"] else cached + tokens
            need = -(-whole // self.size) - sum(block.holders > 0 for block in hits)
            if self.running:
                need += int(config["watermark"] * config["num_gpu_blocks"])
            if need > len(self.free):
                break
            for block in hits:
                if not block.holders:
                    self.free.remove(block)
                block.holders += 1
            request.blocks, request.registered, request.computed = hits, len(hits), cached
            self.grow(request, cached + tokens)
            request.cached = request.cached if request.preemptions else cached
            self.running.append(self.waiting.pop(0))
            batch[request] = tokens
        return batch, victims

    def launch(self, batch, victims):
        start = self.gpu_free = max(self.now, self.gpu_free)
        members = []
        for request, tokens in batch.items():
            self.rows.append((self.step, start, request.name, tokens, request.computed))
            self.gpu_free += 20_000 * tokens + 40 * request.computed
            request.computed += tokens
            request.in_flight += tokens
            samples = request.computed == request.known + request.pending
            request.pending += samples
            members.append((request, tokens, samples))
        self.rows += [(self.step, start, name, 0, 0) for name in sorted(r.name for r in victims)]
        self.gpu_free += 5_000_000 * bool(batch)
        self.step += bool(batch or victims)
        self.outstanding.append((self.gpu_free, members))

    def deliver(self):
        end, members = self.outstanding.popleft()
        self.now = max(self.now, end)
        for request, tokens, samples in members:
            request.in_flight -= tokens
            if not samples:
                continue
            request.times.append(self.now)
            if request in self.running:
                request.pending -= 1
                self.register(request, request.computed - request.in_flight)
            if request.known == self.length(request):
                self.release(request) if request in self.running else self.waiting.remove(request)

    def run(self, requests, most_steps=20_000):
        """Serve the requests; false if they preempt each other for ever."""
        arrivals = deque(sorted(requests, key=lambda request: request.arrival))
        depth = 2 if self.config["async_scheduling"] else 1
        while arrivals or self.outstanding or self.running or self.waiting:
            if not (self.outstanding or self.running or self.waiting):
                self.now = max(self.now, arrivals[0].arrival)
            while arrivals and arrivals[0].arrival <= self.now:
                self.waiting.append(arrivals.popleft())
            if self.running or self.waiting:
                self.launch(*self.schedule())
                if len(self.outstanding) < depth:
                    continue
            self.deliver()
            if self.step > most_steps:
                return False
        return True
