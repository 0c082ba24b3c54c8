"""What programs may rely on, as plain data."""

import inspect
from functools import cache
from pathlib import Path

import typer

import planner
from planner import api
from planner.cli.main import app

RELEASE = Path(__file__).parent / "1"
LLAMA = ["--model", "llama-3.1-8b", "--gpu", "h100", "--slo", "ttft.p99=1s"]
JSON_COMMANDS = {
    "replay": ["replay", RELEASE / "trace.csv", *LLAMA],
    "plan": ["plan", RELEASE / "trace.csv", *LLAMA],
    "compare": ["compare", RELEASE / "scenario.yaml"],
    "validate": ["validate", RELEASE / "runs.csv"],
    "calibrate refine": ["calibrate", "refine", RELEASE / "runs.csv"],
    "trace inspect": ["trace", "inspect", RELEASE / "trace.csv"],
}


@cache
def commands():
    """Each command's flags."""
    found, groups = {}, [("", typer.main.get_command(app))]
    for prefix, group in groups:
        for name, command in group.commands.items():
            if hasattr(command, "commands"):
                groups.append((f"{name} ", command))
            else:
                flags = [flag for p in command.params for flag in (*p.opts, *p.secondary_opts)]
                found[prefix + name] = sorted(flag for flag in flags if flag.startswith("-"))
    return found


def python_names():
    """Each public function's parameters, and each result's members."""
    exported = {name: getattr(planner, name) for name in planner.__all__}
    found = {
        name: list(inspect.signature(value).parameters) if inspect.isfunction(value) else []
        for name, value in exported.items()
    }
    for kind in (api.Plan, api.Prediction):
        members = {*vars(kind), *inspect.get_annotations(kind)}
        found[kind.__name__] = sorted(name for name in members if not name.startswith("_"))
    return found


def keys(value, depth=2):
    """Dotted paths into a JSON value. The items of a list share theirs."""
    if isinstance(value, list):
        return sorted({path for item in value for path in keys(item, depth)})
    if not (isinstance(value, dict) and depth):
        return []
    inner = [f"{key}.{path}" for key, item in value.items() for path in keys(item, depth - 1)]
    return sorted([*value, *inner])
