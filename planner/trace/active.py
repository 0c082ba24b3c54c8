"""`--active-sessions`: steady traffic drawn from a trace's sessions, which can be drawn again."""

import copy
from dataclasses import dataclass, field, fields, replace

from planner.trace.draw import SessionPool
from planner.trace.options import MAX_PAUSE_S, Shape, parse_duration
from planner.trace.trace import Trace

SHORTEST_S, LONGEST_S = 60, 1800  # by default a draw lasts as long as its trace, within these
RAMP = 0.2  # of that time


@dataclass(frozen=True)
class Draw:
    pool: SessionPool
    duration_s: float
    ramp_s: float

    def active(self, count: int) -> "ActiveSessions":
        trace = self.pool.active(count, self.duration_s, self.ramp_s)
        columns = {item.name: getattr(trace, item.name) for item in fields(Trace)}
        return ActiveSessions(**columns, active=count, draw=self)

    def again(self, seed: int) -> "Draw":
        """From the same sessions, with clients at other points in them."""
        pool = copy.copy(self.pool)
        pool.seed = (pool.seed + 1 + seed) % 2**32
        return replace(self, pool=pool)


@dataclass(frozen=True, kw_only=True)
class ActiveSessions(Trace):
    active: int
    draw: Draw = field(repr=False)


def draw_of(trace: Trace, shape: Shape) -> Draw:
    usual_s = min(max(round(trace.span_s), SHORTEST_S), LONGEST_S)
    duration_s = _seconds(shape.duration, "--duration", usual_s)
    pause_s = _seconds(shape.max_pause, "--max-pause", MAX_PAUSE_S)
    ramp_s = _seconds(shape.ramp, "--ramp", RAMP * duration_s)
    return Draw(SessionPool(trace, pause_s, shape.seed), duration_s, ramp_s)


def keep_active(trace: Trace, shape: Shape) -> Trace:
    if shape.active_sessions is None:
        return trace
    if (shape.rate_scale, shape.copies) != (1, 1):
        trace = trace.warn(
            "--active-sessions sets the load. --rate-scale and --copies changed only the sessions "
            "that it draws from."
        )
    return draw_of(trace, shape).active(shape.active_sessions)


def _seconds(text: str | None, flag: str, default: float) -> float:
    return parse_duration(text, flag) if text else default
