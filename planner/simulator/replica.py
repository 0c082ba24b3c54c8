"""One engine: the loop that schedules a batch on each rank, and waits for the oldest in flight.

Its data-parallel ranks step together, an idle one on an empty batch, so their clocks are the same.
"""

from planner.cost.work import add
from planner.simulator.executor import Executor
from planner.simulator.fast_forward import fast_forward, rotations_ahead
from planner.simulator.jit import Record, allocating, outlined, struct
from planner.simulator.meter import NO_LOAD, Load, Timing
from planner.simulator.policies import Policy
from planner.simulator.rank import Rank
from planner.simulator.request import NEVER
from planner.simulator.scheduler import Scheduler


@struct
class Replica:
    """Whatever changes it from outside at some time must first advance it to that time."""

    settings: Record
    ranks: list[Rank]
    policy: Policy  # the first rank's
    executor: Executor  # likewise
    timing: Timing  # of the latest step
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

    def unfinished(self) -> int:
        count = self.executor.scheduler.unfinished()
        for place in range(1, self.settings.ranks):
            count += self.ranks[place].scheduler.unfinished()
        return count

    def idle(self) -> bool:
        """Whether it has no request, or only ones that wait for another pool to free memory."""
        busy = self.executor.scheduler.unfinished() or self.unfinished()
        return not busy or self.empty_calls > len(self.executor.batches)

    def horizon(self) -> int:
        """The earliest time at which a request can finish; also just after one can be admitted."""
        if self.idle():
            return NEVER
        return max(self.quiet_until, self.due if self.delivering else self.executor.now + 1)

    def advance(self, until: int) -> bool:
        """Deliver batches that end by `until`, and schedule before it. False if out of fuel."""
        executor = self.executor
        while executor.meter.fuel > 0:
            if self.delivering:
                if self.due > until:
                    return True
                self.deliver()
            elif self.idle():
                if not executor.outstanding:
                    return True
                self.delivering, self.due = True, executor.batches[0].end
            elif executor.now >= until:
                return True
            elif self.policy.held_until() <= executor.now:
                self.skip_ahead(until)
                if executor.now < until:
                    self.step()
            elif executor.outstanding:
                self.delivering, self.due = True, executor.batches[0].end
            elif self.policy.held_until() >= until:
                self.quiet_until = self.policy.held_until() + 1
                return True
            else:
                executor.now = self.policy.held_until()
        return False

    def skip_ahead(self, until: int) -> None:
        """Run the decode steps that need no decision, or with several ranks let those coast."""
        settings, executor, policy = self.settings, self.executor, self.policy
        if not settings.fast_forward:
            return
        if settings.ranks > 1:
            self.plan_coasting()
        elif policy.admits_nobody():
            rotations = rotations_ahead(executor)
            if rotations:
                wasted = policy.padding(executor.meter.rates.window)
                steps, quiet_until = fast_forward(executor, rotations, wasted, until)
                self.quiet_until = max(self.quiet_until, quiet_until)
                policy.count_decodes(steps)
                self.empty_calls = 0

    @outlined
    def plan_coasting(self) -> None:
        if not self.settings.explain:  # which splits every step for each request
            for rank in self.ranks:
                rank.plan_coasting()

    def step(self) -> None:
        """Schedule a batch on every rank. They all take as long as the slowest."""
        executor, meter = self.executor, self.executor.meter
        start, outstanding = max(executor.now, executor.stage_free[0]), executor.outstanding
        load, tokens, victims, swapping = NO_LOAD, 0, 0, 0
        if self.settings.prefills_apart:
            self.schedule_apart()
        for rank in self.ranks:
            if not rank.coasts:
                if not self.settings.prefills_apart:
                    rank.policy.schedule()
                rank.fill()
                victims += rank.scheduler.victims.size
                swapping = max(swapping, rank.executor.swapping())
            if rank.waits:
                start = max(start, executor.batches[0].end)
            load, tokens = (
                meter.joined(load, add(rank.work, rank.wasted)),
                tokens + rank.work.tokens,
            )
        duration = swapping + (meter.lasts(load) if tokens else 0)
        prefill_time, decodes = self.split_step() if self.settings.explain else (0, NO_LOAD)
        self.timing = Timing(executor.steps, start, duration, swapping, prefill_time, decodes)
        for rank in self.ranks:
            if not rank.coasts:
                rank.launch(self.timing)
        if tokens or victims:
            executor.steps += 1
            self.empty_calls = 0
        else:
            self.empty_calls += 1
        self.delivering = outstanding + 1 == len(executor.batches)
        self.due = executor.batches[0].end if outstanding else start + duration

    @outlined
    def schedule_apart(self) -> None:
        """SGLang with speculation: ranks that have no prefill sit out a step in which any has."""
        prefills = False
        for rank in self.ranks:
            if not rank.coasts:
                rank.scheduler.begin_step()
                prefills = rank.policy.sglang.schedule_prefills() or prefills
        for rank in self.ranks:
            if rank.coasts and prefills:
                rank.catch_up()
                rank.scheduler.begin_step()
            elif not (rank.coasts or prefills):
                rank.policy.sglang.schedule_decodes()

    @outlined
    def split_step(self) -> tuple[int, Load]:
        """What the planned step's prefills would take alone, and its decodes."""
        meter, prefills, decodes = self.executor.meter, NO_LOAD, NO_LOAD
        for rank in self.ranks:
            executor = rank.executor
            prefill, decode = executor.ledger.split(executor.batches[executor.outstanding])
            prefills, decodes = meter.joined(prefills, prefill), meter.joined(decodes, decode)
        return meter.lasts(prefills) if prefills.tokens else 0, decodes

    def deliver(self) -> None:
        now = max(self.executor.now, self.due)
        for rank in self.ranks:
            if rank.coast(self.timing, now) if rank.coasts else rank.executor.deliver():
                self.empty_calls = 0
        self.delivering = False


@allocating
def new_replica(ranks: list[Rank]) -> Replica:
    first = ranks[0]
    return Replica(
        first.settings,
        ranks,
        first.policy,
        first.executor,
        Timing(0, 0, 0, 0, 0, NO_LOAD),
        delivering=False,
        due=0,
        empty_calls=0,
        quiet_until=0,
        turn=0,
    )
