"""What a run schedules for later, in a binary heap."""

from typing import NamedTuple

import numpy as np

from planner.simulator.jit import (
    Array,
    allocating,
    doubled,
    kernel,
    outlined,
    record_type,
    struct,
    zeros,
)
from planner.simulator.request import NEVER

# Events at one time are handled in this order.
ADVANCE_MAIN, ADVANCE_PREFILL, READY, RETRY, TIMEOUT, FAILURE, SCALE, KV_RELEASED = range(8)
KV_LANDED, ARRIVAL, NEXT_REQUEST, END = range(8, 12)


class Event(NamedTuple):
    time: int
    kind: int
    order: int  # among those of one time and kind
    subject: int  # a request, or a replica


EVENT = record_type(time=np.int64, kind=np.int64, order=np.int64, subject=np.int64)


@struct
class EventHeap:
    items: Array
    size: int

    def at(self, place: int) -> Event:
        """The earliest is at 0."""
        if place >= self.size:
            return Event(NEVER, END, 0, 0)
        item = self.items[place]
        return Event(item.time, item.kind, item.order, item.subject)

    def put(self, place: int, event: Event) -> None:
        item = self.items[place]
        item.time, item.kind, item.order, item.subject = event

    @outlined
    def push(self, event: Event) -> None:
        if self.size == len(self.items):
            self.grow()
        place = self.size
        self.size += 1
        while place and precedes(event, self.at((place - 1) // 2)):
            self.put(place, self.at((place - 1) // 2))
            place = (place - 1) // 2
        self.put(place, event)

    @outlined
    def pop(self) -> None:
        event, place = self.at(self.size - 1), 0
        self.size -= 1
        while 2 * place + 1 < self.size:
            child = 2 * place + 1
            if child + 1 < self.size and precedes(self.at(child + 1), self.at(child)):
                child += 1
            if not precedes(self.at(child), event):
                break
            self.put(place, self.at(child))
            place = child
        self.put(place, event)

    @allocating
    def grow(self) -> None:
        self.items = doubled(self.items)


@kernel
def precedes(a: Event, b: Event) -> bool:
    if a.time != b.time:
        return a.time < b.time
    return a.kind < b.kind if a.kind != b.kind else a.order < b.order


@allocating
def no_events() -> EventHeap:
    return EventHeap(zeros(4, EVENT), 0)
