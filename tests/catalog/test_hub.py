"""The real Hugging Face client, against a Hub of our own on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from planner.catalog.models import find_model
from planner.errors import InputError


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        if self.server.down:
            return None  # hang up
        repo, name = self.path[1:].split("/resolve/main/")
        body = json.dumps(self.server.files.get((repo, name), "")).encode()
        missing = (200, "") if (repo, name) in self.server.files else (404, "EntryNotFound")
        status, code = self.server.errors.get(repo, missing)
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch, small_config):
    server = HTTPServer(("127.0.0.1", 0), Hub)
    server.files = {("acme/small", "config.json"): small_config}
    server.errors, server.down = {}, False
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_config_is_fetched_quietly(hub, capsys):
    model = find_model("acme/small")
    assert (model.source, model.layers, model.quantization) == ("acme/small", 4, "none")
    assert capsys.readouterr().out == ""


def test_quantization_file_is_fetched_and_both_serve_offline(hub):
    hub.files["acme/small", "hf_quant_config.json"] = {"quantization": {"quant_algo": "FP8"}}
    online = find_model("acme/small")
    hub.down = True
    assert online.quantization == "fp8"
    assert find_model("acme/small") == online


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ((403, "GatedRepo"), "is gated.*HF_TOKEN"),
        ((401, "RepoNotFound"), "Check the spelling"),
        ((404, "EntryNotFound"), "has no config.json"),
        ((503, ""), "status 503"),
    ],
)
def test_refusals(hub, answer, reason):
    hub.errors["acme/small"] = answer
    with pytest.raises(InputError, match=reason):
        find_model("acme/small")


def test_unreachable(hub):
    hub.down = True
    with pytest.raises(InputError, match=r"Cannot reach Hugging Face.*path of its config"):
        find_model("acme/small")


def test_malformed_id(hub):
    with pytest.raises(InputError, match="neither an existing path nor a Hugging Face id"):
        find_model("my models/small")
