"""A fleet as a plan describes it: settings, commands, cost and predicted figures."""

from dataclasses import dataclass, field
from typing import Any

from planner.engines import launch_command
from planner.metrics.summary import summarize
from planner.metrics.verdict import backlog_row, finite
from planner.replay import Replay, explains_quickly, replay
from planner.sizing.question import Origin, Question, as_flags
from planner.sizing.space import pool_gpus
from planner.sizing.trial import Outcome, Trial
from planner.trace.trace import Trace

HOURS_PER_MONTH = 730


def fleet_spec(trial: Trial) -> dict[str, Any]:
    deployment = trial.deployment
    gpu = deployment.gpu
    labels = list(dict.fromkeys(each.label if each else "GPU" for each in pool_gpus(deployment)))
    return {
        "gpus": trial.gpus,
        "gpu": gpu and gpu.name,
        "gpu_label": labels[0] if len(labels) == 1 else f"mixed {' and '.join(labels)}",
        "scheduler": deployment.scheduler,
        "replicas": deployment.replicas,
        "tp": deployment.tp,
        "max_num_seqs": deployment.max_num_seqs,
        "max_num_batched_tokens": deployment.max_num_batched_tokens,
        "router": deployment.router,
        "prefill_replicas": deployment.prefill_replicas,
        "cost_per_month": trial.hourly and trial.hourly * HOURS_PER_MONTH,
        "settings": trial.design.flags(trial.replicas),
    }


def judged_fleet(trial: Trial, outcome: Outcome) -> dict[str, Any]:
    """A fleet that was replayed to the end, and its verdict."""
    checks = [check.to_json() for check in outcome.checks]
    if outcome.growth_per_s:
        checks.append(backlog_row(outcome.growth_per_s))
    return fleet_spec(trial) | {"met": outcome.met, "use": finite(outcome.use), "slo": checks}


@dataclass(frozen=True)
class FleetDescriber:
    trace: Trace
    question: Question
    origin: Origin
    _described: dict[Trial, dict[str, Any]] = field(default_factory=dict)

    def replay(self, trial: Trial, **options: Any) -> Replay:
        conditions, design = trial.conditions, trial.design
        cost = design.cost.scaled(conditions.slowdown(design))
        return replay(conditions.traffic(self.trace), trial.deployment, cost, **options)

    def describe(self, trial: Trial) -> dict[str, Any]:
        """`predicted` is what `servecast replay --json` prints for `replay_command`."""
        if trial not in self._described:
            result = self.replay(trial, explain=explains_quickly(self.trace, trial.deployment))
            self._described[trial] = self.describe_replay(trial, result)
        return self._described[trial]

    def describe_replay(self, trial: Trial, result: Replay) -> dict[str, Any]:
        question, deployment = self.question, trial.deployment
        predicted, fleet = summarize(result, question.objectives()), fleet_spec(trial)
        flags = fleet["settings"] | {"slo": question.slo, "slo_window": question.slo_window}
        output = int(result.generated[result.completed].sum()) * deployment.parallel_samples
        tokens = output + int(self.trace.prompt_tokens[result.completed].sum())
        # The fleet is paid for while traffic arrives; it does not stop to drain between traces.
        hours = (self.trace.span_s or predicted["duration_s"]) / 3600
        spent = trial.hourly and trial.hourly * hours * 1e6
        return fleet | {
            "model": deployment.model and deployment.model.name,
            "met": all(check["met"] for check in predicted["slo"]),
            "price_per_gpu_hour": trial.hourly and trial.hourly / trial.gpus,
            "price_is_example": any(question.price_of(g)[1] for g in pool_gpus(deployment)),
            "cost_per_million_tokens": spent / tokens if spent and tokens else None,
            "cost_per_million_output_tokens": spent / output if spent and output else None,
            "launch_command": launch_command(deployment),
            "replay_command": self.origin.command("replay", as_flags(flags)),
            "predicted": predicted,
        }
