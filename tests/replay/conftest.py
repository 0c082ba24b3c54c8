import csv
from dataclasses import dataclass

import pytest


@dataclass
class Served:
    summary: dict
    rows: list

    def column(self, name):
        return [row[name] for row in self.rows]

    def ms(self, name):
        return [round(float(value) * 1000, 6) if value else None for value in self.column(name)]

    def warns(self, words):
        return any(words in warning for warning in self.summary["warnings"])


@pytest.fixture
def log(tmp_path):
    """Write requests as (arrival in ms, prompt, output), with other columns by name."""

    def write(requests, **columns):
        lines = [("arrival_s", "prompt_tokens", "output_tokens", *columns)]
        for (ms, *tokens), *others in zip(requests, *columns.values(), strict=True):
            lines.append((ms / 1000, *tokens, *others))
        with (path := tmp_path / "trace.csv").open("w", newline="") as file:
            csv.writer(file).writerows(lines)
        return path

    return write


@pytest.fixture
def serve(servecast, log, tmp_path):
    """Replay from the command line. Steps are synchronous, and take 10 ms unless `cost` is set."""

    def run(requests, flags="", cost="base_ms=10", status=0, **columns):
        out = tmp_path / "requests.csv"
        fixed = ("--step-cost", cost, "--no-async-scheduling", "--requests-out", out, "--json")
        outcome = servecast(
            "replay", log(requests, **columns), *fixed, *flags.split(), status=status
        )
        return Served(outcome.json, list(csv.DictReader(out.read_text().splitlines())))

    return run
