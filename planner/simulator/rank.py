"""One data-parallel rank of a replica, with its own queue, scheduler and KV cache.

Beside other ranks, one with nothing to decide *coasts*: it gives each step its work from sums, and
takes the step when that is delivered. Its requests catch up only when something depends on them.
"""

from planner.cost.work import NO_WORK, Work
from planner.simulator.executor import Executor
from planner.simulator.fast_forward import next_batch, repeat_step, settle
from planner.simulator.indices import Indices
from planner.simulator.jit import Record, allocating, outlined, struct, wide
from planner.simulator.meter import Timing
from planner.simulator.policies import Policy, new_policy
from planner.simulator.repeats import repeated_work, rotations_ahead
from planner.simulator.scheduler import Scheduler


@struct
class Rank:
    settings: Record
    scheduler: Scheduler
    policy: Policy
    executor: Executor
    # Its part of the latest step, beside other ranks.
    work: Work
    stored: int  # tokens of all its running requests
    waits: bool  # for a token that is still in the pipeline
    # Coasting.
    coasts: int  # steps that it may still take so
    calls: int  # of the scheduler, that it has skipped
    decodes: int  # those of them with a batch
    previous: int  # the last delivery before them
    used: int  # blocks, likewise
    held: int

    def fill(self) -> None:
        """Make a batch of what was scheduled."""
        executor = self.executor
        batch = executor.batches[executor.outstanding]
        self.work, self.stored = executor.fill(batch)
        self.waits = self.settings.waits_for_tokens and executor.continues_oldest(batch)

    @outlined
    def launch(self, timing: Timing) -> None:
        self.executor.launch(self.work, NO_WORK, self.stored, timing)

    def plan_coasting(self) -> None:
        """Start, go on or stop. If it then coasts, its part of the next step is planned."""
        executor, settings = self.executor, self.settings
        if not self.policy.admits_nobody():
            self.catch_up()
        elif not self.coasts:
            self.coasts = rotations_ahead(executor) * settings.stages
            self.previous = executor.last_delivery
            self.used, self.held = self.scheduler.kv.pool.used(), self.scheduler.kv.held
        if self.coasts:
            batch = next_batch(executor)
            self.work = repeated_work(executor, batch, batch.repeats[0].deliveries)
            self.waits = settings.waits_for_tokens and settings.overlap and batch.size > 0

    def coast(self, timing: Timing, due: int) -> bool:
        """Launch the planned step, and deliver the oldest batch. False if that was empty."""
        executor, delivers = self.executor, self.executor.batches[0].size > 0
        self.calls += 1
        if self.work.tokens:
            self.decodes += 1
        repeat_step(executor, timing, self.calls, max(executor.now, due))
        if self.calls <= self.settings.stages:  # a prompt's excess of sliding blocks goes at once
            self.used = self.scheduler.kv.pool.used()
        if self.coasts == 1:
            self.catch_up()
        else:
            self.coasts -= 1
        return delivers

    @outlined
    def catch_up(self) -> None:
        if self.calls:
            settle(self.executor, NO_WORK, self.calls, self.previous, self.used, self.held)
            self.policy.count_decodes(self.decodes)
        self.coasts = self.calls = self.decodes = 0

    @outlined
    def launch_after_all(self, timing: Timing) -> None:
        """Take in full the step under way, which it had planned to coast through."""
        waiting, size = self.scheduler.waiting, self.scheduler.waiting.size
        waiting.size = 0  # whoever has arrived since is too late for it
        self.policy.schedule(self.executor.now)
        waiting.size = size
        self.fill()
        self.launch(timing)

    @outlined
    def evacuate(self, now: int, retries: Indices) -> None:
        """Hand over every unfinished request, with the tokens that its client has and no KV."""
        scheduler, first = self.scheduler, retries.size
        for index in scheduler.running.all():
            retries.append(index)
        scheduler.running.clear()
        for index in scheduler.kv.host.loads.all():
            retries.append(index)
        scheduler.kv.host.loads.clear()
        while scheduler.waiting.size:
            scheduler.waiting.set_aside(retries)
        for position in range(first, retries.size):
            index = wide(retries.items[position])
            scheduler.kv.release(index, False)
            request = scheduler.requests[index]
            request.num_computed_tokens = request.num_in_flight_tokens = 0
            request.num_output_placeholders = 0
            if self.settings.explain:
                self.executor.ledger.write_off(index, now)


@allocating
def new_rank(executor: Executor) -> Rank:
    scheduler = executor.scheduler
    return Rank(
        scheduler.settings,
        scheduler,
        new_policy(scheduler),
        executor,
        work=NO_WORK,
        stored=0,
        waits=False,
        coasts=0,
        calls=0,
        decodes=0,
        previous=0,
        used=0,
        held=0,
    )
