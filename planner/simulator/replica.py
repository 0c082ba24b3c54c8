"""One engine process: the loop that schedules a batch, and waits for the oldest in flight."""

from planner.simulator.executor import Executor
from planner.simulator.fast_forward import fast_forward, rotations_ahead
from planner.simulator.indices import Indices
from planner.simulator.jit import Record, struct
from planner.simulator.policies import Policy
from planner.simulator.request import NEVER
from planner.simulator.scheduler import Scheduler


@struct
class Replica:
    """Whatever changes it from outside at some time must first advance it to that time."""

    settings: Record
    scheduler: Scheduler
    policy: Policy
    executor: Executor
    delivering: bool  # waiting for the oldest batch, rather than about to schedule
    empty_calls: int  # of the scheduler, since anything last changed
    quiet_until: int  # no request finishes before this, unless something comes from outside

    def wake(self, now: int) -> None:
        self.executor.now = max(self.executor.now, now)
        self.quiet_until = self.empty_calls = 0

    def add(self, index: int, now: int) -> None:
        self.wake(now)
        if self.settings.explain:
            self.executor.ledger.open(index, now)
        self.policy.add(index, not self.executor.outstanding)
        totals = self.executor.meter.totals[0]
        totals.peak_waiting = max(totals.peak_waiting, self.scheduler.waiting.size)

    def idle(self) -> bool:
        """Whether it has no request, or only ones that wait for another pool to free memory."""
        return not self.scheduler.unfinished() or self.empty_calls > len(self.executor.batches)

    def horizon(self) -> int:
        """The earliest time at which a request can finish; also just after one can be admitted."""
        if self.idle():
            return NEVER
        executor = self.executor
        return max(
            self.quiet_until, executor.batches[0].end if self.delivering else executor.now + 1
        )

    def advance(self, until: int) -> bool:
        """Deliver batches that end by `until`, and schedule before it. False if out of fuel."""
        executor = self.executor
        while executor.meter.fuel > 0:
            if self.delivering:
                if executor.batches[0].end > until:
                    return True
                if executor.deliver():
                    self.empty_calls = 0
                self.delivering = False
            elif self.idle():
                if not executor.outstanding:
                    return True
                self.delivering = True
            elif executor.now >= until:
                return True
            elif self.policy.held_until() <= executor.now:
                self.step(until)
            elif executor.outstanding:
                self.delivering = True
            elif self.policy.held_until() >= until:
                self.quiet_until = self.policy.held_until() + 1
                return True
            else:
                executor.now = self.policy.held_until()
        return False

    def step(self, until: int) -> None:
        """Run the decode steps that need no decision, if any come next, and then schedule one."""
        executor, policy, window = self.executor, self.policy, self.executor.meter.rates.window
        if self.settings.fast_forward and policy.admits_nobody():
            rotations = rotations_ahead(executor)
            if rotations:
                steps, quiet_until = fast_forward(
                    executor, rotations, policy.padding(window), until
                )
                self.quiet_until = max(self.quiet_until, quiet_until)
                policy.count_decodes(steps)
                self.empty_calls = 0
        if executor.now < until:
            policy.schedule()
            self.empty_calls = (
                0 if executor.launch(policy.padding(window)) else self.empty_calls + 1
            )
            self.delivering = executor.outstanding == len(executor.batches)

    def evacuate(self, now: int, retries: Indices) -> None:
        """Hand over every unfinished request, with the tokens that its client has and no KV."""
        scheduler = self.scheduler
        for index in scheduler.running.all():
            retries.append(index)
        scheduler.running.clear()
        while scheduler.waiting.size:
            scheduler.waiting.set_aside(retries)
        for index in retries.all():
            scheduler.kv.release(index, False)
            request = scheduler.requests[index]
            request.num_computed_tokens = request.num_in_flight_tokens = 0
            request.num_output_placeholders = 0
            if self.settings.explain:
                self.executor.ledger.write_off(index, now)
