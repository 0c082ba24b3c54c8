"""Step costs: bundled, saved in the database, or fitted to this visitor's upload."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from app import links, session
from app.offered import file_name
from app.state import DIGITS, Ref, State
from app.uploads import Fitted, shown_name
from planner.cost.profile import Profile, as_default
from planner.cost.select import Costs
from planner.engines import deploy
from planner.errors import InputError
from planner.sizing.evidence import step_cost_digest
from planner.sizing.question import as_flags
from planner.sizing.results.plan import CapacityPlan
from planner.store.costs import BUNDLED, load_costs
from planner.store.store import Store, open_store

if TYPE_CHECKING:
    from calibration.steps.profile import Calibration


def digest(profile: Profile) -> str:
    """Of all that a replay takes from it. Its name and its history are no part of that."""
    content = (profile.gpu, profile.target, profile.band, profile.coverage, profile.scheduler)
    text = repr((*content, profile.step, profile.kernels))
    return hashlib.sha256(text.encode()).hexdigest()[:DIGITS]


def saved() -> dict[str, Profile]:
    with open_store() as store:
        return {row.name: row.profile() for row in store.list_profiles()}


def _known() -> dict[str, Profile]:
    own = {name: fit.calibration.profile for name, fit in session.current().fitted.items()}
    return own | saved()


def refs() -> dict[str, Ref]:
    known = {name: Ref(name, digest(profile)) for name, profile in _known().items()}
    return known | {BUNDLED: Ref(BUNDLED)}


def find(wanted: Ref) -> Ref | None:
    """Under the name that it has here."""
    found = [ref for ref in refs().values() if wanted.matches(ref.name, ref.digest)]
    return min(found, key=lambda ref: ref.name != wanted.name, default=None)


def costs(state: State) -> Costs:
    wanted = state.profile
    if not wanted or wanted == Ref(BUNDLED) or state.step_cost:
        return load_costs(wanted.name if wanted else None, state.step_cost, None)
    if found := find(wanted):
        return Costs(profile=_known()[found.name])
    if not wanted.digest:
        # A bundled one may go by its GPU. `load_costs` would take some names for paths.
        with suppress(InputError), open_store() as store:
            return Costs(profile=store.load_profile(wanted.name))
    raise InputError(
        f"The profile {wanted.name!r} is not here: it was deleted or replaced, or it was never "
        "saved, and lasted only as long as its browser tab. Import its harness file again."
    )


def version(state: State) -> str:
    """It changes whenever the step costs of any fleet could."""
    return repr(state.profile or state.step_cost or [digest(each) for each in saved().values()])


def words(state: State) -> list[str]:
    return as_flags({"profile": state.profile and state.profile.name, "step_cost": state.step_cost})


def as_planned(state: State, plan: CapacityPlan) -> State:
    """With the step costs that a plan was made with, though the default may have changed since."""
    fleet, problems = links.checked(plan["recommended"]["settings"])
    if state.step_cost or problems:
        return state
    for ref in (state.profile, *refs().values()):
        with suppress(InputError):
            tried = replace(state, profile=ref, fleet=fleet)
            cost = costs(tried).of(deploy(tried.deployment()))
            if step_cost_digest(cost) == plan["reproduce"]["step_cost_sha256"]:
                return replace(state, profile=ref)
    return state


def upload(name: str, content: bytes) -> None:
    """Fit it for this visitor alone. Its profile goes by the file that commands would write."""
    visitor = session.current()
    with TemporaryDirectory() as folder, open_store(f"{folder}/private.db") as store:
        calibration = _fit(store, file_name(name), content)
    stem, number = Path(file_name(name)).stem, 1
    export = f"{stem}.profile.json"
    while export in visitor.fitted and visitor.fitted[export].content != content:
        export = f"{stem}-{(number := number + 1)}.profile.json"
    named = replace(calibration, profile=replace(calibration.profile, name=export))
    states = filter(None, (visitor.state, visitor.baseline))
    in_use = [state.profile.name for state in states if state.profile]
    gone = session.keep(visitor.fitted, export, Fitted(shown_name(name), content, named), in_use)
    visitor.open(visitor.state, notes=gone)
    visitor.inspected = export


def save(name: str, insist: bool = False) -> None:
    """An upload, as `calibrate fit` would, and with `insist` as `calibrate use`."""
    visitor = session.current()
    fitted = visitor.fitted[name]
    with open_store() as store:
        calibration = _fit(store, file_name(fitted.file), fitted.content)
        profile = as_default(calibration.profile) if insist else calibration.profile
        profile = store.save_fit(profile, calibration.run)
    if not profile.withheld:  # or else the visitor may still insist
        del visitor.fitted[name]
        visitor.inspected = profile.name
    state = visitor.state
    if state.profile and state.profile.name == name:
        state = replace(state, profile=Ref(profile.name, digest(profile)))
    role = "It is not the default" if profile.withheld else "It is now everyone's default"
    note = f"Stored {fitted.file} as the profile {profile.name}. {role} for its model and GPU."
    if digest(profile) != digest(fitted.calibration.profile):
        note += " The database held other steps of this run, so its fit is not the upload's."
    visitor.open(state, notes=[note])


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
