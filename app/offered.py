"""What a visitor may choose from. A name that is not listed here is never opened or fetched."""

import hashlib
import json
import os
import re
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

from planner.assets import asset
from planner.catalog.gpus import GPUS
from planner.catalog.models import MODELS
from planner.cli.dashboard import OFFERED

SYNTHETIC = "synthetic_chat.csv"
BUNDLED = {SYNTHETIC: "Synthetic chat (demo)", "synthetic_agent.csv": "Synthetic agents (demo)"}


@dataclass(frozen=True)
class Source:
    """A trace's file."""

    path: str  # as a command would name it
    label: str = field(repr=False)
    content: Path | bytes = field(repr=False, compare=False)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of its content, which is what links, plans and caches know it by."""
        if isinstance(self.content, bytes):
            return hashlib.sha256(self.content).hexdigest()
        try:
            status = self.content.stat()
            return _file_digest(self.content.absolute(), status.st_mtime_ns, status.st_size)
        except OSError:  # reading it says why
            return ""


@lru_cache(256)
def _file_digest(path: Path, changed: int, size: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_name(name: str) -> str:
    """An upload's name, as one that is no path and no flag."""
    return re.sub(r"[^\w. -]|^[.-]", "_", name[-100:]) or "upload"


def traces() -> dict[str, Source]:
    """The operator's, then the bundled ones. Each goes by its file's name unless that is taken."""
    bundled = asset("traces")
    found: dict[str, Source] = {}
    for path in map(Path, _added("trace")):
        name = str(path) if path.name in (*found, *BUNDLED) else path.name
        found[name] = Source(str(path), name, path)
    if bundled.is_relative_to(Path.cwd()):
        bundled = bundled.relative_to(Path.cwd())
    return found | {n: Source(str(bundled / n), text, bundled / n) for n, text in BUNDLED.items()}


def models() -> list[str]:
    return list(dict.fromkeys([*_added("model"), *MODELS]))


def gpus() -> list[str]:
    return list(dict.fromkeys([*_added("gpu"), *GPUS]))


def _added(kind: str) -> list[str]:
    return list(json.loads(os.environ.get(OFFERED, "{}")).get(kind, ()))


def first_model() -> str:
    return next(iter(_added("model")), "llama-3.1-8b")
