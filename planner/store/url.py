"""Where the database is. Standard library only, so that a replay can look without paying."""

import os
import re
from pathlib import Path

SQLITE = "sqlite:///"


def database_url(url: str | None = None) -> str:
    """`url`, else `SERVECAST_DB`, else the user's data folder. A bare path is an SQLite file."""
    url = url or os.environ.get("SERVECAST_DB")
    if not url:
        from platformdirs import user_data_path

        url = str(user_data_path("servecast") / "servecast.db")
    if "://" not in url and not re.search(r":.*@|password=", url):
        return SQLITE + str(Path(url).expanduser())
    return re.sub(r"^postgres(ql)?://", "postgresql+psycopg://", url)


def sqlite_file(url: str) -> Path | None:
    match = re.fullmatch(r"sqlite(?:\+pysqlite)?:///([^?]+).*", url)
    return Path(match[1]) if match and match[1] != ":memory:" else None


def shown(url: str) -> str:
    """Name the database without its user, password or options, even if the URL is malformed."""
    if path := sqlite_file(url):
        return str(path)
    scheme = re.match(r"[\w+]+://", url)
    if not scheme or re.search(r"password=.*@", url):
        return "given by --db or SERVECAST_DB"
    return scheme[0] + url[scheme.end() :].rpartition("@")[2].partition("?")[0]
