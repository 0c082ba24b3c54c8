"""No option value or damaged file ends in anything but a result or a message."""

import json
import math
import random
from pathlib import Path

import pytest
import typer
import yaml
from hypothesis import given
from hypothesis import strategies as st

from planner.cli.main import app, main
from planner.deployment.slo import parse_slo
from planner.errors import InputError

RELEASED = Path(__file__).parent / "released" / "1"
LOG = "arrival_s,prompt_tokens,output_tokens\n0,100,20\n0,900,1\n1,40,300\n"
MODEL = ("--model", "llama-3.1-8b", "--gpu", "h100")
NUMBERS = ("0", "-1", "nan", "inf", "1e-300", str(2**31), str(2**63), "9" * 400)
JUNK = (None, True, 0, -1, 1e-300, 1e300, 10**400, math.nan, "", "x", "\ud800", [], [[]], {})


@pytest.fixture
def survives(capsys, tmp_path, monkeypatch):
    """Run a command, which must print strict JSON or an error. Return whether it gave a result."""
    monkeypatch.chdir(tmp_path)
    Path("trace.csv").write_text(LOG)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([*map(str, arguments), "--json"])
        out, err = capsys.readouterr()
        if stop.value.code == 2:
            assert "error" in err.lower(), arguments
            return False
        assert stop.value.code in (0, 3), arguments
        json.loads(out, parse_constant=lambda name: pytest.fail(f"{name} from {arguments}"))
        return True

    return run


def valued_options(command):
    """Those that take a value and are not the name of something."""
    named = {"model", "gpu", "db", "profile", "cluster", "name", "report"}
    return {
        option.opts[0]
        for option in typer.main.get_command(app).commands[command].params
        if option.opts[0].startswith("--") and not option.is_flag
        if option.name not in named and not option.name.endswith("_out")
    }


@pytest.mark.parametrize("option", sorted(valued_options("replay")))
def test_extreme_values_in_a_replay(survives, option):
    for value in NUMBERS:
        survives("replay", "trace.csv", *MODEL, f"{option}={value}")


@pytest.mark.parametrize("option", sorted(valued_options("plan") - valued_options("replay")))
def test_extreme_values_in_a_plan(survives, option):
    for value in NUMBERS:
        survives("plan", "trace.csv", *MODEL, "--slo", "ttft.p99=1s", f"{option}={value}")


WORDS = "ttft tpot itl e2e . p 99 .9 100 0 mean max = < <= , % ms s us - 1e999 nan @ : tenant é"


@given(st.lists(st.sampled_from([*WORDS.split(), " ", "ttft.p99=", "9" * 400])).map("".join))
def test_any_objective_is_read_back_as_it_prints_or_refused(text):
    try:
        objectives = parse_slo([text], None)
    except InputError:
        return
    printed = list(map(str, objectives))
    assert list(map(str, parse_slo(printed, None))) == printed


def damaged(document, chance):
    """A copy with one value, at any depth, replaced or removed."""
    if not (document and isinstance(document, dict | list)) or chance.random() < 0.05:
        return chance.choice(JUNK)
    copy = document.copy()
    key = chance.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if chance.random() < 0.1:
        del copy[key]
    else:
        copy[key] = damaged(copy[key], chance)
    return copy


@pytest.mark.parametrize("name", ["composed.json", "measured.json"])
def test_damaged_profiles(survives, name):
    profile, chance, results = json.loads((RELEASED / name).read_text()), random.Random(0), 0
    flags = ("--model", "llama-3.1-8b", "--gpu", profile["gpu"], "--profile", "profile.json")
    for _ in range(150):
        Path("profile.json").write_text(json.dumps(damaged(profile, chance)))
        results += survives("replay", "trace.csv", *flags)
    assert results


def test_damaged_scenarios(survives):
    scenario = {
        "description": "Two fleets",
        "trace": ["trace.csv"],
        "model": "llama-3.1-8b",
        "gpu": "h100",
        "slo": ["ttft.p99=1s"],
        "rate-scale": 2,
        "configurations": {"a": {"replicas": 2, "watermark": 0.1}, "b": {"step-cost": "base_ms=1"}},
    }
    chance, results = random.Random(0), 0
    for _ in range(150):
        Path("scenario.yaml").write_text(yaml.safe_dump(damaged(scenario, chance)))
        results += survives("compare", "scenario.yaml")
    assert results


@pytest.mark.parametrize("data", [b"", b"\xff\xfe\xff", b"\x80{}", b"\0" * 9, b"[" * 10**5])
def test_files_that_are_not_text(survives, data):
    Path("file.json").write_bytes(data)
    assert not survives("compare", "file.json")
    for option in ("--profile", "--model", "--gpu"):
        assert not survives("replay", "trace.csv", *MODEL, option, "file.json")
