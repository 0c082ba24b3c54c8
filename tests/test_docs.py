"""The manual's commands run, its flags exist, and its links lead somewhere."""

import re
import shlex
import shutil
from itertools import takewhile
from pathlib import Path

import pytest

from tests.released.interface import commands

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# These need a server, a browser or minutes of measuring. Their own tests provide that.
ELSEWHERE = re.compile(r"http://|server\.log|dashboard|calibrate run|trace fetch|--cluster|DATA/")
RUNS = "model,gpu,arrival,concurrency,prompt_tokens,output_tokens,tpot_mean_ms\n" + "".join(
    f"llama-3.1-8b,h100,closed,{clients},100,20,{7 + clients / 10}\n" for clients in (1, 2, 4, 8)
)
STEPS = "prefill_requests,prefill_tokens,decode_requests,decode_context_tokens,step_ms\n" + "".join(
    f"{n % 2},{n % 2 * 9 * n},{n},{n * n * 50},{9 + n % 2 * n / 5 + n * n / 400}\n"
    for n in range(1, 60)
)


def shown(page):
    """The words of each `servecast` command in a code block, less what is [optional]."""
    text = page.read_text().replace("\\\n", " ")
    blocks = re.findall(r"^```\w*\n(.*?)^```|^    (.*?)$", text, re.M | re.S)
    lines = "\n".join(fenced or indented for fenced, indented in blocks).replace(" && ", "\n")
    found = re.findall(r"^(?:\$ |\.venv/bin/)?servecast (.*)", lines, re.M)
    return [shlex.split(re.sub(r" \[.*?\]", "", line), comments=True) for line in found]


@each_page
def test_commands_run(page, servecast, tmp_path, monkeypatch):
    for folder in ("traces", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    demo = Path("traces/synthetic_chat.csv").read_text().splitlines()
    Path("TRACE").write_text("\n".join(demo[:300]))
    Path("runs.csv").write_text(RUNS)
    Path("steps.csv").write_text(STEPS)
    timed = "".join(f"{second},100,20,20,150\n" for second in range(9))
    Path("requests.csv").write_text(
        f"arrival_s,prompt_tokens,output_tokens,ttft_ms,e2e_ms\n{timed}"
    )
    shutil.copy(ROOT / "tests/released/1/steps.jsonl", ".")
    Path("results").mkdir()
    shutil.copy("steps.jsonl", "results")
    if any(words[0] == "plans" for words in shown(page)):
        for name in ("NAME", "OTHER"):
            servecast(
                "plan", "TRACE", "--step-cost", "base_ms=5", "--slo", "e2e.p99=9s", "--name", name
            )

    for words in shown(page):
        name = max((c for c in commands() if " ".join(words).startswith(c)), key=len)
        own = takewhile(lambda word: word != "--", words)  # any others are an engine's
        assert {word for word in own if word.startswith("--")} <= set(commands()[name]), words
        if not ELSEWHERE.search(" ".join(words)):
            servecast(*words)


def test_commands_are_found():
    assert sum(len(shown(page)) for page in PAGES) > 20


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
