"""Each engine's way of filling a step, from the moves of `Scheduler`."""

from planner.cost.work import NO_WORK, Work
from planner.simulator.indices import no_indices
from planner.simulator.jit import allocating, struct
from planner.simulator.kv_settings import ASIDE
from planner.simulator.policies.continuous import schedule_decode_first, schedule_running_first
from planner.simulator.policies.loads import schedule_with_loads
from planner.simulator.policies.sglang import Sglang, new_sglang
from planner.simulator.policies.tgi import Tgi
from planner.simulator.policies.whole_batch import WholeBatch
from planner.simulator.scheduler import SEQUENCE_LIMIT, Scheduler
from planner.simulator.settings import DECODE_FIRST, RUNNING_FIRST, SGLANG, TGI, WHOLE_BATCH


@struct
class Policy:
    """Compiled code has no subclasses, so this holds every policy and calls the chosen one."""

    kind: int
    loads_aside: bool
    scheduler: Scheduler
    sglang: Sglang
    tgi: Tgi
    whole_batch: WholeBatch

    def add(self, index: int, drained: bool) -> None:
        """Queue a newcomer. `drained` says that no batch is in flight."""
        scheduler = self.scheduler
        if self.kind == WHOLE_BATCH:
            self.whole_batch.arrivals.append(index)
        elif self.kind == TGI and not scheduler.unfinished():
            self.tgi.decodes = 0
        elif self.kind == SGLANG and drained and not scheduler.unfinished():
            self.sglang.ratio = scheduler.settings.new_token_ratio
        scheduler.waiting.push_back(index)
        scheduler.stalled = False

    def schedule(self, now: int) -> None:
        """Set `num_scheduled_tokens` on the requests that take part in the next step."""
        self.scheduler.begin_step()
        if self.loads_aside:
            schedule_with_loads(self.scheduler, now)
        elif self.kind == RUNNING_FIRST:
            schedule_running_first(self.scheduler)
        elif self.kind == DECODE_FIRST:
            schedule_decode_first(self.scheduler)
        elif self.kind == SGLANG:
            self.sglang.schedule()
        elif self.kind == TGI:
            self.tgi.schedule()
        else:
            self.whole_batch.schedule()

    def admits_nobody(self) -> bool:
        """Whether steps that only decode will leave the queue as it is."""
        scheduler = self.scheduler
        if scheduler.unfinished() == scheduler.running.size or self.kind == WHOLE_BATCH:
            return True
        if self.kind == SGLANG:
            return scheduler.batch_is_full
        if scheduler.running.size >= scheduler.settings.max_num_seqs:
            scheduler.blocker = SEQUENCE_LIMIT
            return True
        return scheduler.stalled and self.kind != TGI  # which grows more willing with every step

    def count_decodes(self, steps: int) -> None:
        """Take note of decode steps that were fast-forwarded."""
        if self.kind == SGLANG:
            self.sglang.count_decodes(steps)
        self.tgi.decodes += steps

    def held_until(self) -> int:
        """The time before which no step starts, unless more requests arrive."""
        return self.whole_batch.held_until() if self.kind == WHOLE_BATCH else 0

    def padding(self, window: int) -> Work:
        """What the next step computes in vain."""
        return self.whole_batch.padding(window) if self.kind == WHOLE_BATCH else NO_WORK


@allocating
def new_policy(scheduler: Scheduler) -> Policy:
    tgi, whole_batch = (
        Tgi(scheduler, 0, False),
        WholeBatch(scheduler, no_indices(), no_indices(), 0),
    )
    settings = scheduler.settings
    aside = settings.host_blocks > 0 and settings.loading == ASIDE
    return Policy(settings.policy, aside, scheduler, new_sglang(scheduler), tgi, whole_batch)
