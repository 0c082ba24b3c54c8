"""Chooses the profile that prices a deployment's steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from planner.catalog.gpus import gpu_key
from planner.cost.bundled import ENGINES, bundled_profile
from planner.cost.compose import as_deployed, as_sampled, composed_cost
from planner.cost.profile import Cost, Profile, Target, model_label
from planner.cost.step import StepCost
from planner.deployment import Deployment
from planner.engines.registry import find_engine
from planner.errors import InputError

UNLIMITED = (
    "KV memory is taken as unlimited, so too few GPUs may seem to do. "
    "Give --kv-cache-tokens, or both --model and --gpu."
)


def target_of(deployment: Deployment) -> Target | None:
    model = deployment.model
    if not model:
        return None
    precision, split = (model.quantization, model.kv_cache_dtype), deployment.split
    return Target(model_label(model), split.tp, *precision, split.ep > 1, split.dp)


def costs_of(deployment: Deployment) -> str:
    """The engine whose step costs it takes: its own, or else vLLM's."""
    return deployment.scheduler if deployment.scheduler in ENGINES else ENGINES[0]


def scheduler_named(label: str) -> str:
    """The engine with costs of its own that a label such as 'vLLM 0.20.1' names, if any."""
    names = ((name, text) for name in ENGINES for text in (name, find_engine(name).label.lower()))
    return next((name for name, text in names if label.lower().startswith(text)), "")


@dataclass(frozen=True)
class Costs:
    """In order of precedence: a step cost, a profile, stored profiles, the bundled ones."""

    step: StepCost | None = None
    profile: Profile | None = None
    stored: Callable[[str], Sequence[Profile]] | None = None  # by GPU, newest first

    def of(self, deployment: Deployment) -> Cost:
        cost, pool = self._of_pool(deployment), deployment.prefill_pool
        if not pool or _hardware(pool) == _hardware(deployment):
            return cost
        prefill = self._of_pool(pool)
        caveats = tuple(dict.fromkeys(cost.caveats + prefill.caveats))
        return replace(cost, band=max(cost.band, prefill.band), caveats=caveats, prefill=prefill)

    def _of_pool(self, deployment: Deployment) -> Cost:
        if self.step:
            return Cost.given(self.step)
        profile, caveats = (self.profile, ()) if self.profile else self._best(deployment)
        gpu = deployment.gpu
        if gpu and gpu.name != gpu_key(profile.gpu):
            raise InputError(
                f"Profile {profile.name} is for {profile.gpu}, not {gpu.name}. Give --gpu "
                "its name or a datasheet with that name, or leave --gpu out."
            )
        if not profile.step:
            cost = composed_cost(profile, deployment)
            return replace(cost, caveats=cost.caveats + caveats)
        if profile.target:
            _check_target(profile.name, profile.target, deployment)
            stated = deployment.kv_cache_tokens or deployment.num_gpu_blocks_override
            if not (stated or (gpu and deployment.model)):
                caveats += (UNLIMITED,)
        caveats = (*profile.caveats, *_untimed_kind(profile), *caveats)
        cost = Cost(as_sampled(profile, deployment), profile, profile.band, caveats)
        return as_deployed(cost, deployment)

    def _best(self, deployment: Deployment) -> tuple[Profile, tuple[str, ...]]:
        """With a sentence on a stored profile that the user may have expected in its place."""
        wanted = target_of(deployment)
        if not (wanted and deployment.gpu):
            raise InputError("Give --model and --gpu, or else --step-cost or --profile.")
        stored = self.stored(deployment.gpu.name) if self.stored else ()
        engine, shape = costs_of(deployment), wanted.nameless()
        of_engine = [each for each in stored if each.scheduler in ("", engine)]
        exact = [each for each in of_engine if each.target and each.target.nameless() == shape]
        ranked = exact + [each for each in of_engine if each.kernels]
        best = next((each for each in ranked if not each.withheld), None)
        withheld = ranked[: ranked.index(best)] if best else ranked
        passed_over = [_not_default(each) for each in withheld]
        for other in () if best in exact else stored:
            if other.target and other.target.nameless().model == shape.model:
                passed_over.append(_measured_otherwise(other, wanted, engine))
        return best or bundled_profile(deployment.gpu, deployment.scheduler), tuple(passed_over[:1])


def _untimed_kind(profile: Profile) -> tuple[str, ...]:
    """Such a profile may have been stored as a default before they were withheld."""
    timed = profile.held_out_error.keys() & {"decode", "mixed", "prefill"}
    if not timed or ("decode" in timed and len(timed) > 1):
        return ()
    kind = "with a prefill" if "decode" in timed else "of decodes alone"
    return (
        f"Profile {profile.name} timed no step {kind}, so its error band says nothing of those. "
        "Measure again with `calibrate run --engine vllm`, or give --profile bundled.",
    )


def _not_default(profile: Profile) -> str:
    name, withheld = profile.name, profile.withheld
    assert withheld
    remedy = "" if withheld.final else f", and `calibrate use {name}` makes it the default"
    return (
        f"The measured profile {name} is not the default. {withheld.reason} "
        f"--profile {name} uses it{remedy}."
    )


def _measured_otherwise(profile: Profile, wanted: Target, engine: str) -> str:
    name = profile.name
    if profile.target and profile.target.nameless() != wanted.nameless():
        return f"The measured profile {name} does not price {wanted}: it is for {profile.target}."
    return (
        f"The measured profile {name} is for --scheduler {profile.scheduler}, not {engine}. "
        f"--profile {name} uses it all the same."
    )


def _hardware(pool: Deployment) -> tuple[object, ...]:
    return pool.gpu, pool.split


def _check_target(name: str, measured: Target, deployment: Deployment) -> None:
    wanted = target_of(deployment) or replace(measured, tp=deployment.tp)
    # Imported steps do not say how experts were split, so whoever names the profile decides.
    wanted = replace(wanted, enable_expert_parallel=measured.enable_expert_parallel)
    if measured.nameless() != wanted.nameless():
        only_tp = measured.nameless() == replace(wanted, tp=measured.tp).nameless()
        remedy = f"Give --tp {measured.tp}" if only_tp else "Match the deployment to it"
        raise InputError(
            f"Profile {name} is for {measured}, not {wanted}. {remedy}, or leave out --profile."
        )
