from pathlib import Path

import numpy as np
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


@pytest.fixture(scope="session")
def hits():
    """For each request of a trace, the tokens that an unbounded cache would hit."""

    def run(trace):
        seen, found = set(), []
        for ids in np.split(trace.prefixes.ids, trace.prefixes.offsets[1:-1]):
            found.append(len(seen.intersection(ids)) * trace.prefixes.tokens_per_hash)
            seen.update(ids)
        return found

    return run


@pytest.fixture(scope="session")
def same():
    """Assert that two traces have the same requests, sessions and prefixes."""

    def run(one, other):
        for name in ("arrival_ns", "prompt_tokens", "output_tokens"):
            np.testing.assert_array_equal(getattr(one, name), getattr(other, name))
        for name in ("sessions", "prefixes"):
            np.testing.assert_equal(vars(getattr(one, name)), vars(getattr(other, name)))

    return run
