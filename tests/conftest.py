import json
import os
import shutil
import signal
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import typer
from hypothesis import settings

from planner.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Typer builds its parser on every call, which is most of a small test's time.
typer.main.get_command = cache(typer.main.get_command)
# A shell's background job ignores Ctrl-C, and so would every command that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def reference_data():
    """The folder of public measurements and traces, which are not ours to commit."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("SERVECAST_REFERENCE_DATA", default))
    if not folder.is_dir():
        problem = f"no reference data in {folder}; set SERVECAST_REFERENCE_DATA"
        (pytest.fail if os.environ.get("SERVECAST_REQUIRE_ALL_TESTS") else pytest.skip)(problem)
    return folder


@pytest.fixture(scope="session")
def promtool():
    """Its path. `prometheus` lies beside it."""
    if not (found := shutil.which("promtool")):
        problem = "no promtool on PATH; `.ci/prometheus FOLDER` unpacks Debian's"
        (pytest.fail if os.environ.get("SERVECAST_REQUIRE_ALL_TESTS") else pytest.skip)(problem)
    return Path(found)


@pytest.fixture(autouse=True)
def private_database(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVECAST_DB", f"sqlite:///{tmp_path / 'servecast.db'}")


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def servecast(capsys):
    """Run the command in this process, and require the exit status."""

    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        outcome = Outcome(stop.value.code or 0, *capsys.readouterr())
        assert outcome.status == status, outcome.err
        return outcome

    return run
