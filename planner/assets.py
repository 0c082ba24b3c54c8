"""Folders that sit at the top of a checkout, and inside the package once installed."""

from pathlib import Path


def asset(folder: str) -> Path:
    """Find `app`, `migrations` or `traces`."""
    package = Path(__file__).parent
    installed = package / "_assets" / folder
    return installed if installed.is_dir() else package.parent / folder
