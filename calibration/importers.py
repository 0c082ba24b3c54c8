"""Tell what kind of file a user has, and load it."""

from dataclasses import asdict, dataclass, replace
from os.path import isdir  # unlike Path's method, it never raises
from pathlib import Path

from calibration.harness.records import KIND
from calibration.steps.importers import Labels, import_csv, import_harness
from planner.catalog.gpus import gpu_key
from planner.cost.profile import Profile
from planner.errors import InputError
from planner.files import decode
from planner.store.store import Store
from planner.store.tables import Run


@dataclass(frozen=True)
class Imported:
    added: int  # samples
    runs: list[Run]
    profile: str | None = None
    unused: tuple[str, ...] = ()  # files of kernels that no step cost is composed from
    problems: tuple[str, ...] = ()  # with files of a folder, whose others were imported


def import_path(store: Store, path: Path, labels: Labels) -> Imported:
    if isdir(path) and (files := sorted(path.glob("*.jsonl"))):  # noqa: PTH112
        _refuse(labels, path)
        return _import_each(store, files)
    if isdir(path) or path.suffix == ".parquet":  # noqa: PTH112
        from calibration.kernels.tables import import_kernels

        _refuse(replace(labels, gpu=None), path)
        added, unused = import_kernels(store, path, labels.gpu)
        return Imported(added, store.latest_runs(kind="kernels"), unused=tuple(unused))
    try:
        with path.open("rb") as file:
            start = decode(file.read(64)).lstrip()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if not start.startswith("{"):
        imported = import_csv(store, path, labels)
    elif KIND in start or path.suffix == ".jsonl":
        _refuse(labels, path)
        imported = import_harness(store, path)
    else:
        _refuse(labels, path)
        profile = Profile.load(path)
        if profile.name.isdecimal():  # numbers name runs
            raise InputError(f"{path} is named {profile.name!r}. Give it a name with a letter.")
        store.save_profile(replace(profile, gpu=gpu_key(profile.gpu)))
        return Imported(0, [], profile.name)
    return Imported(sum(added for _, added in imported), [run for run, _ in imported])


def _import_each(store: Store, files: list[Path]) -> Imported:
    """A part of `make gpu-check` that was cut off may have left a file with nothing in it."""
    imported, problems = [], []
    for file in files:
        try:
            imported += import_harness(store, file)
        except InputError as error:
            problems.append(str(error))
    if not imported:
        raise InputError(" ".join(problems))
    store.mark_latest(runs := [run for run, _ in imported])
    return Imported(sum(added for _, added in imported), runs, problems=tuple(problems))


def _refuse(labels: Labels, path: Path) -> None:
    """Relabelling could pass one device's times off as another's."""
    for name, value in asdict(labels).items():
        if value is not None:
            flag = "--" + name.replace("_", "-")
            raise InputError(f"{path} says itself what was measured. Leave out {flag}.")
