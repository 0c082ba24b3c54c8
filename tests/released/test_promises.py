"""What a release offered or stored still works. The files beside this one must never change."""

import json
import shutil

import pytest

import planner
from tests.released.interface import JSON_COMMANDS, LLAMA, RELEASE, commands, keys, python_names

PROMISED = json.loads((RELEASE / "interface.json").read_text())


@pytest.mark.parametrize(("part", "today"), [("flags", commands), ("python", python_names)])
def test_nothing_was_removed(part, today):
    for name, members in PROMISED[part].items():
        assert set(members) <= set(today()[name]), name


@pytest.mark.parametrize("command", JSON_COMMANDS)
def test_json_keys_stay(command, servecast):
    printed = servecast(*JSON_COMMANDS[command], "--json").json
    assert set(PROMISED["json"][command]) <= set(keys(printed))


def test_the_database_opens_whole(servecast, tmp_path):
    db = ("--db", shutil.copy(RELEASE / "servecast.db", tmp_path / "old.db"))
    servecast("db", "upgrade", *db)
    stored = json.loads((RELEASE / "plan.json").read_text())
    assert planner.load_plan("first", db=str(db[1])).data == stored
    servecast("plans", "show", "first", "--report", tmp_path / "plan.md", *db)
    assert stored["recommended"]["launch_command"] in (tmp_path / "plan.md").read_text()

    replayed = servecast("replay", RELEASE / "trace.csv", *LLAMA, *db, "--json").json
    assert replayed["profile"]["name"] == "refined"
    samples = servecast("calibrate", "export", 1, *db).out.splitlines()
    assert len(samples) == len((RELEASE / "steps.jsonl").read_text().splitlines())


@pytest.mark.parametrize("name", ["measured", "composed"])
def test_profiles_still_price_a_step(name, servecast):
    profile = RELEASE / f"{name}.json"
    gpu = json.loads(profile.read_text())["gpu"]
    flags = ("--model", "llama-3.1-8b", "--gpu", gpu, "--profile", profile, "--json")
    replayed = servecast("replay", RELEASE / "trace.csv", *flags).json
    assert replayed["profile"]["source"] == name
    assert replayed["tpot_ms"]["mean"] == pytest.approx(PROMISED["tpot_ms"][name], rel=0.1)


def test_the_harness_file_imports_and_fits(servecast):
    servecast("calibrate", "import", RELEASE / "steps.jsonl")
    assert "cpu" in servecast("calibrate", "fit").out.lower()
