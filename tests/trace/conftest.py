from pathlib import Path

import pytest

from planner.trace.read import ReadOptions, read_trace


@pytest.fixture
def samples():
    return Path(__file__).parent / "samples"


@pytest.fixture(scope="session")
def read():
    """Read texts, bytes, paths or frames; keywords are reading options."""

    def run(*sources, **options):
        sources = [source.encode() if isinstance(source, str) else source for source in sources]
        return read_trace(sources, ReadOptions(**options))

    return run


@pytest.fixture(scope="session")
def rows():
    """A trace as (seconds, prompt tokens, output tokens)."""

    def run(trace):
        columns = (trace.arrival_ns / 1e9, trace.prompt_tokens, trace.output_tokens)
        return list(zip(*(column.tolist() for column in columns), strict=True))

    return run


@pytest.fixture(scope="session")
def logs():
    """Logs made in the shape of vendors' and gateways' exports."""
    return Path(__file__).parents[1] / "cases" / "logs"
