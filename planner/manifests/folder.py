"""The folder that manifests are written to. Only files that are as we wrote them are replaced."""

# ruff: noqa: PTH112, PTH113

import os
from collections.abc import Mapping
from contextlib import ExitStack
from os.path import isdir, isfile, lexists  # unlike Path's methods, these never raise
from pathlib import Path

from planner.engines.servers.shell import MOST_CHARACTERS
from planner.errors import InputError
from planner.files import replacing
from planner.manifests.contents import FILES
from planner.manifests.fleet import digest

_MARK = "# Written by servecast, which replaces this file unless you change it. Digest: "


def signed(text: str) -> str:
    return f"{_MARK}{digest(text)}\n{text}"


def check_folder(folder: Path) -> None:
    """Refuse one that could not be written, before a search is spent on it."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if lexists(path))
    if not (isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
        raise InputError(f"Cannot write manifests in {folder}. Name a folder that can be written.")
    if theirs := [name for name in FILES if lexists(folder / name) and not _is_ours(folder / name)]:
        raise InputError(
            f"{folder} holds {', '.join(theirs)}, which servecast did not write, or which was "
            "changed since. Move that away, or name another folder."
        )


def write_folder(files: Mapping[str, str], folder: Path) -> list[str]:
    """Returns the names of an earlier plan's files that this one lacks, which are removed."""
    check_folder(folder)
    stale = [name for name in FILES if name not in files and lexists(folder / name)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as drafts:  # none takes its place until all are written
            for name, text in files.items():
                drafts.enter_context(replacing(folder / name)).write_text(text, encoding="utf-8")
        for name in stale:
            (folder / name).unlink()
    except OSError as error:
        raise InputError(f"Cannot write manifests in {folder}: {error.strerror}.") from error
    return stale


def _is_ours(path: Path) -> bool:
    if not (isfile(path) and os.access(path, os.R_OK)):
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        text = file.read(8 * MOST_CHARACTERS)
    return text == signed(text.partition("\n")[2])
