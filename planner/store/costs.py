"""Finds the step costs that `--profile`, `--step-cost` and `--db` name."""

from functools import cache, partial
from pathlib import Path

from planner.cost.profile import Profile
from planner.cost.select import Costs
from planner.cost.step import StepCost
from planner.errors import InputError
from planner.store.lookup import stored_profiles

BUNDLED = "bundled"


def load_costs(profile: str | None, step_cost: str | None, url: str | None) -> Costs:
    if step_cost is not None:
        if profile:
            raise InputError("Give --profile or --step-cost, not both.")
        return Costs(step=StepCost.parse(step_cost))
    if profile is None:
        return Costs(stored=cache(partial(stored_profiles, url)))
    if profile == BUNDLED:
        return Costs()
    if profile.endswith(".json"):
        return Costs(profile=Profile.load(Path(profile)))
    from planner.store.store import open_store

    with open_store(url) as store:
        return Costs(profile=store.load_profile(profile))
