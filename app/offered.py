"""What a visitor may choose from. A name that is not listed here is never opened or fetched."""

import hashlib
import json
import os
import re
from dataclasses import dataclass, field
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
    version: str  # changes with its content, so that it can key a cache
    label: str
    content: Path | bytes = field(repr=False, compare=False)

    @classmethod
    def of_upload(cls, name: str, content: bytes) -> "Source":
        name = file_name(name)
        return cls(name, hashlib.sha256(content).hexdigest(), f"{name} (your upload)", content)

    @classmethod
    def of_path(cls, path: Path, label: str) -> "Source":
        changed = path.stat().st_mtime_ns if path.exists() else None
        return cls(str(path), f"{path} {changed}", label, path)


def file_name(name: str) -> str:
    """An upload's name, as one that is no path and no flag."""
    return re.sub(r"[^\w. -]|^[.-]", "_", name[-100:]) or "upload"


def traces() -> dict[str, Source]:
    """The operator's, then the bundled ones. Each goes by its file's name unless that is taken."""
    bundled = asset("traces")
    found: dict[str, Source] = {}
    for path in map(Path, _added("trace")):
        name = str(path) if path.name in (*found, *BUNDLED) else path.name
        found[name] = Source.of_path(path, name)
    if bundled.is_relative_to(Path.cwd()):
        bundled = bundled.relative_to(Path.cwd())
    return found | {name: Source.of_path(bundled / name, text) for name, text in BUNDLED.items()}


def models() -> list[str]:
    return list(dict.fromkeys([*_added("model"), *MODELS]))


def gpus() -> list[str]:
    return list(dict.fromkeys([*_added("gpu"), *GPUS]))


def _added(kind: str) -> list[str]:
    return list(json.loads(os.environ.get(OFFERED, "{}")).get(kind, ()))


def defaults() -> dict[str, object]:
    return {
        "trace": next(iter(traces())),
        "model": next(iter(_added("model")), "llama-3.1-8b"),
        "gpu": gpus()[0],
        "replicas": 3,
        "tp": 1,
        "rate_scale": 1.0,
        "slo": ["ttft.p99=500ms", "tpot.p99=50ms"],
    }
