import hashlib
import json
import shlex
from html.parser import HTMLParser

import numpy as np
import pytest
from markdown_it import MarkdownIt

import planner
from planner.report import charts, document
from planner.report.theme import chart_spec
from planner.sizing.evidence import traffic
from tests.sizing.workloads import STEP, chat, trace_of, written

HOSTILE = "<script>alert(1)</script> | **b** [l](http://x.test) ``` <img src=x> $(id) 'q"
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "intermediate_size": 512,
    "vocab_size": 1024,
    "max_position_embeddings": 4096,
}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Every name that a user's files can supply holds markup."""
    folder = tmp_path_factory.mktemp("report") / HOSTILE.replace("/", "")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    frame = chat(1200, 3, tenant=HOSTILE, request_id=[f"{HOSTILE}{n}" for n in range(1200)])
    frame.loc[5, "prompt_tokens"] = 5000
    return folder, written(frame, folder)


@pytest.fixture(scope="module")
def plan(files):
    slo = ["ttft.p99=150ms@tenant", f"95%:tpot=7ms,e2e=1s@tenant={HOSTILE}"]
    fixed = {"tp": 1, "max_num_seqs": 64, "max_num_batched_tokens": 512, "step_cost": STEP}
    found = planner.plan(
        files[1], slo, model=files[0], gpu="h100", current={"replicas": 1}, **fixed
    )
    return found.data | {"name": HOSTILE}


@pytest.fixture(scope="module")
def page(plan):
    return Page(document.as_html(plan))


def test_html_needs_no_script_or_network(page):
    assert not {"script", "img", "link", "a", "iframe", "image"} & set(page.tags)
    assert not [name for name in page.attributes if name.endswith(("src", "href"))]
    assert "@import" not in page.text and "url(" not in page.text
    assert page.tags.count("svg") == 10 and HOSTILE in page.text


def test_the_decision_comes_first(plan, page):
    fleet, first = plan["recommended"], page.text.partition("Warnings")[0]
    assert f"{fleet['gpus']} × H100 SXM" in first and fleet["launch_command"] in first
    assert f"${fleet['gpus'] * 3 * 730:,}" in first and "example price" in first
    assert all(check["slo"] in first for check in fleet["predicted"]["slo"])


def test_inputs_are_named_by_their_hashes(files, plan, page):
    for path in (files[1], files[0] / "config.json"):
        assert hashlib.sha256(path.read_bytes()).hexdigest() in page.text
    assert plan["reproduce"]["command"] in page.text


def test_markdown_keeps_text_as_text(plan):
    renderer = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    shown = Page(renderer.render(document.as_markdown(plan)))
    structure = {"h1", "h2", "p", "ul", "li", "strong", "pre", "code"}
    assert set(shown.tags) == structure | {"table", "thead", "tbody", "tr", "th", "td"}
    assert plan["recommended"]["predicted"]["slo"][1]["slo"] in shown.text
    assert plan["recommended"]["launch_command"] in shown.text


def test_commands_keep_names_as_single_words(files, plan):
    assert shlex.split(plan["recommended"]["launch_command"])[2] == str(files[0])
    assert shlex.split(plan["reproduce"]["command"])[2] == str(files[1])


def test_json_is_the_plan(plan):
    assert json.loads(document.as_json(plan)) == plan


def test_charts_of_a_million_requests_are_small():
    trace = trace_of(chat(1000)).take(np.repeat(np.arange(1000), 1000))
    for chart in (charts.arrivals, charts.lengths):
        assert len(json.dumps(chart_spec(chart(traffic(trace))))) < 10_000
