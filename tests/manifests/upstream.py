"""Checks that need other projects' packages. `make manifests` installs those, and runs this.

The routers are the real ones, on loopback, before servers that only note what they are sent.
"""

import contextlib
import importlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from planner.deployment.spec import ROUTERS
from tests.manifests.fleets import (
    ENGINES,
    KINDS,
    SMALL,
    WIDE,
    container,
    documents,
    files_for,
    pods,
)

MODULES = {"vllm": "vllm_router.launch_router", "sglang": "sglang_router.launch_router"}


@pytest.mark.parametrize("settings", KINDS)
def test_custom_resources_keep_every_key(settings):
    """The models are generated from the projects' CRDs, and drop the keys that those lack."""
    from cloudcoil.models.keda.v1alpha1 import ScaledObject
    from cloudcoil.models.prometheus_operator.v1 import PodMonitor, PrometheusRule

    models = {model.__name__: model for model in (ScaledObject, PodMonitor, PrometheusRule)}
    files = files_for(settings)
    for each in documents(files["kubernetes.yaml"]) + documents(files["monitoring.yaml"]):
        if model := models.get(each["kind"]):
            read = model.model_validate(each)
            assert read.model_dump(mode="json", by_alias=True, exclude_unset=True) == each


@pytest.mark.parametrize("pools", [0, 2])
@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("engine", MODULES)
def test_the_routers_parsers_take_the_flags_for_kubernetes(engine, router, pools):
    settings = WIDE | {"scheduler": engine, "router": router, "prefill_replicas": pools}
    found = documents(files_for(settings)["kubernetes.yaml"])
    (pod,) = (pods(each)[0] for each in found if each["kind"] == "Deployment")
    read = importlib.import_module(MODULES[engine]).parse_router_args(container(pod)["args"])
    selector = read.decode_selector if pools else read.selector
    assert read.service_discovery and read.service_discovery_port == 8000 and len(selector) == 3


class Server(BaseHTTPRequestHandler):
    def answer(self, body):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data := json.dumps(body).encode())))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        self.answer({"data": [{"id": "m"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":  # vllm-router matches prefixes by their tokens
            tokens = list(body["prompt"].encode())
            return self.answer({"tokens": tokens, "count": len(tokens), "max_model_len": 4096})
        if self.path != "/v1/completions":
            return self.send_error(404)
        self.server.log.append((self.server.name, body))
        if "slow" in str(body):
            self.server.release.wait(30)
        return self.answer({"choices": [], "kv_transfer_params": {}})

    def log_message(self, *words):
        pass


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@contextlib.contextmanager
def running(settings):
    """The Compose file's router. Yields a function that sends a prompt and says who got it."""
    (compose,) = documents(files_for(settings)["compose.yaml"])
    words, log, release = compose["services"].pop("router")["command"], [], threading.Event()
    port = free_port()
    local = {"0.0.0.0": "127.0.0.1", "8000": port}
    with contextlib.ExitStack() as stack:
        for name in compose["services"]:
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Server))
            server.name, server.log, server.release = name, log, release
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            stack.callback(server.shutdown)
            local[f"http://{name}:8000"] = f"http://127.0.0.1:{server.server_port}"
        if module := MODULES.get(settings["scheduler"]):
            command = [sys.executable, "-m", module]
            command += [local.get(word, word) for word in words[words.index("--host") :]]
            command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        else:
            text = compose["configs"]["haproxy.cfg"]["content"]
            text = text.replace("bind :8000", f"bind 127.0.0.1:{port}")
            for url, own in local.items():
                text = text.replace(f" {url[7:]} ", f" {own[7:]} ") if "//" in url else text
            config = stack.enter_context(tempfile.NamedTemporaryFile("w", buffering=1))
            config.write(text)
            command = ["haproxy", "-db", "-f", config.name]
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        process = stack.enter_context(subprocess.Popen(command, env=environment))
        stack.callback(process.kill)
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=40)
        senders = stack.enter_context(ThreadPoolExecutor(32))
        stack.callback(release.set)
        for _ in range(300):
            with contextlib.suppress(httpx.TransportError):
                if client.get("/readiness" if module else "/liveness").is_success:
                    break
            assert process.poll() is None
            time.sleep(0.1)
        assert client.get("/liveness").is_success
        time.sleep(2)  # it is ready with one server, and adds the others meanwhile

        def send(prompt, **headers):
            before, body = len(log), {"model": "m", "prompt": prompt}
            reply = senders.submit(client.post, "/v1/completions", json=body, headers=headers)
            while "slow" in prompt and len(log) == before and not reply.done():
                time.sleep(0.01)
            assert "slow" in prompt or reply.result().is_success
            time.sleep(0.05)
            return " ".join(sorted(name for name, _ in log[before:]))

        yield send


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("engine", ENGINES)
def test_requests_go_where_the_plan_sends_them(engine, router):
    with running(SMALL | {"scheduler": engine, "router": router}) as send:
        if router == "round-robin":
            turns = [send("a") for _ in range(6)]
            assert len(set(turns)) == 3 and turns[:3] == turns[3:]
        elif router == "least-loaded" or (engine == "trtllm" and "prefix" in router):
            held = [send("slow") for _ in range(8)]
            assert len(set(held[:3])) == len(set(held[3:6])) == 3
            assert {send("slow"[:3]) for _ in range(5)} == set(held) - set(held[6:])
        elif router == "session-affinity":
            header = "X-SMG-Routing-Key" if engine == "sglang" else "X-Session-ID"
            homes = [send(f"slow {n}", **{header: str(n % 3)}) for n in range(9)]
            assert len(set(homes)) == 3 and homes[:3] == homes[3:6] == homes[6:]
        elif "prefix" in router:  # two of these give way at a lead of five requests
            held = [send(f"slow and shared {n}") for n in range(6)]
            assert len(set(held[:5])) == 1
            assert (held[5] != held[0]) == (router != "approximate-prefix")
        else:
            assert len({send("a") for _ in range(30)}) > 1


@pytest.mark.parametrize("engine", MODULES)
def test_a_request_passes_through_both_pools(engine):
    settings = SMALL | {"scheduler": engine, "prefill_replicas": 2, "router": "least-loaded"}
    with running(settings) as send:
        assert [name.partition("-")[0] for name in send("a").split()] == ["decode", "prefill"]


@pytest.mark.parametrize("router", ROUTERS)
def test_haproxy_takes_its_config_for_kubernetes(router, tmp_path):
    files = files_for(WIDE | {"scheduler": "trtllm", "router": router})
    (path := tmp_path / "cfg").write_text(
        documents(files["kubernetes.yaml"])[0]["data"]["haproxy.cfg"]
    )
    subprocess.run(
        ["haproxy", "-c", "-f", path], env=os.environ | {"POD_NAMESPACE": "n"}, check=True
    )
