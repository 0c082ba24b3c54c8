"""A setting means the same wherever it is written."""

import json
from contextlib import suppress
from dataclasses import replace

import pytest
import typer

from app.links import from_query
from app.state import State
from calibration.serving.table import read_runs
from planner import api
from planner.cli.deployment_options import DeploymentOptions
from planner.cli.groups import with_groups
from planner.deployment import duration_ms
from planner.engines import deploy
from planner.engines.servers import read_server
from planner.errors import InputError
from planner.scenario.read import read_scenario
from planner.sizing.question import Question

SLO = ["ttft.p99=1s"]


def by_flag(texts, folder):
    command, found = typer.Typer(), {}

    @command.command()
    @with_groups
    def take(settings: DeploymentOptions):
        found.update(vars(settings))

    with suppress(SystemExit):
        command([f"--{key}={text}" for key, text in texts.items()])
    return found


def by_scenario(texts, folder):
    (folder / "t.csv").write_text("arrival_s,prompt_tokens,output_tokens\n0,1,1")
    document = {"trace": "t.csv", "step-cost": "base_ms=1", "configurations": {"a": texts}}
    (folder / "s.yaml").write_text(json.dumps(document))
    return vars(read_scenario(folder / "s.yaml").configurations["a"].deployment)


def by_keyword(texts, folder):
    return api._split({key.replace("-", "_"): text for key, text in texts.items()})[0]


def by_url(texts, folder):
    blank = replace(State.first(), fleet={})
    state, problems = from_query({key: [text] for key, text in texts.items()}, blank)
    for problem in problems:
        raise InputError(problem)
    return state.fleet


def by_search(texts, folder):
    choices = Question(slo=SLO, search=[f"{key}={text}" for key, text in texts.items()]).choices()
    return {name: value for name, (value,) in choices.items()}


def by_current(texts, folder):
    return Question(slo=SLO, current=",".join(map("=".join, texts.items()))).today()


def by_column(texts, folder):
    load = {"arrival": "even", "rate_rps": "1", "prompt_tokens": "9", "output_tokens": "9"}
    cells = load | {"tpot_mean_ms": "1"} | texts
    (folder / "runs.csv").write_text(f"{','.join(cells)}\n{','.join(cells.values())}")
    return read_runs(folder / "runs.csv", {})[0].settings


def by_vllm(texts, folder):
    return read_server("vllm serve m " + " ".join(f"--{k}={v}" for k, v in texts.items())).settings


OURS = [by_flag, by_scenario, by_keyword, by_url, by_search, by_current, by_column]


@pytest.mark.parametrize("source", [*OURS, by_vllm])
@pytest.mark.parametrize(
    ("key", "text", "name", "value"),
    [
        ("max-model-len", "32K", "max_model_len", 32_768),
        ("max-model-len", "2.5k", "max_model_len", 2500),
        ("max-num-seqs", "1e3", "max_num_seqs", 1000),
        ("max-num-seqs", "64.0", "max_num_seqs", 64),
        ("watermark", ".25", "watermark", 0.25),
        ("tensor-parallel-size", "2", "tp", 2),
        ("pp", "2", "pipeline_parallel_size", 2),
        ("spec-tokens", "2", "num_speculative_tokens", 2),
    ],
)
def test_every_source_reads_every_spelling(source, key, text, name, value, tmp_path):
    texts = {key: text} | ({"acceptance-length": "2"} if key == "spec-tokens" else {})
    read = source(texts, tmp_path)[name]
    assert (read, type(read)) == (value, type(value))


@pytest.mark.parametrize("source", [*OURS[1:], by_vllm])
@pytest.mark.parametrize(
    ("text", "value"),
    [("yes", True), ("1", True), ("enabled", True), ("OFF", False), ("False", False)],
)
def test_every_source_reads_every_switch(source, text, value, tmp_path):
    assert source({"async-scheduling": text}, tmp_path)["async_scheduling"] is value


@pytest.mark.parametrize("source", [*OURS, by_vllm])
@pytest.mark.parametrize("text", ["1.5", "many", "nan", "1e999"])
def test_every_source_refuses_what_is_no_count(source, text, tmp_path):
    with pytest.raises(InputError, match=r"max.num.seqs is"):
        source({"max-num-seqs": text}, tmp_path)


@pytest.mark.parametrize("source", OURS)
def test_every_source_takes_speculation_pipelines_and_lpm(source, tmp_path):
    texts = {"scheduler": "sglang", "num-speculative-tokens": "2", "acceptance-length": "1.5"}
    texts |= {"scheduling-policy": "lpm", "prefill-pipeline-parallel-size": "4"}
    read = source(texts, tmp_path)
    assert (read["num_speculative_tokens"], read["acceptance_length"]) == (2, 1.5)
    assert (read["scheduling_policy"], read["prefill_pipeline_parallel_size"]) == ("lpm", 4)


@pytest.mark.parametrize("source", OURS[:-1])
def test_an_engines_own_name_is_taken(source, tmp_path):
    read = source({"scheduler": "sglang", "max-running-requests": "7"}, tmp_path)
    limits = {name: read.get(name) for name in ("max_running_requests", "max_num_seqs")}
    assert deploy(limits).max_num_seqs == 7


def test_a_scenario_takes_a_switch_that_may_be_unset(tmp_path):
    assert by_scenario({"top-p-sampling": True}, tmp_path)["top_p_sampling"] is True


def test_a_keyword_under_two_names_is_refused():
    with pytest.raises(InputError, match="tp is given twice"):
        api.predict("unread.csv", tp=1, tensor_parallel_size=2)


def test_todays_fleet_may_lack_the_planned_speculation():
    planned = {"num_speculative_tokens": 3, "acceptance_length": 2.0}
    today = Question(planned, SLO, current="replicas=2,spec-tokens=0").today()
    assert deploy(today).acceptance_length is None


@pytest.mark.parametrize(
    ("text", "ms"), [("0", 0), ("250us", 0.25), ("2.S", 2000), ("5 min", 3e5), ("1h30m", 54e5)]
)
def test_durations(text, ms):
    assert duration_ms(text, "--window") == ms
