"""What a calibration changed, against the bundled profile and for the next plan."""

import shlex
from dataclasses import asdict
from typing import TypedDict

from calibration.harness.shapes import BatchShape, Requests
from calibration.steps.composed import bundled_cost, served_ms
from planner.catalog.gpus import GPUS
from planner.catalog.methods import with_precision
from planner.catalog.model import Model
from planner.catalog.models import MODELS
from planner.catalog.shard import work_window
from planner.cost.profile import Cost, Profile, Target
from planner.cost.select import Costs
from planner.cost.step import StepCost
from planner.engines import deploy
from planner.sizing.question import as_flags

EXAMPLE = Target("llama-3.1-8b")  # on which kernel times are compared
CONTEXT, DECODES, PROMPT = 1000, 64, 2048  # of the typical steps, where the profile covers them


class Summary(TypedDict):
    """The `summary` of each of the `profiles` that a calibration prints with `--json`."""

    bundled: str | None  # the profile that it was compared with
    bundled_band: float | None
    band: float
    changes: dict[str, float]  # the time of typical steps over the bundled profile's, less one
    default: bool
    reason: str | None  # why it is not the default
    next: str


def summarize(profile: Profile, model: Model | None = None, db: str | None = None) -> Summary:
    """`model` is the one that was measured, where its name does not say. `db` is `--db`."""
    target = profile.target or EXAMPLE
    if not model and target.model in MODELS:
        model = with_precision(MODELS[target.model], target.quantization, target.kv_cache_dtype)
    bundled = bundled_cost(model, profile.gpu, target.tp, None, profile.scheduler, **_ranks(target))
    own = Cost(profile.step, profile, profile.band) if profile.step else None
    if bundled and not own:
        scheduler = {"scheduler": profile.scheduler or "vllm", "gpu": profile.gpu}
        own = Costs(profile=profile).of(deploy({"model": target.model, **scheduler}))
    changes = {}
    if own and bundled and model:
        for label, shape in _typical(profile).items():
            times = (_ms(cost.step, shape, model, target) for cost in (own, bundled))
            changes[label] = round(next(times) / next(times) - 1, 4)
    found_by_plans = bool(model and profile.gpu != "cpu")
    reason = None
    if withheld := profile.withheld:
        remedy = "Measure again." if withheld.final else "`calibrate use` overrules this."
        reason = f"{withheld.reason} Plans use it only with --profile {profile.name}. {remedy}"
    if not (reason or found_by_plans):
        unknown = "a CPU's" if profile.gpu == "cpu" else "of a model that is known only by name"
        reason = f"Its steps are {unknown}, so a plan uses it only with --profile."
    command = _next(profile, target, found_by_plans) + (["--db", db] if db else [])
    return {
        "bundled": bundled.profile.name if bundled else None,
        "bundled_band": bundled.band if bundled else None,
        "band": own.band if own else profile.band,
        "changes": changes,
        "default": not reason,
        "reason": reason,
        "next": shlex.join(["servecast", *command]),
    }


def summary_lines(summary: Summary, stored: bool = True) -> list[tuple[str, str]]:
    band, before = f"±{summary['band']:.0%}", summary["bundled_band"]
    changed = "No bundled profile prices this model on this device."
    if before is not None:
        changes = (f"{label} {change:+.0%}" for label, change in summary["changes"].items())
        changed = f"Step time against the bundled {summary['bundled']}: {'; '.join(changes)}."
        if band == f"±{before:.0%}":
            band = f"Stays at {band}"
        else:
            verb = "Narrowed" if summary["band"] < before else "Widened"
            band = f"{verb} from ±{before:.0%} to {band}"
    used = f"Yes{'' if stored else ', once saved'}. Plans use it until a newer one is stored."
    if not summary["default"]:
        used = f"No. {summary['reason']}"
    return [("Changed", changed), ("Band", f"{band}."), ("Default", used)]


def _typical(profile: Profile) -> dict[str, BatchShape]:
    covered = profile.coverage
    decodes = min(DECODES, covered.sequences) if covered else DECODES
    prompt = max(2, min(PROMPT, covered.tokens)) if covered else PROMPT
    of = "" if profile.target else f" of {EXAMPLE.model}"
    return {
        f"one decode{of}": BatchShape((Requests(1, 1, CONTEXT),)),
        f"{decodes} decodes": BatchShape((Requests(decodes, 1, CONTEXT),)),
        f"a prompt of {prompt:,} tokens": BatchShape((Requests(1, prompt, 0),)),
    }


def _ms(cost: StepCost, shape: BatchShape, model: Model, target: Target) -> float:
    work, ranks = shape.work(work_window(model)), target.data_parallel_size
    return float(served_ms(cost, work, cost.gpu_ms(work), ranks * shape.tokens))


def _ranks(target: Target) -> dict[str, object]:
    """The flags of its layout that are not at their defaults."""
    names = ("data_parallel_size", "enable_expert_parallel")
    return {name: value for name, value in _unusual(target).items() if name in names}


def _unusual(target: Target) -> dict[str, object]:
    usual = asdict(EXAMPLE)
    return {name: value for name, value in asdict(target).items() if value != usual[name]}


def _next(profile: Profile, target: Target, found_by_plans: bool) -> list[str]:
    """Words in capitals are for the user to fill in."""
    named = target.model if profile.target and target.model in MODELS else "MODEL"
    if profile.withheld and profile.withheld.final:  # either of these takes every kind of step
        on_server = profile.scheduler not in ("", "vllm")
        how = (
            ["endpoint", "URL", "--gpu", profile.gpu] if on_server else ["run", "--engine", "vllm"]
        )
        return ["calibrate", *how, "--model", named, "--tp", str(target.tp)]
    if profile.withheld:
        return ["calibrate", "use", profile.name]
    engine = {"scheduler": profile.scheduler} if profile.scheduler not in ("", "vllm") else {}
    flags: dict[str, object] = {"profile": profile.name, "tp": target.tp, "kv_cache_tokens": "N"}
    if found_by_plans:
        gpu = profile.gpu if profile.gpu in GPUS else "DATASHEET"
        layout = {"tp": target.tp} | _unusual(target) if profile.target else {}
        flags = {"model": named, "gpu": gpu} | layout | {"model": named}
    return ["plan", "TRACE", *as_flags(flags | engine), "--slo", "ttft.p99=500ms"]
