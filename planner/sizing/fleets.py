"""A fleet as a plan describes it: settings, commands, cost and predicted figures."""

import shlex
from dataclasses import dataclass, field, replace
from typing import Any

from planner.engines import launch_command
from planner.metrics.buckets import as_sent
from planner.metrics.notices import Notice
from planner.metrics.results import SloRow
from planner.metrics.summary import summary_and_notices
from planner.metrics.verdict import backlog_row, finite
from planner.replay import Replay, explains_quickly, replay
from planner.sizing.design import pool_gpus
from planner.sizing.question import Origin, Question, as_flags
from planner.sizing.results.fleets import FleetSpec, JudgedFleet, PredictedFleet
from planner.sizing.trial import Conditions, Outcome, Trial
from planner.trace.trace import Trace

HOURS_PER_MONTH = 730


def fleet_spec(trial: Trial) -> FleetSpec:
    deployment = trial.deployment
    gpu, split, prefill = deployment.gpu, deployment.split, deployment.prefill_pool
    labels = list(dict.fromkeys(each.label if each else "GPU" for each in pool_gpus(deployment)))
    return {
        "gpus": trial.gpus,
        "gpu": gpu.name if gpu else None,
        "gpu_label": labels[0] if len(labels) == 1 else f"mixed {' and '.join(labels)}",
        "scheduler": deployment.scheduler,
        "replicas": deployment.replicas,
        "tp": split.tp,
        "dp": split.dp,
        "ep": split.ep,
        "pp": split.pp,
        "nodes": deployment.nodes if gpu else None,
        "max_num_seqs": deployment.max_num_seqs,
        "max_num_batched_tokens": deployment.max_num_batched_tokens,
        "router": deployment.router,
        "kv_offloading_size": deployment.kv_offloading_size or None,
        "prefill_replicas": deployment.prefill_replicas,
        "prefill_tp": prefill.split.tp if prefill else None,
        "prefill_dp": prefill.split.dp if prefill else None,
        "prefill_ep": prefill.split.ep if prefill else None,
        "prefill_pp": prefill.split.pp if prefill else None,
        "prefill_nodes": prefill.nodes if prefill and prefill.gpu else None,
        "cost_per_month": trial.hourly * HOURS_PER_MONTH if trial.hourly else None,
        "settings": trial.design.flags(trial.replicas),
    }


def judged_fleet(trial: Trial, outcome: Outcome) -> JudgedFleet:
    """A fleet that was replayed to the end, and its verdict."""
    checks = verdicts(outcome)
    return {**fleet_spec(trial), "met": outcome.met, "use": finite(outcome.use), "slo": checks}


def verdicts(outcome: Outcome) -> list[SloRow]:
    checks = [check.to_json() for check in outcome.checks]
    return [*checks, backlog_row(outcome.growth_per_s)] if outcome.growth_per_s else checks


@dataclass(frozen=True)
class FleetDescriber:
    trace: Trace
    question: Question
    origin: Origin
    _described: dict[Trial, tuple[PredictedFleet, list[Notice]]] = field(default_factory=dict)

    def replay(self, trial: Trial, **options: Any) -> Replay:
        cost = trial.design.cost.scaled(trial.conditions.slowdown(trial.design))
        return replay(trial.of_trace.traffic(self.trace), trial.deployment, cost, **options)

    def replay_command(self, trial: Trial) -> str:
        slo = {"slo": self.question.slo, "slo_window": self.question.slo_window}
        return self.origin.command("replay", as_flags(trial.design.flags(trial.replicas) | slo))

    def check_command(self, fleet: Trial, margins: Conditions) -> str:
        """The replay that exits with 3 unless the fleet keeps every promise."""
        slower, question = margins.band_position * fleet.design.cost.band, self.question
        flags = {
            "slower_steps": f"{100 * slower:.12g}%" if slower else None,
            "headroom": question.headroom if margins.load > 1 else None,
            "spare": question.spare or None,
        }
        return f"{self.replay_command(fleet)} {shlex.join(as_flags(flags))}".rstrip()

    def describe(self, trial: Trial, result: Replay | None = None) -> PredictedFleet:
        """`result` is its explained replay, if that is at hand."""
        return self._replayed(trial, result)[0]

    def notices(self, trial: Trial) -> list[Notice]:
        return self._replayed(trial)[1]

    def _replayed(
        self, trial: Trial, result: Replay | None = None
    ) -> tuple[PredictedFleet, list[Notice]]:
        if trial not in self._described:
            explain = explains_quickly(self.trace, trial.deployment)
            result = result if result and explain else self.replay(trial, explain=explain)
            self._described[trial] = self.describe_replay(trial, result)
        return self._described[trial]

    def describe_replay(self, trial: Trial, result: Replay) -> tuple[PredictedFleet, list[Notice]]:
        question, deployment = self.question, trial.deployment
        predicted, notices = summary_and_notices(result, question.objectives())
        # An autoscaled fleet is as large as its peak, and costs what its mean does.
        size = predicted["replica_count"]
        fleet = fleet_spec(replace(trial, replicas=size["peak"]))
        hourly = trial.design.hourly(size["mean"])
        fleet["settings"] = trial.design.flags(trial.replicas)
        fleet["cost_per_month"] = hourly * HOURS_PER_MONTH if hourly else None
        output = int(result.generated[result.completed].sum()) * deployment.parallel_samples
        prompt = int(self.trace.prompt_tokens[result.completed].sum())
        # A fleet that is sized for the busiest stretch is paid for in the quiet ones too.
        prompt_rate, output_rate = self.trace.whole_log_rates or (1, 1)
        tokens = prompt * prompt_rate + output * output_rate
        # The fleet is paid for while traffic arrives; it does not stop to drain between traces.
        hours = (as_sent(result).span_s or predicted["duration_s"]) / 3600
        spent = (hourly or 0) * hours * 1e6
        described: PredictedFleet = {
            **fleet,
            "model": deployment.model.name if deployment.model else None,
            "met": all(check["met"] for check in predicted["slo"]),
            "price_per_gpu_hour": trial.hourly / trial.gpus if trial.hourly else None,
            "price_is_example": any(question.price_of(g)[1] for g in pool_gpus(deployment)),
            "cost_per_million_tokens": spent / tokens if spent and tokens else None,
            "cost_per_million_output_tokens": spent / output / output_rate
            if spent and output
            else None,
            "cost_is_of_whole_log": self.trace.whole_log_rates is not None,
            "launch_command": launch_command(deployment),
            "replay_command": self.replay_command(trial),
            "predicted": predicted,
        }
        return described, notices
