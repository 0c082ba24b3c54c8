"""Where the database is. Standard library only, so that a replay can look without paying."""

import os
import re
from pathlib import Path

from planner.errors import InputError

SQLITE = "sqlite:///"


def database_url(url: str | None = None) -> str:
    """`url`, else `SERVECAST_DB`, else the user's data folder. A bare path is an SQLite file."""
    url = url or os.environ.get("SERVECAST_DB")
    if not url:
        from platformdirs import user_data_path

        url = str(user_data_path("servecast") / "servecast.db")
    if "://" not in url and not re.search(r":.*@|password=", url):
        if "?" in url:  # a URL's options would start there, and another file be used
            raise InputError("The database's path holds a question mark. Choose one without.")
        return SQLITE + os.path.expanduser(url)  # noqa: PTH111 (Path's raises on an unknown user)
    return re.sub(r"^postgres(ql)?://", "postgresql+psycopg://", url)


def sqlite_file(url: str) -> Path | None:
    match = re.fullmatch(r"sqlite(?:\+pysqlite)?:///([^?]+).*", url)
    return Path(match[1]) if match and match[1] != ":memory:" else None


def absent(url: str) -> bool:
    """Whether it names a file that is not there, or is in a folder that cannot be entered."""
    path = sqlite_file(url)
    return path is not None and not os.path.exists(path)  # noqa: PTH110 (Path's raises)


def shown(url: str) -> str:
    """Name the database without its user, password or options, even if the URL is malformed."""
    if path := sqlite_file(url):
        return str(path)
    scheme = re.match(r"[\w+]+://", url)
    if not scheme or re.search(r"password=.*@", url):
        return "given by --db or SERVECAST_DB"
    return scheme[0] + url[scheme.end() :].rpartition("@")[2].partition("?")[0]
