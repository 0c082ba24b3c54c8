"""Reads a server's settings from wherever they are written down. Nothing is run.

A source may hold an API key, so no message quotes more than one setting's value.
"""

from planner.engines.servers.read import ServerConfig, is_source, read_pasted, read_server

__all__ = ["ServerConfig", "is_source", "read_pasted", "read_server"]
