"""From a trace and a question to a plan: one JSON value that everything else is drawn from."""

import hashlib
import math
import re
import threading
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from planner import __version__
from planner.catalog.gpus import GPUS, Gpu
from planner.cost.select import Costs
from planner.errors import InputError, unknown
from planner.metrics import backlog
from planner.metrics.buckets import check_scope
from planner.sizing import FORMAT, evidence, stress
from planner.sizing.current import assess_current
from planner.sizing.fleets import FleetDescriber, judged_fleet
from planner.sizing.question import Origin, Question
from planner.sizing.search import Search
from planner.sizing.space import Space, build_space, design_of, pool_gpus
from planner.sizing.trial import Conditions, Evaluator, Trial
from planner.sizing.unattainable import Unattainable
from planner.sizing.workers import workers
from planner.trace.trace import Trace

SLOW_SIDES = (1.0, 0.5, 0.0)  # how much of the band to cover, if no fleet covers it all
MAX_RETRIES = 8
NOTABLE_REUSE = 0.15  # of prompt tokens
FIGURES = re.compile(r"[\d,.]+")

Plan = dict[str, Any]


class _Progress:
    """A search cannot count its replays ahead, so each stage creeps toward its share of the bar."""

    def __init__(self, report: Callable[[float], None] | None) -> None:
        self.report, self.thread = report, threading.current_thread()
        self.done = self.goal = 0.0

    def stage(self, goal: float) -> None:
        self.done, self.goal = self.goal, goal
        self.tick()

    def tick(self) -> None:
        if self.report and threading.current_thread() is self.thread:
            self.done += (self.goal - self.done) / 200
            self.report(self.done)


def make_plan(
    trace: Trace,
    question: Question,
    costs: Costs,
    *,
    origin: Origin = Origin(),  # noqa: B008
    cluster: str | None = None,
    progress: Callable[[float], None] | None = None,
) -> Plan:
    """Raises `Unattainable` if no fleet meets the SLO. `progress` hears from this thread only."""
    objectives, bar = question.objectives(), _Progress(progress)
    for objective in objectives:
        check_scope(trace, objective)
    if question.load() > 1 and not trace.span_s:
        raise InputError(
            "--headroom plays the trace faster, and its requests all arrive at once. Leave it "
            "out, and add requests with --copies."
        )
    space = build_space(trace, question, costs)
    today = question.today()
    current = None if today is None else design_of(today, question, costs)
    evaluator, describer = Evaluator(trace, objectives), FleetDescriber(trace, question, origin)
    with workers(evaluator, cluster) as run:
        by_cost, replicas = _by_cost(question, space), question.given().get("replicas")
        search = Search(evaluator, space.designs, run, by_cost, replicas, tick=bar.tick)
        bar.stage(0.4)
        found = search.cheapest(Conditions())
        if not found:
            raise Unattainable.of(search, Conditions(), describer, space.left_out)
        minimum = search.most_headroom(found)
        bar.stage(0.75)
        # Steps beyond what the profile measured widen its band.
        band = minimum.design.cost.band
        band_scale = (
            describer.describe(minimum)["predicted"]["profile"]["band"] / band
            if band > 1e-9
            else 1.0
        )
        span = _gpus_range(search, minimum, band_scale)
        robust = _robust(search, minimum, question.load(), band_scale)
        if not robust:
            raise Unattainable.of(search, Conditions(question.load()), describer, space.left_out)
        recommended = _with_spares(search, robust, question.spare)
        bar.stage(1.0)
        free = replace(search, replicas=None)
        candidates = evidence.candidates(search, minimum, recommended)
        current_fleet = current and assess_current(free, current, describer, costs)
        stressed = stress.stress_test(free, recommended, robust, describer)
        fewer = _one_fewer(search, minimum)
        replays = len({trial.to_completion() for trial in search.tried})
    least, chosen = describer.describe(minimum), describer.describe(recommended)
    plan = {
        "format": FORMAT,
        "servecast": __version__,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "minimum": least,
        "recommended": chosen,
        "gpus_range": span,
        "margins": {
            "slowdown": robust.conditions.slowdown(robust.design) - 1,
            "band": robust.design.cost.band * band_scale,
            "headroom": round(question.load() - 1, 9),
            "spare": question.spare,
        },
        "one_fewer": fewer,
        "current": current_fleet,
        **stressed,
        "search": {
            "minimized": "cost" if by_cost else "gpus",
            "designs": len(space.designs),
            "replays": replays,
            "left_out": space.left_out,
        },
        "candidates": candidates,
        **evidence.of_inputs(describer, recommended),
    }
    found_warnings = _merged(chosen["predicted"]["warnings"], least["predicted"]["warnings"])
    found_warnings += _warnings(plan, question, space) + _too_brief(plan, trace, recommended)
    found_warnings += _lost_prefixes(plan, question)
    plan["warnings"] = list(dict.fromkeys(found_warnings))
    bar.stage(1.0)
    return plan


def default_name(plan: Plan) -> str:
    """The same question about the same trace gets the same name."""
    fleet, inputs = plan["recommended"], plan["reproduce"]
    digest = hashlib.sha256(f"{inputs['command']} {inputs['trace_sha256']}".encode()).hexdigest()
    return "-".join(filter(None, (fleet["model"], fleet["gpu"], digest[:6])))


def _gpus(space: Space) -> list[Gpu | None]:
    families = {design.family: design.deployment for design in space.designs}
    return list(dict.fromkeys(gpu for each in families.values() for gpu in pool_gpus(each)))


def _by_cost(question: Question, space: Space) -> bool:
    gpus = _gpus(space)
    by_cost = question.minimize == "cost" or (not question.minimize and len(gpus) > 1)
    known = [*GPUS, *(gpu.name for gpu in gpus if gpu)]
    for name in question.prices():
        if name and name not in known:
            raise unknown("GPU in --price:", name, dict.fromkeys(known))
    for gpu in gpus:
        if by_cost and not question.price_of(gpu)[0]:
            named = f"{gpu.name}=" if gpu else ""
            raise InputError(
                f"Comparing costs needs a price. Give --price {named}DOLLARS_PER_HOUR."
            )
    return by_cost


def _gpus_range(search: Search, minimum: Trial, band_scale: float) -> list[int]:
    """The fewest GPUs of the minimum's type at each end of the error band."""
    if not any(design.cost.band for design in search.designs):
        return [minimum.gpus, minimum.gpus]
    gpu = minimum.design.deployment.gpu
    search = replace(search, designs=[d for d in search.designs if d.deployment.gpu == gpu])
    fast = (
        replace(search, lookback=1).cheapest(Conditions(band_position=-band_scale), minimum)
        or minimum
    )
    slow = _slowest(search, minimum, 1.0, band_scale) or minimum
    return [min(fast.gpus, minimum.gpus), slow.gpus]


def _slowest(search: Search, minimum: Trial, load: float, band_scale: float) -> Trial | None:
    """The cheapest fleet at the slowest step cost at which any can pass."""
    search = replace(search, at_least=search.expense(minimum))
    for band_position in (
        SLOW_SIDES if any(design.cost.band for design in search.designs) else (0.0,)
    ):
        if (conditions := Conditions(load, band_position * band_scale)) == minimum.conditions:
            return minimum
        if found := search.cheapest(conditions, minimum):
            return found
    return None


def _robust(search: Search, minimum: Trial, load: float, band_scale: float) -> Trial | None:
    found = _slowest(search, minimum, load, band_scale)
    if found and (found.design, found.replicas) != (minimum.design, minimum.replicas):
        return search.most_headroom(found)
    return found


def _with_spares(search: Search, robust: Trial, spare: int) -> Trial:
    """The fleet that is bought must itself pass, both at its margins and as things are expected."""
    first = robust.replicas + spare
    for replicas in range(first, first + (1 if search.replicas else MAX_RETRIES)):
        fleet = Trial(robust.design, replicas)
        outcomes = search.run((fleet, replace(robust, replicas=replicas)))
        if all(outcome.met for outcome in outcomes.values()):
            return fleet
    return Trial(robust.design, first)


def _one_fewer(search: Search, minimum: Trial) -> dict[str, Any] | None:
    if minimum.replicas == 1:
        return None
    fewer = replace(minimum, replicas=minimum.replicas - 1).to_completion()
    return judged_fleet(fewer, search.outcome(fewer))


def _merged(first: list[str], second: list[str]) -> list[str]:
    """The same warning about two fleets differs only in its figures, and is given once."""
    said = {FIGURES.sub("", text) for text in first}
    return first + [text for text in second if FIGURES.sub("", text) not in said]


def _warnings(plan: Plan, question: Question, space: Space) -> list[str]:
    margins, found = plan["margins"], list(space.untried)
    if not math.isclose(margins["slowdown"], margins["band"], abs_tol=1e-9):
        found.append(
            f"No candidate meets the SLO if steps are {margins['band']:.0%} slower, the slow end "
            "of the error band. The recommendation and the range cover only "
            f"{margins['slowdown']:.0%}. Loosen the SLO, or narrow the band with "
            "`servecast calibrate`."
        )
    if not plan["recommended"]["met"]:
        found.append("The recommended fleet misses the SLO at the central step cost.")
    compared = any(len(question.choices().get(name, ())) > 1 for name in ("gpu", "prefill_gpu"))
    if compared and any(question.price_of(gpu)[1] for gpu in _gpus(space)):
        found.append("GPU types were compared at example prices. Give your own with --price.")
    for fleet in (plan["minimum"], plan["recommended"]):
        if (
            (length := fleet["settings"].get("max_model_len"))
            and length != question.given().get("max_model_len")
            and "max_model_len" not in question.choices()
        ):
            found.append(
                f"At TP {fleet['tp']} the KV cache cannot hold the model's full length, so the "
                f"plan sets --max-model-len {length}. Longer requests will be refused."
            )
    return found


def _lost_prefixes(plan: Plan, question: Question) -> list[str]:
    fleet, traffic = plan["recommended"], plan["traffic"]
    hits = fleet["predicted"]["prefix_hit_rate"]
    reusable = (traffic["reusable_prefix_tokens"] or 0) / traffic["prompt_tokens"]
    decided = {"router", "enable_prefix_caching"} & {*question.given(), *question.choices()}
    if decided or fleet["replicas"] == 1 or reusable - hits < NOTABLE_REUSE:
        return []
    return [
        f"{reusable:.0%} of prompt tokens repeat an earlier prefix, and this fleet's caches hit "
        f"{hits:.0%}. --search router may find a smaller one."
    ]


def _too_brief(plan: Plan, trace: Trace, fleet: Trial) -> list[str]:
    """More traffic plays the trace faster, until it is only a burst."""
    grown = stress.GROWTH[-1] * (1 + plan["margins"]["headroom"])
    most = trace.span_s / backlog.longest_s(trace, fleet.design.cost.step)
    if not 0 < most < max(grown, plan["holds_to_load"]):
        return []
    pace = f"Played over {most:.2g}× as fast" if most > 1 else "Even at its own pace"
    return [
        f"{pace}, the trace is shorter than its slowest requests, so figures for more traffic "
        "than that are optimistic. Use a longer trace, or --copies."
    ]
