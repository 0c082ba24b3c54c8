"""TGI without chunking: it pauses decoding for a prefill, but only for enough requests at once."""

from planner.simulator.jit import outlined, struct, wide
from planner.simulator.request import NEVER
from planner.simulator.scheduler import (
    BATCHING,
    DECODES,
    KV_CACHE,
    PREFILLS,
    SEQUENCE_LIMIT,
    TOKEN_BUDGET,
    Scheduler,
)


@struct
class Tgi:
    scheduler: Scheduler
    decodes: int  # steps since the last prefill
    joined: bool  # whether that prefill interrupted a running batch

    @outlined
    def schedule(self) -> None:
        scheduler = self.scheduler
        settings, size = scheduler.settings, scheduler.running.size
        scheduler.schedule_running(wide(PREFILLS))
        overdue = self.decodes + 1 >= settings.max_waiting_tokens
        if scheduler.has_room():
            if size and self.joined and not self.decodes:  # a decode follows each pause
                scheduler.blocker = BATCHING
            elif overdue or self.would_admit(wide(size * settings.waiting_served_ratio)):
                scheduler.schedule_waiting()
        if scheduler.admitted:
            self.decodes, self.joined = 0, size > 0
        elif scheduler.budget == settings.max_num_batched_tokens:
            scheduler.budget = NEVER  # the budget is for prefills, and never leaves a decode out
            scheduler.schedule_running(wide(DECODES))
            self.decodes += 1

    def would_admit(self, count: int) -> bool:
        """Whether the first `count` waiting requests fit together, cache hits aside."""
        scheduler = self.scheduler
        waiting, kv, tried = scheduler.waiting, scheduler.kv, scheduler.aside
        if count > min(waiting.size, scheduler.settings.max_num_seqs - scheduler.running.size):
            scheduler.blocker = BATCHING if count > waiting.size else SEQUENCE_LIMIT
            return False
        tokens = blocks = 0
        while tried.size < count and tokens <= scheduler.budget and blocks <= kv.pool.free:
            index = waiting.head()
            request = scheduler.requests[index]
            tokens += wide(request.num_tokens)
            claimed = max(wide(request.num_tokens), scheduler.reservation(index))
            blocks += kv.pool.blocks_for(claimed) + wide(scheduler.settings.state_blocks)
            waiting.set_aside(tried)
        waiting.put_back(tried)
        scheduler.blocker = KV_CACHE if blocks > kv.pool.free else TOKEN_BUDGET
        return tokens <= scheduler.budget and blocks <= kv.pool.free
