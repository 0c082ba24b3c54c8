"""The other schedulers written plainly from their descriptions, one step at a time.

Steps are synchronous, blocks hold one token and nothing is cached. A step costs what
`workloads.STEP_COST` says.
"""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Job:
    arrival: int
    prompt: int
    output: int
    max_tokens: int
    computed: int = 0
    held: int = 0
    preemptions: int = 0
    times: list = field(default_factory=list)

    @property
    def known(self):
        return self.prompt + len(self.times)

    @property
    def owed(self):
        return self.known - self.computed

    @property
    def decoding(self):
        return self.times and self.owed == 1


class Server:
    def __init__(self, deployment):
        self.d, self.budget = deployment, deployment.max_num_batched_tokens
        self.waiting, self.running, self.now = [], [], 0

    @property
    def free(self):
        return self.d.num_gpu_blocks_override - 1 - sum(job.held for job in self.running)

    @property
    def left(self):
        return self.budget - sum(self.batch.values())

    def claim(self, job):
        reserved = self.d.kv_allocation == "max-tokens"
        return job.prompt + job.max_tokens - 1 if reserved else job.known

    def seat(self):
        return self.waiting and not self.evicted and len(self.running) < self.d.max_num_seqs

    def start(self, tokens, held):
        job = self.waiting.pop(0)
        job.held, self.batch[job] = held, tokens
        self.running.append(job)

    def extend(self, job, tokens):
        while job in self.running and job.computed + tokens - job.held > self.free:
            victim = self.running[-1]
            self.running.remove(victim)
            self.batch.pop(victim, None)
            victim.computed = victim.held = 0
            victim.preemptions += 1
            self.waiting.insert(0, victim)
            self.evicted = True
        if job in self.running and tokens > 0:
            job.held, self.batch[job] = max(job.held, job.computed + tokens), tokens

    def decode(self):
        for job in [job for job in self.running if job.decoding]:
            self.extend(job, 1)

    def continue_prefills(self):
        for job in [job for job in self.running if not job.decoding and job not in self.batch]:
            self.extend(job, min(job.owed, self.left))

    def admit(self):
        while self.seat() and self.left > 0 and self.claim(job := self.waiting[0]) <= self.free:
            if job.known > self.left and not self.d.enable_chunked_prefill:
                break
            self.start(min(job.known, self.left), self.claim(job))

    def plan(self):
        """Decodes first, then chunks: Sarathi, TensorRT-LLM, TGI with chunking, and Orca."""
        self.decode()
        self.continue_prefills()
        self.admit()

    def opens(self, last_arrival):
        return 0

    def idle_rows(self):
        return []

    def run(self, jobs):
        coming = list(jobs)
        while coming or self.waiting or self.running:
            if not (self.waiting or self.running):
                self.now = max(self.now, coming[0].arrival)
            while coming and coming[0].arrival <= self.now:
                self.waiting.append(coming.pop(0))
            if (opens := self.opens(jobs[-1].arrival)) > self.now:
                self.now = min(opens, coming[0].arrival)
                continue
            self.batch, self.evicted = {}, False
            self.plan()
            self.step()

    def step(self):
        rows = [(n, job.computed) for job, n in self.batch.items()] + self.idle_rows()
        self.now += 5_000_000 * bool(self.batch) + sum(20_000 * n + 40 * c for n, c in rows)
        for job, tokens in self.batch.items():
            job.computed += tokens
            if not job.owed:
                job.times.append(self.now)
            if len(job.times) == job.output:
                self.running.remove(job)


class WholeBatch(Server):
    def opens(self, last_arrival):
        if self.running or len(self.waiting) >= self.d.max_num_seqs:
            return 0
        window = round(self.d.batch_window_ms * 1e6) if self.d.scheduler == "dynamic" else 2**62
        return min(last_arrival, self.waiting[0].arrival + window)

    def plan(self):
        if self.running:
            self.decode()
        else:
            self.admit()
            self.members = list(self.running)

    def idle_rows(self):
        return [(1, job.computed) for job in self.members if job not in self.running]


class UnchunkedTgi(Server):
    waiting_tokens, owes_decode = 1, False

    def plan(self):
        size, queue = len(self.running), list(self.waiting)
        overdue = self.waiting_tokens >= self.d.max_waiting_tokens
        if not (size and self.owes_decode):
            self.admit()
        if len(self.batch) < (0 if overdue else int(size * self.d.waiting_served_ratio)):
            self.waiting, self.running, self.batch = queue, self.running[:size], {}
        if self.batch:
            self.waiting_tokens, self.owes_decode = 1, size > 0
        else:
            self.decode()
            self.waiting_tokens, self.owes_decode = self.waiting_tokens + 1, False


def serve(deployment, jobs):
    kind = {"static": WholeBatch, "dynamic": WholeBatch}.get(deployment.scheduler)
    unchunked_tgi = deployment.scheduler == "tgi" and not deployment.enable_chunked_prefill
    (kind or (UnchunkedTgi if unchunked_tgi else Server))(deployment).run(jobs)
