"""One engine: the loop that schedules a batch, and waits for the oldest in flight."""

from planner.simulator.executor import Executor
from planner.simulator.fast_forward import fast_forward
from planner.simulator.jit import Record, allocating, inlined, outlined, struct, wide
from planner.simulator.lockstep import deliver_together, explain_step, launch_together
from planner.simulator.meter import Timing
from planner.simulator.policies import Policy
from planner.simulator.rank import Rank
from planner.simulator.repeats import rotations_ahead
from planner.simulator.request import NEVER
from planner.simulator.scheduler import Scheduler


@struct
class Replica:
    """Whatever changes it from outside at some time must first advance it to that time."""

    settings: Record
    ranks: list[Rank]
    # The first rank's. All ranks' clocks are the same.
    scheduler: Scheduler
    policy: Policy
    executor: Executor
    timing: Timing  # of the latest step that its ranks took together
    delivering: bool  # waiting for the oldest batch, rather than about to schedule
    due: int  # when that ends
    empty_calls: int  # of the schedulers, since anything last changed
    quiet_until: int  # no request finishes before this, unless something comes from outside
    turn: int  # the rank that its load balancer tries first

    def wake(self, now: int) -> None:
        if not self.delivering and now > self.executor.now:
            for rank in self.ranks:
                rank.executor.now = now
        self.quiet_until = self.empty_calls = 0

    def add(self, rank: Rank, index: int, now: int) -> None:
        self.wake(now)
        if self.settings.explain:
            rank.executor.ledger.open(index, now)
        rank.policy.add(index, not (self.delivering or self.executor.outstanding))
        totals = self.executor.meter.totals[0]
        totals.peak_waiting = max(totals.peak_waiting, rank.scheduler.waiting.size)

    def caught_up(self, place: int) -> Scheduler:
        """A rank's scheduler, for whatever reads or changes its running requests or its memory."""
        rank = self.ranks[place]
        if rank.coasts:
            rank.catch_up()
            if self.delivering:
                rank.launch_after_all(self.timing)
        return rank.scheduler

    @inlined
    def unfinished(self) -> int:
        return self.scheduler.unfinished() if self.settings.ranks == 1 else _unfinished(self.ranks)

    def idle(self) -> bool:
        """Whether it has no request, or only ones that wait for a load or for another pool."""
        busy = self.scheduler.unfinished() or self.unfinished()
        return not busy or self.empty_calls > len(self.executor.batches)

    def next_landing(self) -> int:
        """When the next load from host memory ends."""
        return _next_landing(self.ranks) if self.policy.loads_aside else NEVER

    def horizon(self) -> int:
        """The earliest time at which a request can finish; also just after one can be admitted."""
        if self.idle():
            return min(NEVER, self.next_landing() + 1)
        return max(self.quiet_until, self.due if self.delivering else self.executor.now + 1)

    def advance(self, until: int) -> bool:
        """Deliver batches that end by `until`, and schedule before it. False if out of fuel."""
        executor = self.executor
        while executor.meter.fuel > 0:
            if self.delivering:
                if self.due > until:
                    return True
                if self.deliver():
                    self.empty_calls = 0
                self.delivering = False
            elif self.idle():
                if executor.outstanding:
                    self.delivering, self.due = True, executor.batches[0].end
                elif self.next_landing() < until:
                    self.wake(self.next_landing())
                else:
                    return True
            elif executor.now >= until:
                return True
            elif self.policy.held_until() <= executor.now:
                self.step(until)
            elif executor.outstanding:
                self.delivering, self.due = True, executor.batches[0].end
            elif self.policy.held_until() >= until:
                self.quiet_until = self.policy.held_until() + 1
                return True
            else:
                executor.now = self.policy.held_until()
        return False

    def step(self, until: int) -> None:
        """Run the decode steps that need no decision, if any come next, and then schedule one."""
        executor, policy, window = self.executor, self.policy, self.executor.meter.rates.window
        outstanding = executor.outstanding
        if self.settings.ranks > 1:
            timing, planned = launch_together(self.ranks)
            self.timing = timing
        else:
            steady = self.scheduler.steady
            if self.settings.keeps_sums:
                steady.gather(executor.batches[0], executor.last_delivery)
            if self.settings.fast_forward and policy.admits_nobody():
                self.skip_ahead(until)
            if executor.now >= until:
                return
            if steady.decoding and not steady.allocate(wide(1)):  # somebody is to be preempted
                steady.scatter(executor.batches[0], executor.last_delivery)
            policy.schedule(executor.now)
            timing, planned = executor.launch_alone(policy.padding(window))
        if self.settings.explain:
            explain_step(self.ranks, timing)
        if planned:
            executor.steps += 1
        self.empty_calls = 0 if planned else self.empty_calls + 1
        self.delivering = outstanding + 1 == len(executor.batches)
        self.due = executor.batches[0].end if outstanding else timing.start + timing.duration

    def skip_ahead(self, until: int) -> None:
        executor, policy = self.executor, self.policy
        rotations = rotations_ahead(executor)
        if rotations:
            wasted = policy.padding(executor.meter.rates.window)
            steps, quiet_until = fast_forward(executor, rotations, wasted, until)
            self.quiet_until = max(self.quiet_until, quiet_until)
            policy.count_decodes(steps)
            self.empty_calls = 0

    def deliver(self) -> bool:
        if self.settings.ranks > 1:
            return deliver_together(self.ranks, self.timing, self.due)
        return self.executor.deliver()


@outlined
def _unfinished(ranks: list[Rank]) -> int:
    count = 0
    for rank in ranks:
        count += rank.scheduler.unfinished()
    return count


@outlined
def _next_landing(ranks: list[Rank]) -> int:
    first = wide(NEVER)
    for rank in ranks:
        first = min(first, rank.scheduler.kv.host.next_landing(rank.executor.now))
    return first


@allocating
def new_replica(ranks: list[Rank]) -> Replica:
    first = ranks[0]
    return Replica(
        first.settings,
        ranks,
        first.scheduler,
        first.policy,
        first.executor,
        Timing(0, 0, 0, 0),
        delivering=False,
        due=0,
        empty_calls=0,
        quiet_until=0,
        turn=0,
    )
