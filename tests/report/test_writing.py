"""Users' text stays text, printed commands run, and one report's failure spares the others."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.released.interface import RELEASE
from tests.sizing.workloads import STEP, chat, written

LOG = Path(__file__).parents[1] / "cases" / "logs" / "text.csv"
FLEET = ("--step-cost", STEP, "--max-num-seqs", 64, "--max-num-batched-tokens", 512)


@pytest.mark.parametrize("code", ["\x1b[2J", "\x9b2J", "\x1b]0;x\x07", "\u202e"])
def test_terminal_codes_are_spelled_out(code, servecast, tmp_path):
    log = written(chat(60, rate=5, tenant=[f"a{code}b", "c"] * 30), tmp_path, f"{code}.csv")
    slo, report = ("--slo", f"ttft.p90=1s@tenant=a{code}b"), tmp_path / "plan.md"
    shown = [
        servecast("replay", log, *FLEET, *slo),
        servecast("plan", log, *FLEET, *slo, "--report", report),
        servecast("trace", "inspect", tmp_path / f"missing{code}.csv", status=2),
    ]
    for text in (*(each.out + each.err for each in shown), report.read_text()):
        assert code not in text and ascii(code[0])[1:-1] in text


def test_a_tenants_name_is_shown_escaped(servecast):
    assert r"\x1b[31mRED\x1b[2J" in servecast("replay", LOG, *FLEET).out


@pytest.mark.parametrize("path", ["./-x.csv", "./--json", "export (1).csv"])
def test_printed_commands_run(path, servecast, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(chat(60), tmp_path, path)
    plan = servecast("plan", path, *FLEET, "--slo", "ttft.p90=1s", "--json").json
    for command in (plan["reproduce"]["command"], plan["recommended"]["replay_command"]):
        servecast(*shlex.split(command)[1:])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_little_virtual_memory_costs_at_most_the_charts(tmp_path):
    shutil.copy(RELEASE / "servecast.db", tmp_path / "old.db")
    main = [sys.executable, "-c", "from planner.cli.main import main; main()"]
    command = f"{shlex.join(main)} plans show first --db old.db --report u.html --report u.md"
    limited = f"ulimit -c 0 -v 4000000; OPENBLAS_NUM_THREADS=1 {command}"
    done = subprocess.run(["bash", "-c", limited], cwd=tmp_path, capture_output=True, text=True)
    assert "vllm serve" in (tmp_path / "u.md").read_text()
    if (tmp_path / "u.html").exists():
        assert done.returncode == 0
    else:
        assert done.returncode == 2 and "Cannot write u.html" in done.stderr
