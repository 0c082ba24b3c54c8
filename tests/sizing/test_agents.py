"""Plans for sessions, checked by plain replays that know nothing of the search."""

import shlex
from functools import cache
from itertools import product

import pandas as pd
import pytest

import planner
from planner.cli.main import main
from planner.report import findings
from planner.sizing import warnings
from planner.sizing.question import Question, as_flags
from planner.sizing.search import MAX_LOAD, Search
from planner.sizing.trial import Evaluator
from tests.sizing.workloads import STEP, steady, trace_of, written

SLO = ["ttft.p90=5s", "session.p90=1.5x"]
ENGINE = {"model": "llama-3.1-8b", "gpu": "l40s", "max_num_seqs": 64, "tp": 1}
# The cache holds two or three of the sessions.
FLEET = ENGINE | {"max_num_batched_tokens": 4096, "kv_cache_tokens": 100_000, "closed_loop": True}
ROUTERS = (
    "round-robin",
    "least-loaded",
    "session-affinity",
    "approximate-prefix",
    "weighted-prefix",
)
SIZES = (0, 16, 32, 64)  # a quarter, half and all of a GPU's share of 512 GiB


def generated(folder, duration):
    words = "trace generate --preset agent --active-sessions 12 --turns 10 --think 6s --ramp 1m"
    with pytest.raises(SystemExit):
        main([*words.split(), "--duration", duration, "--out", str(folder / "agents.csv")])
    return folder / "agents.csv"


@pytest.fixture(scope="module")
def agents(tmp_path_factory):
    """Here the simplest setup that passes with slower steps misses with faster ones."""
    return generated(tmp_path_factory.mktemp("agents"), "2m")


@pytest.fixture(scope="module")
def plan(agents):
    return planner.plan(agents, SLO, **FLEET, host_memory=512)


def run(servecast, command, *more, status=0):
    return servecast(*shlex.split(command)[1:], *more, "--json", status=status).json


@cache
def met(agents, replicas, router, size):
    settings = {"replicas": replicas, "router": router, "kv_offloading_size": size}
    return planner.predict(agents, SLO, **FLEET, **settings).met


def fewest(agents, routers, sizes):
    setups = list(product(routers, sizes))
    return next(n for n in range(1, 9) if any(met(agents, n, *setup) for setup in setups))


def test_the_minimum_is_that_of_brute_force_over_routers_and_host_memory(agents, plan):
    minimum = plan.data["minimum"]
    assert minimum["replicas"] == fewest(agents, ROUTERS, SIZES) < fewest(agents, ROUTERS[:1], [0])
    assert met(agents, minimum["replicas"], minimum["router"], minimum["kv_offloading_size"])
    options = plan.caching.set_index(["router", "kv_offloading_size"])
    assert set(options.index) == set(product(ROUTERS, SIZES))
    assert all(met(agents, gpus, *setup) for setup, gpus in options.gpus.items())
    (chosen,) = options[options.recommended].gpus
    assert chosen == plan.data["recommended"]["gpus"] == options.gpus.min()


@pytest.mark.parametrize(
    ("scheduler", "kept"),
    [("vllm", {*ROUTERS[:2], "approximate-prefix"}), ("trtllm", {*ROUTERS[:2]})],
)
def test_manifests_run_the_router_that_was_sized(agents, servecast, tmp_path, scheduler, kept):
    fleet = FLEET | {"scheduler": scheduler, "enable_chunked_prefill": True, "host_memory": 0}
    asked = ("plan", agents, *as_flags(fleet | {"slo": SLO}), "--json")
    made = servecast(*asked, "--manifests", tmp_path / "deploy")
    data = made.json
    assert {option["router"] for option in data["caching"]["options"]} == kept
    (named,) = (text for text in data["warnings"] if "manifests cannot run" in text)
    assert {router for router in ROUTERS if router in named} == set(ROUTERS) - kept
    assert "may need more GPUs" not in " ".join(made.err.split())
    read_back = ("--from-server", tmp_path / "deploy", "--closed-loop", "--json")
    replayed = servecast("replay", agents, *read_back).json
    assert replayed["ttft_ms"] == data["recommended"]["predicted"]["ttft_ms"]
    if scheduler == "vllm":
        again = run(servecast, data["reproduce"]["command"])
        python = planner.plan(agents, SLO, **fleet, deployable=True).data
        assert again["caching"] == python["caching"] == data["caching"]
        assert again["recommended"] == data["recommended"]
        held = servecast(*asked, "--router", "weighted-prefix", "--manifests", tmp_path / "held")
        assert "may need more GPUs" in " ".join(held.err.split())
        assert "manifests cannot run" not in " ".join(held.json["warnings"])


def test_host_memory_makes_up_for_a_router_that_is_held(tmp_path):
    agents = generated(tmp_path, "3m")
    data = planner.plan(agents, SLO, **FLEET, router="round-robin").data
    fleet, plain = data["recommended"], data["caching"]["options"][0]
    assert {option["router"] for option in data["caching"]["options"]} == {"round-robin"}
    assert data["minimum"]["gpus"] == fewest(agents, ROUTERS[:1], (0, 16, 32, 64, 128))
    assert f"--kv-offloading-size {fleet['kv_offloading_size']:g}" in fleet["launch_command"]
    assert any("free host memory" in guess for guess in data["guesses"])
    assert any("Offloading may gain less" in text for text in data["warnings"][:5])

    without = planner.plan(agents, SLO, **FLEET, router="round-robin", host_memory=0)
    assert without.caching.empty
    assert without.data["recommended"]["gpus"] == plain["gpus"] > fleet["gpus"]


def test_the_printed_commands_give_the_printed_figures(plan, servecast):
    fleet, carried = plan.data["recommended"], plan.data["session_capacity"]["recommended"]
    assert run(servecast, fleet["replay_command"]) == fleet["predicted"]
    most = carried["active_sessions"]
    assert f"--active-sessions {most} " in carried["replay_command"]
    run(servecast, carried["replay_command"])
    run(servecast, carried["replay_command"], "--active-sessions", most + 1, status=3)
    assert 0 < carried["at_slow_end"] <= most == plan.session_capacity.active_sessions.iloc[0]


def test_a_minimum_names_the_setup_that_it_alone_needs(plan):
    fleet = plan.data["recommended"]
    other = fleet | {"settings": fleet["settings"] | {"router": "random"}}
    named = f"router {plan.data['minimum']['router']}"
    assert named in findings.minimum(plan.data | {"recommended": other})[1]


def test_host_memory_is_a_guess_when_only_the_minimum_uses_it(plan):
    options = [option | {"kv_offloading_size": 0.0} for option in plan.data["caching"]["options"]]
    without = plan.data | {"caching": plan.data["caching"] | {"options": options}}
    for size, given, named in ((64.0, None, True), (None, None, False), (64.0, 512, False)):
        data = without | {"minimum": plan.data["minimum"] | {"kv_offloading_size": size}}
        found = warnings._host_memory(data, Question({}, SLO, host_memory=given))
        assert any("free host memory" in notice.guess for notice in found) == named


def test_the_report_charts_gpus_against_hits_and_host_memory(plan, tmp_path):
    plan.report(tmp_path / "plan.md")
    text = (tmp_path / "plan.md").read_text()
    assert "GPUs against hit rate and host memory" in text
    assert text.count("| approximate-prefix |") == len(SIZES)


def test_a_fleet_too_small_for_its_sessions_says_how_many_it_carries(agents, servecast):
    fixed = FLEET | {"replicas": 1, "router": "round-robin", "host_memory": 0}
    with pytest.raises(planner.Unattainable) as refusal:
        planner.plan(agents, SLO, **fixed, active_sessions=40)
    carried = refusal.value.details["session_capacity"]
    most = carried["active_sessions"]
    assert 0 < most < 40
    assert f"with {most} active session" in str(refusal.value)
    run(servecast, carried["replay_command"])
    run(servecast, carried["replay_command"], "--active-sessions", most + 1, status=3)


def turns(sessions, each):
    """Sessions of short prompts that never grow, which start together and pause for 20 ms."""
    frame = steady(sessions * each, 0.0, 100, 50, session_id=list(range(sessions)) * each)
    turn = frame.index // sessions
    return frame.assign(arrival_s=turn * 0.12, think_s=pd.Series(0.02, frame.index)[turn > 0])


def test_a_fleet_cannot_pass_by_slowing_its_clients():
    """A step takes 1 ms and 1 ms a decode, so two sessions on a replica take 1.4 times as long."""
    cost = {"step_cost": "base_ms=1,token_ms=1", "max_num_seqs": 64, "max_num_batched_tokens": 512}
    fleet = cost | {"closed_loop": True, "router": "least-loaded", "prompt_scale": 0.01}
    log, loose = turns(12, 6), "ttft.p99=10s"
    slowed = planner.predict(log, loose, **fleet, replicas=1)
    assert slowed.met
    assert slowed.data["sessions"]["throughput_given_up"] > 0.6

    data = planner.plan(log, loose, **fleet).data
    assert data["clients"]["default_objective"] == "session.p90=1.5x"
    assert data["minimum"]["replicas"] == 6
    assert data["clients"]["throughput_given_up"] < 1 - 1 / 1.5
    own = planner.plan(log, [loose, "session.p90=9x"], **fleet).data
    assert (own["minimum"]["replicas"], own["clients"]["default_objective"]) == (1, None)


def test_fixed_clients_are_told_when_nothing_limits_their_pace():
    fleet = {"step_cost": STEP, "max_num_seqs": 64, "max_num_batched_tokens": 512}
    data = planner.plan(turns(12, 6), "ttft.p99=1s", **fleet, concurrency=8, active_sessions=4).data
    assert any("do not mind being slowed" in guess for guess in data["guesses"])
    assert data["session_capacity"] is None  # the clients set the load, whatever the sessions


def test_unknown_reuse_gives_the_count_at_both_ends(agents, tmp_path):
    log, fleet = pd.read_csv(agents), ENGINE | {"max_num_batched_tokens": 4096}
    bare = log[["arrival_s", "prompt_tokens", "output_tokens"]]
    data = planner.plan(bare, "ttft.p50=5s", **fleet).data
    low, high = data["gpus_range_reuse"]
    assert low < high == data["minimum"]["gpus"]
    assert data["caching"] is None

    inferred = planner.predict(bare.assign(session_id=log.session_id), **fleet).data
    assert "prefixes inferred from session growth" in inferred["guesses"]
    assert sum("prefixes are inferred" in text for text in inferred["warnings"]) == 1


def test_sessions_are_not_copied_beyond_what_memory_holds():
    def most_load(frame):
        return Search(Evaluator(trace_of(frame), []), [], list).most_load

    assert most_load(steady(60_000, 0.1)) == most_load(turns(12, 6)) == MAX_LOAD
    assert 4 <= most_load(turns(10_000, 6)) < 10


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--host-memory -1", "--host-memory"),
        ("--active-sessions 0", "--active-sessions"),
        ("--ramp 1m", "need --active-sessions"),
        ("--search closed-loop", "cannot vary"),
        ("--current replicas=2,concurrency=4", "outside --current"),
    ],
)
def test_bad_input_is_named(servecast, tmp_path, words, named):
    asked = ("plan", written(turns(3, 3), tmp_path), "--step-cost", STEP, "--slo", SLO[0])
    assert named in " ".join(servecast(*asked, *words.split(), status=2).err.split())
