import html
import logging
import re
import shlex
import sys

import pytest
from streamlit.testing.v1 import AppTest

from planner.assets import asset
from tests.app import samples

# AppTest itself sets this off, by touching session state outside a run.
logging.getLogger("streamlit.runtime.scriptrunner_utils.script_run_context").disabled = True


class Visitor:
    """One session of the app."""

    def __init__(self, page=None, **query):
        self.app = AppTest.from_file(str(asset("app") / "main.py"), default_timeout=300)
        self.app.query_params.update(query)
        self.unfolded = []
        self.go(page or "what_if")

    def run(self):
        main = sys.modules["__main__"]
        for key in self.unfolded:  # a browser would report them at every run
            self.app.session_state[key] = True
        try:
            self.app.run()
        finally:  # Streamlit leaves the app there, and spawned processes would run it
            sys.modules["__main__"] = main
        assert not self.app.exception, self.app.exception[0].stack_trace

    def go(self, page):
        self.app.switch_page(f"views/{page}.py")
        self.run()

    def set(self, key, value):
        self.app.get_by_key(key).set_value(value)
        self.run()

    def unfold(self, *keys):
        self.unfolded += keys
        self.run()

    def click(self, key):
        self.set(key, True)

    def upload(self, path, name=None):
        self.app.file_uploader[0].set_value((name or path.name, path.read_bytes(), "text/plain"))
        self.run()

    @property
    def html(self):
        return "\n".join(element.proto.body for element in self.app.get("html"))

    @property
    def text(self):
        return html.unescape(re.sub(r"(<[^>]+>)+", " | ", self.html))

    @property
    def errors(self):
        return [html.unescape(text) for text in re.findall('role="alert">([^<]*)', self.html)]

    def command(self, start):
        """The arguments of the last command on the page that starts so."""
        lines = "\n".join(code.value for code in self.app.code).replace("\\\n", "").splitlines()
        return shlex.split([line for line in lines if line.startswith(f"servecast {start}")][-1])[
            1:
        ]


@pytest.fixture
def visit(monkeypatch):
    # The app has no components, and looking for some is most of a short visit's time.
    monkeypatch.setattr("streamlit.components.v2.manifest_scanner.scan_component_manifests", list)
    return Visitor


@pytest.fixture
def log(tmp_path, monkeypatch):
    """A small log that the operator offers, and that is therefore the first to show."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SERVECAST_DASHBOARD", '{"trace": ["log.csv"]}')
    return samples.request_log(tmp_path / "log.csv")
