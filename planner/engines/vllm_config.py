"""The reader of a server's settings under its former names."""

from planner.engines.servers import read_server as read_vllm
from planner.engines.servers.current import spelled_out

__all__ = ["read_vllm", "spelled_out"]
