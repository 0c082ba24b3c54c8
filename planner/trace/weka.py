"""WEKA's recordings of coding agents: a session to a record, with its sub-agents nested in it."""

import hashlib
import math
import statistics
import uuid
from dataclasses import dataclass
from typing import Any

from planner.errors import InputError
from planner.trace.nested import Record, objects_in
from planner.trace.runs import IdLists, Runs, alike, parted, spelled
from planner.trace.table import Table

ROUNDING_S = 1  # of the times
COMMON_TOOLS = (
    "Prefix hashes are local to each recorded session. Sessions are assumed to share their tool "
    "definitions (the first tool_tokens), and nothing else, not even the system prompt."
)
UNTIMED = (
    "Some requests have no api_time. The pause after each is the gap to the next request, less "
    "the median api_time of its agent."
)


@dataclass
class Turn:
    request: Record
    number: int
    start: float
    end: float
    timed: bool  # whether its end was measured
    hashes: str
    previous: "Turn | None" = None
    think_s: float = math.nan


def is_session(record: Record) -> bool:
    return "requests" in record and bool(record.keys() & {"hash_id_scope", "block_size"})


def session_rows(table: Table, record: Record) -> list[Record]:
    session = _Session(table, record)
    session.add_agent(record, 0, None)
    return [
        {
            "session_time_s": f"{turn.start:.6f}",
            "prompt_tokens": turn.request.get("in"),
            "output_tokens": turn.request.get("out"),
            "model": turn.request.get("model"),
            "e2e_s": turn.request.get("api_time"),
            "ttft_s": turn.request.get("ttft"),
            "session_id": session.name,
            "turn_id": str(turn.number),
            "previous_turn_id": str(turn.previous.number) if turn.previous else "",
            "think_s": f"{turn.think_s:.6f}" if turn.previous else "",
            "hash_ranges": turn.hashes,
            "tokens_per_hash": str(session.block),
        }
        for turn in session.turns
    ]


def _number(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        return math.nan
    return number if math.isfinite(number) else math.nan


class _Session:
    def __init__(self, table: Table, record: Record) -> None:
        self.table = table
        self.name = uuid.uuid4().hex[:16]  # a session of its own, even if another has its id
        self.local = record.get("hash_id_scope") != "global"
        if not (block := _number(record.get("block_size", 64))) >= 1:
            raise InputError("A session's block_size is not a positive number. Mend it.")
        self.block = int(block)
        self.turns: list[Turn] = []
        self.tools: dict[int, tuple[str, Runs]] = {}  # a name and the blocks, by their first id

    def note(self, warning: str) -> None:
        if warning not in self.table.warnings:
            self.table.warnings.append(warning)

    def add_agent(self, agent: Record, origin: float, caller: Turn | None) -> Turn | None:
        """Add an agent's requests and those of its sub-agents. Return its last turn."""
        entries, lists = objects_in(agent.get("requests")), IdLists()
        timed = [time for entry in entries if (time := _number(entry.get("api_time"))) >= 0]
        usual_s = statistics.median(timed or [0])
        last: Turn | None = None
        running: list[Turn] = []  # the last turns of sub-agents that nobody has waited for
        for entry in entries:
            start = origin + _number(entry.get("t"))
            if entry.get("type") == "subagent":
                sender = last or caller
                if final := self.add_agent(entry, _origin(entry, origin, sender), sender):
                    running.append(final)
                continue
            latency = _number(entry.get("api_time"))
            end = start + (latency if latency >= 0 else usual_s)
            hashes = self._hashes(entry, lists, None if last else agent)
            turn = Turn(entry, len(self.turns), start, end, latency >= 0, hashes)
            done = [other for other in running if other.end <= start + ROUNDING_S]
            running = [other for other in running if other.end > start + ROUNDING_S]
            if before := last or caller:
                self._link(turn, max([before, *done], key=lambda other: other.end), last)
            self.turns.append(turn)
            last = turn
        return last

    def _link(self, turn: Turn, before: Turn, own: Turn | None) -> None:
        """think_time counts from the agent's own last timed request, so it may not be the pause."""
        stated = _number(turn.request.get("think_time"))
        turn.previous = before
        if before is own and before.timed and stated >= 0:
            turn.think_s = stated
        else:
            turn.think_s = max(turn.start - before.end, 0)
        if not before.timed:
            self.note(UNTIMED)

    def _hashes(self, request: Record, lists: IdLists, opens: Record | None) -> str:
        """`opens` is the agent whose first request this is."""
        if not (cell := request.get("hash_ids")):
            return ""
        try:
            runs = lists.parse(cell if isinstance(cell, str) else ",".join(cell))
        except (TypeError, ValueError):
            raise InputError(
                "A session's hash_ids are not whole numbers of up to 11 digits. Renumber them."
            ) from None
        if not self.local:
            return spelled(runs)
        first = runs[0].start
        if opens and first not in self.tools and (size := _number(opens.get("tool_tokens"))) > 0:
            kind = hashlib.sha256(repr(opens.get("subagent_type")).encode()).hexdigest()[:8]
            self.tools[first] = kind, parted(runs, int(size) // self.block)[0]
            self.note(COMMON_TOOLS)
        kind, tools = self.tools.get(first, ("", []))
        common = alike(runs, tools)
        own = spelled(parted(runs, common)[1], self.name)
        return f"{kind}:0-{common - 1} {own}" if common else own


def _origin(subagent: Record, origin: float, caller: Turn | None) -> float:
    """When a sub-agent's clock reads zero.

    In WEKA's own files its `t` is when it returned, `duration_ms` after the reply that called it.
    Other writers give its start, and some keep its requests on the session's clock.
    """
    stamp = _number(subagent.get("t"))
    first = next(iter(objects_in(subagent.get("requests"))), {})
    if _number(first.get("t")) >= stamp:
        return origin
    called = origin + stamp - _number(subagent.get("duration_ms")) / 1000
    return called if caller and called >= caller.end - ROUNDING_S else origin + stamp
