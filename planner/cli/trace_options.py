"""The trace argument, and the flags that read and shape it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from planner.trace.trace import Trace


@dataclass(frozen=True)
class TraceOptions:
    paths: Annotated[list[Path], Argument(metavar="TRACE...", help="Request logs.")]
    tokens_per_hash: Annotated[int | None, Option(help="Tokens per hash_ids entry.")] = None
    rate_scale: Annotated[float, Option(help="Divide arrival times by this.")] = 1.0
    seed: Annotated[int, Option(help="Seed for whatever is drawn at random.")] = 0

    def load(self) -> "Trace":
        from planner.trace.read import ReadOptions, read_trace
        from planner.trace.shape import scale_rate

        trace = read_trace(self.paths, ReadOptions(self.tokens_per_hash))
        return scale_rate(trace, self.rate_scale)
