import asyncio

import pytest

from tests.endpoint.fake_vllm import FakeVllm, VirtualLoop


@pytest.fixture
def serve(monkeypatch):
    """Start a server on loopback. It shares the command's event loop, and so its clock."""
    servers = []
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def start(loop=VirtualLoop, **behaviour):
        servers.append(server := FakeVllm(**behaviour))

        def run(work):
            with asyncio.Runner(loop_factory=loop) as runner:
                return runner.run(server.serving(work))

        monkeypatch.setattr(asyncio, "run", run)
        return server

    yield start
    for server in servers:
        server.socket.close()


@pytest.fixture
def calibrate(servecast):
    def run(server, *flags, budget="60s", status=0):
        named = ("--model", "toy", "--gpu", "cpu", "--concurrency", 16, "--budget", budget)
        return servecast("calibrate", "endpoint", server.url, *named, "-y", *flags, status=status)

    return run
