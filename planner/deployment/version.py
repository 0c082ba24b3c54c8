"""An engine's version, as its package, its log or its image's tag writes it."""

import re

Release = tuple[int, int]  # major and minor: patches do not change defaults

_VERSION = re.compile(r"v?(\d{1,4})\.(\d{1,4})(?:\.\d[\w.+-]{0,60}|[a-z+-][\w.+-]{0,60})?", re.A)


def release_of(version: str) -> Release | None:
    """None for `latest`, and for `0.1.dev4`, which is a build that does not know its version."""
    match = _VERSION.fullmatch(version)
    return (int(match[1]), int(match[2])) if match else None
