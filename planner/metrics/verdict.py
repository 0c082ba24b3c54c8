"""Whether a replay meets its SLO."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from planner.metrics.samples import samples
from planner.replay import Replay
from planner.slo import Objective


@dataclass(frozen=True)
class Check:
    objective: Objective
    value_ms: float  # infinite where unserved requests decide it

    @property
    def met(self) -> bool:
        return self.value_ms <= self.objective.limit_ms

    @property
    def use(self) -> float:
        """The share of the limit that is used up."""
        return self.value_ms / self.objective.limit_ms

    def to_json(self) -> dict[str, Any]:
        return {
            "slo": str(self.objective),
            "limit_ms": self.objective.limit_ms,
            "value_ms": self.value_ms if math.isfinite(self.value_ms) else None,
            "met": self.met,
        }


def check(replay: Replay, objectives: Sequence[Objective]) -> list[Check]:
    pools = {metric: samples(replay, metric) for metric in {o.metric for o in objectives}}
    return [Check(o, pools[o.metric].statistic(o.percentile) or 0.0) for o in objectives]
