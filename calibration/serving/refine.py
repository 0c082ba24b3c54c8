"""Adjusts a profile to runs measured on the user's own server."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import TypedDict

import numpy as np

from calibration.serving.descent import STEPS_PER_JACOBIAN, Descent
from calibration.serving.predict import Pricing, shortened
from calibration.serving.runs import FEWEST_IN_PART, BenchmarkRun, Sent
from calibration.serving.validation import Compared, Errors, compare, errors
from planner.cost.bundled import profile_name
from planner.cost.profile import SAME_ERROR, Cost, Profile, Target, Withheld, model_label
from planner.cost.roofline import Rank
from planner.cost.select import costs_of, target_of
from planner.cost.step import Floats, StepCost
from planner.deployment import Deployment
from planner.engines import deploy
from planner.errors import InputError

# Terms that move together. Two more multipliers scale the curve's base and its rise.
TERM_GROUPS = {
    "reading KV": ("kv_token_ms", "window_kv_token_ms"),
    "prefill attention": ("pair_ms", "window_pair_ms"),
    "per sequence": ("sequence_ms", "host_sequence_ms"),
    "front end": ("frontend_ms", "frontend_token_ms", "frontend_sequence_ms"),
    "launches": ("launch_ms",),
}
MULTIPLIERS = ("smallest step", "per token", *TERM_GROUPS)
ROUNDS = 2
# Over the band, since a surer profile takes more to move; and per run, since the runs of one
# benchmark share their quirks and more of them do not average those out.
PRIOR = 0.05
NARROWEST_BAND = 0.05  # servers of one kind differ by about this much


class Refinement(TypedDict):
    """One of the `profiles` of `calibrate refine --json`."""

    name: str
    band: float
    multipliers: dict[str, float]
    before: Errors
    after: Errors


@dataclass(frozen=True)
class Refined:
    profile: Profile
    multipliers: dict[str, float]
    before: Errors  # errors on runs that the fit did not see
    after: Errors

    def to_json(self) -> Refinement:
        return {
            "name": self.profile.name,
            "band": self.profile.band,
            "multipliers": self.multipliers,
            "before": self.before,
            "after": self.after,
        }

    def warnings(self) -> list[str]:
        return list(self.profile.caveats)


def refine(
    runs: Sequence[BenchmarkRun], pricing: Pricing, origin: str, progress: Callable[[float], None]
) -> list[Refined]:
    """One new profile for each model, GPU and TP among the scored runs."""
    by_target = targets(runs)
    folds = {key: _folds(members, key[1]) for key, members in by_target.items()}
    fits = sum(1 + len(held_out) for held_out in folds.values())
    total, done = fits * ROUNDS * (len(MULTIPLIERS) + STEPS_PER_JACOBIAN + 2), count(1)
    return [
        _refine(members, folds[key], pricing, origin, lambda: progress(next(done) / total))
        for key, members in by_target.items()
    ]


def targets(runs: Sequence[BenchmarkRun]) -> dict[tuple[str, Target], list[BenchmarkRun]]:
    by_target = defaultdict(list)
    for run in (run for run in runs if run.scored):
        deployment = deploy(run.settings)
        if not (deployment.gpu and (target := target_of(deployment))):
            raise InputError("A profile is for one model and GPU. Give --model and --gpu.")
        if deployment.pipeline_parallel_size > 1:
            raise InputError(
                f"{run.name} ran in a pipeline, and a profile holds the cost of a model in one "
                "stage. Refine on runs without --pipeline-parallel-size; `servecast validate` "
                "takes these."
            )
        if deployment.draft_method not in (None, "ngram"):
            raise InputError(
                f"{run.name} ran with a draft model, and a profile holds the cost of the target "
                "alone. Refine on runs without speculation; `servecast validate` takes these."
            )
        by_target[profile_name(deployment.gpu.name, costs_of(deployment)), target].append(run)
    if not by_target:
        raise InputError("No run is marked as scored, so there is nothing to fit.")
    return by_target


def _folds(runs: list[BenchmarkRun], target: Target) -> list[list[BenchmarkRun]]:
    """What to hold out: a log's later half, or each half of a table's length mixes in turn."""
    if len(runs) < 2:
        raise InputError(
            f"Too little was measured of {target} to hold some out. "
            f"Give two runs, or over {FEWEST_IN_PART} requests."
        )
    if isinstance(runs[0].load, Sent):
        return [runs[len(runs) // 2 :]]
    mixes = list(dict.fromkeys(run.mix for run in runs))
    if len(mixes) == 1:
        return [runs[::2], runs[1::2]]
    return [[run for run in runs if run.mix in mixes[half::2]] for half in (0, 1)]


def _refine(
    runs: list[BenchmarkRun],
    folds: list[list[BenchmarkRun]],
    pricing: Pricing,
    origin: str,
    tick: Callable[[], None],
) -> Refined:
    deployment = deploy(runs[0].settings)
    model, gpu, base = deployment.model, deployment.gpu, pricing(deployment)
    assert model and gpu
    rank = Rank(model, gpu, deployment.split)

    def adjusted(multipliers: Floats) -> Pricing:
        cost = replace(base, step=rank.floored(_scaled(base.step, multipliers.tolist())))
        return lambda _: cost

    def fit(seen: list[BenchmarkRun]) -> Floats:
        prior = PRIOR * len(seen) / max(base.band, NARROWEST_BAND)
        descent = Descent([shortened(run, 1000) for run in seen], adjusted, prior, tick)
        return descent.fit(len(MULTIPLIERS), ROUNDS)

    after: list[Compared] = []
    for held_out in folds:
        unseen = set(map(id, held_out))
        after += compare(held_out, adjusted(fit([run for run in runs if id(run) not in unseen])))
    before = compare([one.run for one in after], lambda _: base)
    multipliers = fit(runs)
    cost: Cost = adjusted(multipliers)(deployment)
    held_out_error = errors(_steady(after))
    caveats: tuple[str, ...] = ()
    if len({run.mix for run in runs}) < 3 or isinstance(runs[0].load, Sent):
        caveats = (
            f"The profile was refined on one kind of traffic ({origin}). For other traffic it is "
            f"as sure as {base.profile.name}, ±{base.band:.0%}.",
        )
    server = profile_name(gpu.name, costs_of(deployment))
    profile = Profile(
        name=f"{server}-{model_label(model)}-tp{deployment.tp}{_variant(deployment)}-refined",
        source="measured",
        gpu=gpu.name,
        engine="the server that was benchmarked",
        band=round(max(NARROWEST_BAND, float(np.quantile([c.miss for c in after], 0.9))), 3),
        coverage=base.profile.coverage,
        held_out_error={metric: round(e["error"], 4) for metric, e in held_out_error.items()},
        provenance=(f"{base.profile.name}, refined on {len(runs)} runs from {origin}.",),
        caveats=caveats,
        target=target_of(deployment),
        step=cost.step,
        scheduler=costs_of(deployment),
    )
    both = errors(_steady(before)), held_out_error
    was, now = (np.mean([e["error"] for e in of.values()]) for of in both)
    if now > was + SAME_ERROR:
        worse = f"It predicts held-out runs worse than {base.profile.name}. Check the engine flags."
        profile = replace(profile, withheld=Withheld(worse))
    return Refined(profile, dict(zip(MULTIPLIERS, multipliers.tolist(), strict=True)), *both)


def _steady(compared: list[Compared]) -> list[Compared]:
    return [one for one in compared if not one.run.saturated] or compared


def _variant(deployment: Deployment) -> str:
    assert deployment.model
    words = {
        f"-dp{deployment.data_parallel_size}": deployment.data_parallel_size > 1,
        f"-{deployment.model.quantization}": deployment.model.quantization != "none",
        f"-kv-{deployment.model.kv_cache_dtype}": deployment.model.kv_cache_dtype != "auto",
    }
    return "".join(word for word, holds in words.items() if holds)


def _scaled(cost: StepCost, multipliers: list[float]) -> StepCost:
    base, rise, *others = multipliers
    for terms, multiplier in zip(TERM_GROUPS.values(), others, strict=True):
        cost = replace(cost, **{name: getattr(cost, name) * multiplier for name in terms})
    curve, shared = (
        tuple(base * times[0] + rise * (ms - times[0]) for ms in times)
        for times in (cost.curve_ms, cost.shared_ms)
    )
    return replace(cost, curve_ms=curve, shared_ms=shared)
