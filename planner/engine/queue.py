"""The waiting queue: a skew heap threaded through the requests, so it needs no storage."""

from planner.engine.jit import Array, struct
from planner.engine.request import NOBODY, WAITING


@struct
class Queue:
    requests: Array
    root: int
    size: int
    front_rank: int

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

    def head(self) -> int:
        while self.requests[self.root].status != WAITING:
            gone = self.requests[self.root]
            self.root = self.merge(int(gone.left), int(gone.right))
        return self.root

    def pop(self) -> None:
        head = self.requests[self.head()]
        self.root = self.merge(int(head.left), int(head.right))
        self.size -= 1

    def discard(self) -> None:
        """Count out a request that stopped waiting. `head` unlinks it when it surfaces."""
        self.size -= 1

    def merge(self, a: int, b: int) -> int:
        if a == NOBODY or b == NOBODY:
            return max(a, b)
        requests = self.requests
        if requests[b].rank < requests[a].rank:
            a, b = b, a
        root = a
        while b != NOBODY:
            parent = requests[a]
            a = int(parent.right)
            if a == NOBODY or requests[b].rank < requests[a].rank:
                a, b = b, a
            parent.right = parent.left
            parent.left = a
        return root
