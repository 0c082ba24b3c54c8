"""Chooses the profile that prices a deployment's steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from planner.cost.bundled import bundled_profile
from planner.cost.compose import composed_cost
from planner.cost.profile import Cost, Profile, Target
from planner.cost.step import StepCost
from planner.errors import InputError
from planner.spec import Deployment


def target_of(deployment: Deployment) -> Target | None:
    model = deployment.model
    if not model:
        return None
    return Target(model.name, deployment.tp, model.quantization, model.kv_cache_dtype)


@dataclass(frozen=True)
class Costs:
    """In order of precedence: a step cost, a profile, stored profiles, the bundled ones."""

    step: StepCost | None = None
    profile: Profile | None = None
    stored: Callable[[str], Sequence[Profile]] | None = None  # by GPU, newest first

    def of(self, deployment: Deployment) -> Cost:
        cost, pool = self._of_pool(deployment), deployment.prefill_pool
        if not pool or (pool.gpu, pool.tp) == (deployment.gpu, deployment.tp):
            return cost
        prefill = self._of_pool(pool)
        caveats = tuple(dict.fromkeys(cost.caveats + prefill.caveats))
        return replace(cost, band=max(cost.band, prefill.band), caveats=caveats, prefill=prefill)

    def _of_pool(self, deployment: Deployment) -> Cost:
        if self.step:
            return Cost.given(self.step)
        profile = self.profile or self._best(deployment)
        gpu, target = deployment.gpu, target_of(deployment)
        if gpu and gpu.name != profile.gpu:
            raise InputError(f"Profile {profile.name} is for {profile.gpu}, not --gpu {gpu.name}.")
        if not profile.step:
            return composed_cost(profile, deployment)
        if profile.target and target and profile.target != target:
            raise InputError(
                f"Profile {profile.name} is for {profile.target}, not {target}. "
                "Match the deployment to it, or leave out --profile."
            )
        return Cost(profile.step, profile, profile.band, profile.caveats)

    def _best(self, deployment: Deployment) -> Profile:
        if not (deployment.model and deployment.gpu):
            raise InputError("Give --model and --gpu, or else --step-cost or --profile.")
        stored = self.stored(deployment.gpu.name) if self.stored else ()
        exact = [profile for profile in stored if profile.target == target_of(deployment)]
        general = [profile for profile in stored if profile.kernels]
        return next(iter(exact + general), None) or bundled_profile(deployment.gpu)
