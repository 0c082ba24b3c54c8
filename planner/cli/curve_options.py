"""The flags of `trace generate` that make its rate follow a load curve."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from planner.errors import InputError
from planner.trace.options import parse_duration

if TYPE_CHECKING:
    from planner.trace.curve import LoadCurve


@dataclass(frozen=True)
class CurveOptions:
    load_curve: Annotated[
        Path | None,
        Option(metavar="FILE", help="Follow a table of start_s and rate_rps; --rate rescales it."),
    ] = None
    service: Annotated[
        str | None, Option(metavar="NAME", help="Which of that table's curves, if it has several.")
    ] = None
    curve_start: Annotated[
        str | None, Option(metavar="TIME", help="Begin this far into the curve, such as 2d.")
    ] = None

    def load(self, duration_s: float | None) -> "LoadCurve | None":
        from planner.trace.curve import read_curve

        if self.load_curve:
            start_s = parse_duration(self.curve_start or "0", "--curve-start")
            return read_curve(self.load_curve, self.service).part(start_s, duration_s)
        if self.service or self.curve_start:
            raise InputError("--service and --curve-start need a --load-curve FILE.")
        return None
