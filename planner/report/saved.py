"""Plans in the database, under one name each."""

from typing import cast

from planner.errors import InputError
from planner.sizing import FORMAT
from planner.sizing.results.plan import CapacityPlan
from planner.store.store import open_store

MAX_NAME = 200


def check_name(name: str) -> None:
    if not (0 < len(name.strip()) <= MAX_NAME and name.isprintable()):
        raise InputError(f"A plan's name must be 1 to {MAX_NAME} printable characters.")


def save_plan(plan: CapacityPlan, name: str, db: str | None = None) -> None:
    """Save it in place of any plan of that name."""
    check_name(name)
    with open_store(db) as store:
        store.save_plan(name, {**plan, "name": name})


def load_plan(name: str, db: str | None = None) -> CapacityPlan:
    with open_store(db) as store:
        plan = store.load_plan(name).body
    if plan.get("format") != FORMAT:
        raise InputError(f"Plan {name} was saved by another version. Upgrade servecast to read it.")
    return cast(CapacityPlan, plan)


def list_plans(db: str | None = None) -> list[CapacityPlan]:
    """Those that this version can read, newest first."""
    with open_store(db) as store:
        bodies = [saved.body for saved in store.list_plans()]
    return [cast(CapacityPlan, body) for body in bodies if body.get("format") == FORMAT]
