"""The flags that state an SLO."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option

from planner.deployment.slo import Objective, parse_slo

SLO_MISSED = 3


@dataclass(frozen=True)
class SloOptions:
    slo: Annotated[
        list[str] | None,
        Option(
            metavar="OBJECTIVE",
            help="Such as ttft.p99=500ms, 99%:ttft=500ms,tpot=50ms, e2e.mean=5s@tenant=NAME, "
            "session.p90=20m or session.p90=1.2x. Repeat it for more.",
        ),
    ] = None
    slo_window: Annotated[
        str | None, Option(metavar="DURATION", help="Require the SLO in every window, such as 5m.")
    ] = None

    def parse(self) -> list[Objective]:
        return parse_slo(self.slo, self.slo_window)
