import re
import subprocess
import sys
from pathlib import Path

import pytest

import planner
from tests.sizing.workloads import STEP, chat, steady, written

ROOT = Path(__file__).parents[1]
SLO = ["ttft.p99=150ms", "tpot.p99=15ms"]
OPTIONS = {"step_cost": STEP, "max_num_batched_tokens": 512, "rate_scale": 2}
FLAGS = ("--step-cost", STEP, "--max-num-batched-tokens", 512, "--rate-scale", 2, "--json")
FLAGS += ("--slo", SLO[0], "--slo", SLO[1])


def test_importing_the_package_loads_nothing_heavy():
    program = "import planner, sys; sys.exit(bool({'numpy', 'pandas'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_frame_is_planned_as_the_command_plans_its_file(servecast, tmp_path):
    plan = planner.plan(chat(), SLO, search={"max_num_seqs": [8, 64]}, price=2, spare=1, **OPTIONS)
    more = ("--search", "max-num-seqs=8,64", "--price", 2, "--spare", 1)
    truth = servecast("plan", written(chat(), tmp_path), *FLAGS, *more).json
    assert plan.data["reproduce"]["trace_sha256"] == truth["reproduce"]["trace_sha256"]
    assert plan.data["candidates"] == truth["candidates"]
    assert plan.fleets.gpus.to_dict() == {n: truth[n]["gpus"] for n in ("minimum", "recommended")}
    assert list(plan.slo.slo) == SLO and "minimum" in set(plan.candidates.role)
    assert (
        planner.load_plan(plan.save("mine")).data
        == servecast("plans", "show", "mine", "--json").json
    )


def test_a_prediction_is_the_commands_replay(servecast, tmp_path):
    found = planner.predict(chat(), SLO, replicas=6, **OPTIONS)
    assert (
        found.data == servecast("replay", written(chat(), tmp_path), *FLAGS, "--replicas", 6).json
    )
    assert found.met
    assert found.requests.ttft_ms.quantile(0.99) == pytest.approx(found.latency.p99["ttft"])


def test_errors():
    with pytest.raises(planner.InputError, match="max_num_seqs"):
        planner.plan(chat(), SLO, max_num_seq=3)
    with pytest.raises(planner.InputError, match="whole number"):
        planner.predict(chat(), step_cost=STEP, replicas=2.5)
    with pytest.raises(planner.Unattainable, match=r"5\.05 ms"):
        planner.plan(steady(5, 1), "ttft.p99=1ms", step_cost=STEP)


def test_the_documented_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(chat(200), tmp_path, "requests.csv")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)
    exec("\n".join(examples), {})
    assert (tmp_path / "plan.html").exists()


@pytest.mark.parametrize(
    "keyword",
    [
        {"copies": 1.5},
        {"rate_scale": "fast"},
        {"time_unit": "weeks"},
        {"window": 5},
        {"max_batch_size": 2.5},
        {"spare": 1.5},
        {"slo_window": 300},
    ],
)
def test_a_keyword_of_the_wrong_type_is_named(keyword):
    (name,) = keyword
    with pytest.raises(planner.InputError, match=name.replace("_", ".")):
        planner.plan(chat(5), "ttft.p99=1s", step_cost=STEP, **keyword)


@pytest.mark.parametrize("trace", [None, 5, {"arrival_s": [0]}, [], [{}]])
def test_a_trace_of_the_wrong_type_is_named(trace):
    with pytest.raises(planner.InputError, match="a frame or a path"):
        planner.predict(trace, step_cost=STEP)
    with pytest.raises(planner.InputError, match="a frame or a path"):
        planner.plan(trace, SLO, step_cost=STEP)
