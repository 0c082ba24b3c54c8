"""The waiting queue: a skew heap threaded through the requests, so it needs no storage."""

import numpy as np

from planner.simulator.indices import Indices
from planner.simulator.jit import Array, Record, allocating, inlined, struct, wide, zeros
from planner.simulator.request import NOBODY, WAITING
from planner.simulator.settings import FAIR_SHARE, FCFS, LONGEST_PREFIX


@struct
class Queue:
    requests: Array
    tiers: Array  # each request's priority, or under fair share its tenant, numbered from 0
    order: int
    root: int
    size: int
    front_rank: int
    back_rank: int
    served_rank: int  # the highest that has left the queue
    tenant_ranks: Array

    def push_back(self, index: int) -> None:
        """Rank a request as a newcomer. Priority and length have fixed its rank already."""
        request = self.requests[index]
        if self.order in (FCFS, LONGEST_PREFIX):
            self.back_rank += 1
            request.rank = self.back_rank
        elif self.order == FAIR_SHARE:
            # Start-time fair queueing: rank by the tokens that its tenant has been given so far,
            # with no credit for time spent idle.
            request.rank = max(self.served_rank, self.tenant_ranks[self.tiers[index]])
            self.tenant_ranks[self.tiers[index]] = request.rank + request.length
        self.push(index)

    def push(self, index: int) -> None:
        request = self.requests[index]
        request.left = request.right = NOBODY
        request.status = WAITING
        self.root = self.merge(self.root, index)
        self.size += 1

    def push_front(self, index: int) -> None:
        self.front_rank -= 1
        self.requests[index].rank = self.front_rank
        self.push(index)

    @inlined
    def head(self) -> int:
        while self.requests[self.root].status != WAITING:
            gone = self.requests[self.root]
            self.root = self.merge(wide(gone.left), wide(gone.right))
        return self.root

    def pop(self) -> None:
        head = self.requests[self.head()]
        self.served_rank = max(self.served_rank, head.rank)
        self.root = self.merge(wide(head.left), wide(head.right))
        self.size -= 1

    def set_aside(self, aside: Indices) -> None:
        """Take out the head, to look past it."""
        aside.append(self.head())
        served_rank = self.served_rank
        self.pop()
        self.served_rank = served_rank

    def put_back(self, aside: Indices) -> None:
        for index in aside.all():
            self.push(index)
        aside.clear()

    def discard(self) -> None:
        """Count out a request that stopped waiting. `head` unlinks it when it surfaces."""
        self.size -= 1

    def merge(self, a: int, b: int) -> int:
        if a == NOBODY or b == NOBODY:
            return max(a, b)
        requests = self.requests
        if self.precedes(b, a):
            a, b = b, a
        root = a
        while b != NOBODY:
            parent = requests[a]
            a = wide(parent.right)
            if a == NOBODY or self.precedes(b, a):
                a, b = b, a
            parent.right = parent.left
            parent.left = a
        return root

    def precedes(self, a: int, b: int) -> bool:
        lead: int = self.requests[b].rank - self.requests[a].rank
        return lead > 0 or (lead == 0 and a < b)


@allocating
def new_queue(settings: Record, requests: Array, tiers: Array) -> Queue:
    tenant_ranks = zeros(settings.tenants, np.int64)
    return Queue(requests, tiers, settings.order, NOBODY, 0, 0, 0, 0, tenant_ranks)
