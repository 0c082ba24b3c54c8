"""Offloading equals a plain engine that keeps every block of host memory by itself."""

from collections import Counter, deque
from copy import deepcopy

from hypothesis import given, settings

from tests.simulator.reference import Engine
from tests.simulator.workloads import run_engine, step_rows, workloads

TOKEN_BYTES = 2 * 2 * 32 * 8 * 128  # of Llama-3.1-8B's KV
LOAD_NS = 1_300_007  # for a block


class Offloading(Engine):
    def __init__(self, config, room):
        super().__init__(config)
        self.room, self.link_free = room, 0
        self.host, self.pins = [], Counter()  # keys, oldest first
        self.held, self.stored, self.loaded = {}, {}, {}  # by request
        self.prefilling = set()
        self.loads = {}  # each one's end, and the keys that it brings

    def hold(self, request, key):
        self.pins[key] += 1
        self.held.setdefault(request, []).append(key)

    def store(self, request):
        for block in range(
            self.stored[request], min(request.computed, request.prompt) // self.size
        ):
            if (key := self.key(request, block)) not in self.host:
                idle = [other for other in self.host if not self.pins[other]]
                if len(self.host) == self.room and not idle:
                    return
                if len(self.host) == self.room:
                    self.host.remove(idle[0])
                self.host.append(key)
            self.hold(request, key)
            self.stored[request] += 1

    def release(self, request):
        super().release(request)
        for key in reversed(self.held.pop(request, [])):
            self.pins[key] -= 1
            self.host.remove(key)
            self.host.append(key)

    def lacks(self, request):
        return max(0, -(-request.known // self.size) - len(request.blocks))

    def schedule(self):
        queue, self.waiting = self.waiting, []
        batch, victims = super().schedule()
        self.waiting += queue
        landed = [request for request, (end, _) in self.loads.items() if end <= self.now]
        for request in landed + self.waiting:
            budget = self.config["max_num_batched_tokens"] - sum(batch.values())
            if victims or not budget or len(self.running) == self.config["max_num_seqs"]:
                break
            if request in landed:
                self.register(request, request.computed)
                if self.lacks(request) > len(self.free):
                    break
                del self.loads[request]
            elif (admitted := self.admit(request)) is False:
                break
            elif not admitted or request in self.loads:
                continue
            request.computed = min(request.computed, request.known - 1)
            batch[request] = min(request.known - request.computed, budget)
            self.grow(request, request.computed + batch[request])
            self.running.append(request)
            self.prefilling.add(request)
        return batch, victims

    def admit(self, request):
        """False if the queue stops here, and None if only this request waits."""
        hits, keys = self.hits(request), []
        for block in range(len(hits), request.known // self.size):
            if self.key(request, block) not in self.host:
                break
            keys.append(self.key(request, block))
        coming = {key for end, each in self.loads.values() if end > self.now for key in each}
        if request.in_flight or coming.intersection(keys):
            return None
        found, free = len(hits) + len(keys), len(self.free) + sum(b.holders > 0 for b in hits)
        reserved = sum(map(self.lacks, [*self.loads, *self.running]))
        if self.lacks(request) > free or (keys and found + reserved > free):
            return False
        self.waiting.remove(request)
        for block in hits:
            if not block.holders:
                self.free.remove(block)
            block.holders += 1
        request.blocks, request.registered, request.computed = hits, len(hits), found * self.size
        self.stored[request] = found if keys else 0
        if not request.preemptions:
            request.cached, self.loaded[request] = request.computed, len(keys) * self.size
        for key in keys:
            self.hold(request, key)
            block = self.free.pop(0)
            if block.key:
                self.by_key[block.key].remove(block)
            block.key, block.holders = None, 1
            request.blocks.append(block)
        if keys:
            self.link_free = max(self.link_free, self.now, self.gpu_free) + LOAD_NS * len(keys)
            self.loads[request] = self.link_free, keys
        return True

    def run(self, requests):
        arrivals, depth = deque(requests), 2 if self.config["async_scheduling"] else 1
        empty_calls = 0
        while arrivals or self.outstanding or self.running or self.waiting or self.loads:
            while arrivals and arrivals[0].arrival <= self.now:
                self.waiting.append(arrivals.popleft())
            if (self.running or self.waiting or self.loads) and empty_calls <= depth:
                batch, victims = self.schedule()
                prefills = [each for each in batch if each in self.prefilling]
                self.launch(batch, victims)
                self.prefilling -= {each for each in prefills if each.computed >= each.known}
                for request in prefills:
                    self.store(request)
                empty_calls = 0 if batch or victims else empty_calls + 1
                if len(self.outstanding) == depth:
                    empty_calls = 0 if self.outstanding[0][1] else empty_calls
                    self.deliver()
            elif self.outstanding:
                self.deliver()
            else:
                coming = [end for end, _ in self.loads.values() if end > self.now]
                self.now = min(coming + [each.arrival for each in list(arrivals)[:1]])
                empty_calls = 0


def test_every_step_equals_the_plain_engines():
    loaded = []

    @settings(max_examples=60)
    @given(workloads)
    def check(workload):
        config, requests = workload
        config = config | {"enable_prefix_caching": True, "enable_chunked_prefill": True}
        config |= {"scheduler_reserve_full_isl": True, "watermark": 0.0, "policy": "fcfs"}
        config |= {"long_prefill_token_threshold": 0}
        room = max(1, config["num_gpu_blocks"] * (1, 4, 8, 80)[len(requests) % 4] // 2)
        size = TOKEN_BYTES * config["block_size"]
        host = {"kv_offloading_size": room * size / 2**30, "swap_gb_s": size / LOAD_NS}
        result = run_engine(config, requests, model="llama-3.1-8b", **host)

        engine, requests = Offloading(config, room), deepcopy(requests)
        engine.run(requests)
        assert step_rows(result) == engine.rows
        assert result.requests["cached"].tolist() == [each.cached for each in requests]
        assert result.measured.loaded.tolist() == [engine.loaded[each] for each in requests]
        loaded.append(engine.link_free > 0)

    check()
    assert sum(loaded) > len(loaded) / 4
