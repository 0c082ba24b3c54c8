from pathlib import Path

import pytest

from planner.engines.servers import read_server


@pytest.fixture
def cases():
    return Path(__file__).parents[1] / "cases" / "servers"


@pytest.fixture
def read(tmp_path):
    """Read a source's text, with other files beside it."""

    def run(text, name="source", beside=None, **given):
        for other, content in {**(beside or {}), name: text}.items():
            (tmp_path / other).parent.mkdir(exist_ok=True)
            (tmp_path / other).write_text(content)
        return read_server(tmp_path / name, given)

    return run


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "trace.csv"
    rows = (f"{n / 20},500,20" for n in range(200))
    path.write_text("\n".join(["arrival_s,prompt_tokens,output_tokens", *rows]))
    return path
