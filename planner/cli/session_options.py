"""The flags of `trace generate` that make sessions."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from planner.errors import InputError, check_range
from planner.trace.options import MAX_PAUSE_S, parse_duration

if TYPE_CHECKING:
    from planner.trace.curve import LoadCurve
    from planner.trace.draw import SessionPool
    from planner.trace.trace import Trace


def _flag(metavar: str, text: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=text, show_default=False)


@dataclass(frozen=True)
class SessionOptions:
    active_sessions: Annotated[int | None, _flag("N", "Keep N sessions active.")] = None
    session_rate: Annotated[float | None, _flag("PER_S", "Start sessions at this rate.")] = None
    sessions: Annotated[int | None, _flag("N", "Start N whole sessions within --duration.")] = None
    recorded: Annotated[
        list[Path] | None, _flag("TRACE", "Draw the sessions from this log.", "--from")
    ] = None
    turns: Annotated[float | None, _flag("N", "Mean turns in a session.")] = None
    think: Annotated[str | None, _flag("TIME", "Mean pause before a turn, such as 5s.")] = None
    common_prefix: Annotated[
        int | None, _flag("TOKENS", "The system prompt that all sessions start with.")
    ] = None
    max_pause: Annotated[
        str | None, _flag("TIME", f"Shorten longer pauses to this; by default {MAX_PAUSE_S:g}s.")
    ] = None
    ramp: Annotated[
        str | None, _flag("TIME", "Sessions under way at the start join over this long.")
    ] = None

    @property
    def given(self) -> bool:
        return any(getattr(self, field.name) is not None for field in fields(self))

    def generate(
        self,
        preset: str | None,
        rate: float | None,
        duration_s: float,
        seed: int,
        curve: "LoadCurve | None",
    ) -> "Trace":
        """`rate` is in requests per second."""
        if curve and (self.active_sessions is not None or self.sessions is not None):
            raise InputError("A --load-curve sets a rate. Give --session-rate or --rate instead.")
        amounts = [self.active_sessions, self.session_rate, self.sessions, rate]
        if len(amounts) - amounts.count(None) != 1:
            raise InputError(
                "Say how many sessions there are with one of --active-sessions, --session-rate, "
                "--sessions and --rate."
            )
        if self.sessions is not None and self.ramp:
            raise InputError("With --sessions, none is under way at the start. Leave out --ramp.")
        check_range("--rate", rate, 1e-6, 10**9)
        pool, ramp_s = self._pool(preset, seed), parse_duration(self.ramp or "0", "--ramp")
        if self.active_sessions is not None:
            return pool.active(self.active_sessions, duration_s, ramp_s)
        if self.sessions is not None:
            return pool.whole(self.sessions, duration_s)
        per_s = rate * len(pool) / len(pool.trace) if rate else self.session_rate
        return pool.at_rate(per_s or 0, duration_s, ramp_s, curve)

    def _pool(self, preset: str | None, seed: int) -> "SessionPool":
        from planner.trace.draw import SessionPool
        from planner.trace.generate import made_up_sessions
        from planner.trace.read import read_trace

        cap = parse_duration(self.max_pause, "--max-pause") if self.max_pause else MAX_PAUSE_S
        if not self.recorded:
            think_s = parse_duration(self.think, "--think") if self.think else None
            made = made_up_sessions(preset or "chat", self.turns, think_s, self.common_prefix, seed)
            return SessionPool(made, cap, seed)
        if any(value is not None for value in (preset, self.turns, self.think, self.common_prefix)):
            raise InputError(
                "Sessions drawn --from a log keep their own turns, pauses and prompts. Leave out "
                "--preset, --turns, --think and --common-prefix."
            )
        return SessionPool(read_trace(self.recorded), cap, seed)
