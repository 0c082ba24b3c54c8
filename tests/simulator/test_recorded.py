"""The decisions of the real vLLM and SGLang schedulers, recorded in tests/cases."""

import csv
import gzip
import json
import os
from decimal import Decimal
from pathlib import Path

import pytest

from planner.deployment import flag
from tests.simulator.reference import Engine, Request
from tests.simulator.workloads import STEP_COST, settings_of

FOLDER = Path(os.environ.get("SERVECAST_CASES", Path(__file__).parents[1] / "cases"))
CASES = sorted(path.parent for path in FOLDER.glob("*/*/steps.csv.gz"))
PLAIN = [case for case in CASES if case.parent.name == "vllm"]


def name_of(case):
    return f"{case.parent.name}/{case.name}"


def table(path):
    data = path.read_bytes()
    text = (gzip.decompress(data) if path.suffix == ".gz" else data).decode()
    return list(csv.DictReader(text.splitlines()))


def nanoseconds(text):
    return int(Decimal(text) * 10**9)


def test_all_recordings_are_found():
    assert len(CASES) >= 29


def flags_of(config):
    flags = ["--tokens-per-hash", config.get("tokens_per_hash", 512)]
    for name, value in settings_of(config).items():
        switch = flag(name if value else f"no_{name}")
        flags += [switch] if isinstance(value, bool) else [flag(name), value]
    return flags


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_the_command_repeats_every_step_and_timestamp(case, servecast, tmp_path, monkeypatch):
    monkeypatch.chdir(case)
    config = json.loads((case / "config.json").read_text())
    flags = config.get("flags") or flags_of(config)
    requests, steps = tmp_path / "requests.csv", tmp_path / "steps.csv"
    outputs = ["--requests-out", requests, "--steps-out", steps]
    servecast("replay", case / "requests.csv", "--step-cost", STEP_COST, *flags, *outputs)

    for written, recorded in ((steps, "steps.csv.gz"), (requests, "expected.csv")):
        expected = table(case / recorded)
        assert [{key: row[key] for key in expected[0]} for row in table(written)] == expected


@pytest.mark.parametrize("case", PLAIN, ids=name_of)
def test_the_reference_scheduler_is_faithful(case):
    engine = Engine(json.loads((case / "config.json").read_text()))
    requests = [
        Request(
            row["request_id"],
            nanoseconds(row["arrival_s"]),
            *(int(row[key]) for key in ("prompt_tokens", "output_tokens", "priority")),
            tuple(json.loads(row.get("hash_ids") or "[]")),
        )
        for row in table(case / "requests.csv")
    ]
    assert engine.run(requests, most_steps=10**6)
    assert engine.rows == [
        (
            int(row["step"]),
            nanoseconds(row["start_s"]),
            row["request_id"],
            int(row["scheduled_tokens"]),
            int(row["computed_before"]),
        )
        for row in table(case / "steps.csv.gz")
    ]
