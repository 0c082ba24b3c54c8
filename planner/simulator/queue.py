"""The waiting queue: requests by rank, lowest first, and equals in the trace's order."""

import numpy as np

from planner.simulator.events import Event, EventHeap, no_events
from planner.simulator.indices import Indices, no_indices
from planner.simulator.jit import Array, Record, allocating, inlined, struct, wide, zeros
from planner.simulator.request import WAITING
from planner.simulator.settings import FAIR_SHARE


@struct
class Queue:
    requests: Array
    tiers: Array  # each request's priority, or under fair share its tenant, numbered from 0
    ranks: Array  # each request's, where priority or length fixes it
    order: int
    heap: EventHeap  # whose times are ranks
    size: int
    front_rank: int
    back_rank: int
    served_rank: int  # the highest that has left the queue
    tenant_ranks: Array
    aside_ranks: Indices

    def push_back(self, index: int) -> None:
        """Rank a request as a newcomer."""
        self.back_rank += 1
        rank = wide(self.ranks[index]) if len(self.ranks) else self.back_rank
        if self.order == FAIR_SHARE:
            # Start-time fair queueing: rank by the tokens that its tenant has been given so far,
            # with no credit for time spent idle.
            rank = max(self.served_rank, self.tenant_ranks[self.tiers[index]])
            self.tenant_ranks[self.tiers[index]] = rank + self.requests[index].length
        self.push(index, rank)

    def push(self, index: int, rank: int) -> None:
        self.requests[index].status = WAITING
        self.heap.push(Event(rank, 0, index, index))
        self.size += 1

    def push_front(self, index: int) -> None:
        self.front_rank -= 1
        if len(self.ranks):
            self.ranks[index] = self.front_rank
        self.push(index, self.front_rank)

    @inlined
    def head(self) -> int:
        while self.requests[self.heap.items[0].subject].status != WAITING:
            self.heap.pop()
        return wide(self.heap.items[0].subject)

    def pop(self) -> None:
        self.served_rank = max(self.served_rank, self.take_head())

    def take_head(self) -> int:
        """Return its rank."""
        self.head()
        rank = wide(self.heap.items[0].time)
        self.heap.pop()
        self.size -= 1
        return rank

    def set_aside(self, aside: Indices) -> None:
        """Take out the head, to look past it."""
        if not aside.size:
            self.aside_ranks.clear()
        aside.append(self.head())
        self.aside_ranks.append(self.take_head())

    def put_back(self, aside: Indices) -> None:
        for place in range(aside.size):
            self.push(aside.items[place], self.aside_ranks.items[place])
        aside.clear()

    def discard(self) -> None:
        """Count out a request that stopped waiting. `head` drops it when it surfaces."""
        self.size -= 1


@allocating
def new_queue(settings: Record, requests: Array, tiers: Array, ranks: Array) -> Queue:
    tenant_ranks, heap = zeros(settings.tenants, np.int64), no_events()
    return Queue(
        requests, tiers, ranks, settings.order, heap, 0, 0, 0, 0, tenant_ranks, no_indices()
    )
