"""The reader of a server's settings under its former names."""

from pathlib import Path
from typing import TYPE_CHECKING

from planner.engines.current import spelled_out

if TYPE_CHECKING:
    from planner.engines.servers import ServerConfig

__all__ = ["read_vllm", "spelled_out"]


def read_vllm(source: str | Path) -> "ServerConfig":
    from planner.engines.servers import read_server

    return read_server(source)
