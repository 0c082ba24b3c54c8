"""Static and dynamic batching: a batch runs to its end before the next one starts."""

from planner.cost.work import NO_WORK, Work, add, request_work
from planner.simulator.indices import Indices
from planner.simulator.jit import outlined, struct, wide
from planner.simulator.request import NEVER, RUNNING, WAITING, finishing
from planner.simulator.scheduler import BATCHING, EVERYONE, TOKEN_BUDGET, Scheduler


@struct
class WholeBatch:
    scheduler: Scheduler
    members: Indices  # finished ones too
    arrivals: Indices  # in order; those before `oldest` wait no longer
    oldest: int

    @outlined
    def held_until(self) -> int:
        scheduler, settings = self.scheduler, self.scheduler.settings
        if scheduler.running.size or scheduler.waiting.size >= settings.max_num_seqs:
            return 0
        while self.oldest < self.arrivals.size:
            request = scheduler.requests[self.arrivals.items[self.oldest]]
            if request.status == WAITING:
                window = min(settings.batch_window, NEVER - wide(request.arrival))
                return wide(min(request.arrival + window, settings.last_arrival))
            self.oldest += 1
        return 0  # only preempted requests wait

    @outlined
    def schedule(self) -> None:
        scheduler = self.scheduler
        if scheduler.running.size:
            scheduler.schedule_running(wide(EVERYONE))
            return
        longest = prompts = pad = 0
        while scheduler.has_room():
            prompt = wide(scheduler.requests[scheduler.waiting.head()].num_tokens)
            longest, prompts = max(longest, prompt), prompts + prompt
            if scheduler.settings.pad_prompts:
                pad = (scheduler.admitted + 1) * longest - prompts
            if pad and pad + prompt > scheduler.budget:
                scheduler.blocker = TOKEN_BUDGET
                break
            if not scheduler.admit(scheduler.kv.pool.blocks_for(pad), wide(0), False):
                break
        if not scheduler.waiting.size:
            scheduler.blocker = BATCHING
        self.members.clear()
        for index in scheduler.running.all():
            self.members.append(index)

    @outlined
    def padding(self, window: int) -> Work:
        """Finished rows, and prompts padded to the longest."""
        requests, total, longest = self.scheduler.requests, NO_WORK, 0
        if self.scheduler.settings.pad_prompts:
            for index in self.members.all():
                longest = max(longest, wide(requests[index].prompt))
        for index in self.members.all():
            request = requests[index]
            prompt = wide(request.prompt)
            pad = max(0, longest - prompt)
            if request.status != RUNNING or finishing(request, wide(request.length)):
                length = wide(request.num_tokens) + wide(request.num_output_placeholders)
                extra = request_work(wide(1), length - 1 + pad, window, wide(0))
            elif request.num_computed_tokens:
                extra = Work(0, 0, 0, 0, pad, 0.0, min(pad, max(0, window - prompt)), 0.0)
            else:
                tail = request_work(pad, prompt, window, wide(0))
                extra = Work(pad, 0, min(pad, 1), 0, 0, tail.pairs, 0, tail.window_pairs)
            total = add(total, extra)
        return total
