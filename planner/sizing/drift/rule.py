"""A plan's scaling rule on newer traffic. It is judged in every window, as it was planned."""

from dataclasses import dataclass, replace
from typing import Self

from planner.deployment import Autoscale
from planner.metrics.notices import Code, Notice
from planner.sizing.drift.results import RuleCheck
from planner.sizing.fleets import FleetDescriber
from planner.sizing.results.autoscaling import Autoscaling
from planner.sizing.rule_search import under_rule
from planner.sizing.search import Search
from planner.sizing.trial import Evaluator, Trial


@dataclass(frozen=True)
class PlannedRule:
    planned: Autoscaling
    describer: FleetDescriber
    search: Search

    @classmethod
    def of(cls, planned: Autoscaling, describer: FleetDescriber, like: Search) -> Self:
        question = replace(describer.question, slo_window=f"{planned['window_s']:.12g}s")
        evaluator = Evaluator(describer.trace, question.objectives())
        search = Search(evaluator, like.designs, lambda t: map(evaluator.run, t), tick=like.tick)
        return cls(planned, FleetDescriber(describer.trace, question, describer.origin), search)

    @property
    def rule(self) -> Autoscale:
        return Autoscale.parse(self.planned["rule"])

    def scaling(self, fixed: Trial, ceiling: int | None = None) -> Trial:
        """The same design and conditions, under the rule."""
        design = under_rule(fixed.design, replace(self.rule, max=ceiling or self.rule.max))
        return replace(fixed, design=design, replicas=self.planned["start_replicas"])

    def check(self, actual: Trial) -> tuple[RuleCheck, list[Notice]]:
        trial = self.scaling(actual)
        fleet, notices = self.describer.describe_replay(trial, self.describer.replay(trial))
        predicted = fleet["predicted"]
        found: RuleCheck = {
            "rule": self.planned["rule"],
            "met": fleet["met"],
            "window_s": self.planned["window_s"],
            "slo": predicted["slo"],
            "gpu_hours": predicted["gpu_hours"],
            "replica_count": predicted["replica_count"],
            "planned_replica_count": self.planned["replica_count"],
        }
        return found, [notice for notice in notices if notice.code == Code.AUTOSCALING]

    def holds(self, fixed: Trial, ceiling: int | None = None) -> bool:
        return self.search.outcome(self.scaling(fixed, ceiling)).met
