"""Step costs by name: bundled, saved in the database, or fitted to this visitor's upload."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from app import session
from app.offered import file_name
from app.settings import Settings, pick
from app.uploads import Fitted, shown_name
from planner.cost.profile import as_default
from planner.cost.select import Costs
from planner.errors import InputError
from planner.sizing.question import as_flags
from planner.store.costs import BUNDLED, load_costs
from planner.store.store import Store, open_store

if TYPE_CHECKING:
    from calibration.steps.profile import Calibration


def names() -> list[str]:
    with open_store() as store:
        saved = [profile.name for profile in store.list_profiles()]
    return list(dict.fromkeys([*session.current().fitted, *saved, BUNDLED]))


def costs(settings: Settings) -> Costs:
    name, step_cost = settings.get("profile"), settings.get("step_cost")
    if name in (None, BUNDLED) or step_cost:
        return load_costs(name, step_cost, None)
    if fitted := session.current().fitted.get(name):
        return Costs(profile=fitted.calibration.profile)
    with open_store() as store:  # `load_costs` would take some names for paths
        return Costs(profile=store.load_profile(name))


def words(settings: Settings) -> list[str]:
    return as_flags(pick(settings, ("profile", "step_cost")))


def fit_upload(name: str, content: bytes) -> Fitted:
    with TemporaryDirectory() as folder, open_store(f"{folder}/private.db") as store:
        return Fitted(shown_name(name), content, _fit(store, file_name(name), content))


def save(fitted: Fitted, insist: bool = False) -> str:
    """As `calibrate fit` would, and with `insist` as `calibrate use`. Says what was done."""
    with open_store() as store:
        calibration = _fit(store, file_name(fitted.file), fitted.content)
        profile = as_default(calibration.profile) if insist else calibration.profile
        store.save_profile(profile, calibration.run)
    return f"Stored the profile {profile.name}{', not as the default' if profile.withheld else ''}."


def _fit(store: Store, name: str, content: bytes) -> "Calibration":
    # Only the harness's format: a CSV file names its model, which could be a path or a Hub id.
    from calibration.steps.importers import import_harness
    from calibration.steps.profile import fit_run

    with _on_disk(name, content) as path:
        [(run, _)] = import_harness(store, path)
    return fit_run(store, run)


@contextmanager
def _on_disk(name: str, content: bytes) -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        path = Path(folder, name)
        path.write_bytes(content)
        try:
            yield path
        except InputError as error:
            raise InputError(str(error).replace(str(path), name)) from error
