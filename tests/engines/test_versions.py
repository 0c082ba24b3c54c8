"""Defaults that changed between releases, as each release's own wheel has them."""

import pytest

from planner.engines import deploy, launch_command, sorts_for_top_p
from planner.errors import InputError


@pytest.mark.parametrize(
    ("version", "sorts", "overlap", "share", "retention"),
    [
        ("0.10.2", True, False, 0.9, 32),
        ("v0.16.0", True, True, 0.9, 32),
        ("0.17", False, True, 0.9, 32),
        ("0.20.0", False, True, 0.92, 32),
        ("0.28.0rc1.dev9+g8d6b1832", False, True, 0.92, 32),
        ("0.29.0-cu130", False, True, 0.92, 0),
        (None, False, True, 0.92, 0),
        ("0.35.0", False, True, 0.97, 0),
    ],
)
def test_a_release_has_its_own_defaults(version, sorts, overlap, share, retention):
    pool = deploy({"engine_version": version, "block_size": 32})
    assert (sorts_for_top_p(pool), pool.async_scheduling) == (sorts, overlap)
    assert (pool.gpu_memory_utilization, pool.prefix_cache_retention_interval) == (share, retention)
    assert "async" not in launch_command(pool) and "retention" not in launch_command(pool)


def test_another_engines_version_is_not_read_as_vllms():
    pool = deploy({"scheduler": "sglang", "engine_version": "0.5.9"})
    assert pool.async_scheduling and not sorts_for_top_p(pool)


@pytest.mark.parametrize("version", ["latest", "17", "0.1.dev4", "0.17 0", ""])
def test_what_is_no_version_is_refused(version):
    with pytest.raises(InputError, match="--engine-version"):
        deploy({"engine_version": version})
