"""A closed loop, in which a request's end decides when others are sent."""

from typing import NamedTuple

from planner.simulator.events import ARRIVAL, NEXT_REQUEST, Event, EventHeap
from planner.simulator.jit import Array, outlined, struct, wide


class Releases(NamedTuple):
    """The end of request i releases `followers[offsets[i]:offsets[i + 1]]`.

    All are empty in an open loop. With `starters` alone, each end releases the next request.
    """

    starters: Array  # the requests that keep their arrival times
    offsets: Array
    followers: Array
    pauses: Array  # before each follower


@struct
class Clients:
    releases: Releases
    heap: EventHeap
    closed: bool
    turns: Array  # in a closed loop, each request's place in the order of sending
    sent: int
    taken: int  # leading requests that some client has, where they are taken in order

    def turn(self, index: int) -> int:
        return wide(self.turns[index]) if self.closed else index

    @outlined
    def release(self, index: int, now: int) -> None:
        """A request has ended for its client, served or not."""
        releases = self.releases
        if not len(releases.offsets):
            # Which request comes next is not known yet: another may still end before this one.
            self.heap.push(Event(now, NEXT_REQUEST, index, index))
            return
        for place in range(releases.offsets[index], releases.offsets[index + 1]):
            self.schedule(wide(releases.followers[place]), now + releases.pauses[place])

    def take_next(self, now: int) -> None:
        if self.taken < len(self.turns):
            self.schedule(self.taken, now)
            self.taken += 1

    def schedule(self, index: int, time: int) -> None:
        self.heap.push(Event(time, ARRIVAL, index, index))
