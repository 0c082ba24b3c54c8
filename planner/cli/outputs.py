"""Checks of output paths, made before a replay or a search is spent on them."""

# ruff: noqa: PTH110, PTH112, PTH113

import os
from collections.abc import Iterable
from os.path import exists, isdir, isfile, realpath  # unlike Path's methods, these never raise
from pathlib import Path

from planner.errors import InputError


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | str | None]) -> None:
    taken = {realpath(path): "an input" for path in inputs if path and isfile(path)}
    for path in filter(None, outputs):
        if exists(path) and not (isfile(path) or isdir(path)):  # a pipe or a device
            continue
        target = realpath(path)
        folder = Path(target).parent
        if isdir(target) or not (isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
            raise InputError(
                f"Cannot write {path}. Name a file in a folder that exists and can be written."
            )
        if target in taken:
            raise InputError(f"Writing {path} would replace {taken[target]}. Choose another path.")
        taken[target] = "another output"
