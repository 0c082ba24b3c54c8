"""The public runs that the bundled serving terms are fitted to and scored on."""

import tomllib
from dataclasses import dataclass, replace
from pathlib import Path

from calibration.serving.bands import kind_of
from calibration.serving.runs import BenchmarkRun
from calibration.serving.table import read_runs
from planner.engines import deploy
from planner.files import decode

TABLES = {
    "h100_sweeps": "llm-inferno/model-trainer at 047f0ae0, Apache-2.0",
    "h100_cache_hits": "inference-sim/training at ed5c1d26",
    "closed_loop": "NVIDIA, ai-dynamo/aiconfigurator at 095f58a5, Apache-2.0",
}
GUESSES = Path(__file__).with_name("guesses.toml")


@dataclass(frozen=True)
class ReferenceRun:
    table: str
    fold: str  # the runs of a fold are held out together
    kind: str  # of deployment
    recorded: BenchmarkRun  # what its source leaves unsaid has servecast's default
    guessed: BenchmarkRun  # the same object, where nothing is guessed


def reference_runs(data: Path) -> list[ReferenceRun]:
    """The scored runs. A table is one fold, but for the sweeps, where each server is."""
    guesses = tomllib.loads(decode(GUESSES.read_bytes()))
    found = []
    for table in TABLES:
        for run in read_runs(data / "serving" / f"{table}.csv", {}) or []:
            if not run.scored:
                continue
            deployment, guessed = deploy(run.settings), run
            assert deployment.model
            if run.server in guesses:
                guessed = replace(run, settings={**guesses[run.server], **run.settings})
            fold = deployment.model.name if table == "h100_sweeps" else table
            found.append(ReferenceRun(table, fold, kind_of(deployment), run, guessed))
    return found
