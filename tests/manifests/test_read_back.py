"""--from-server finds the planned fleet in its manifests, and routers and rules in others'."""

import pytest
import yaml
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from planner.deployment.spec import ROUTERS
from planner.engines import capacity, deploy, launch_command
from planner.engines.current import spelled_out
from planner.engines.gateways import GATEWAYS
from planner.engines.servers import read_server
from planner.errors import InputError
from planner.manifests.folder import write_folder
from planner.sizing.question import Question
from tests.manifests.fleets import ENGINES, RULE, SMALL, WIDE, files_for

LAYOUTS = [
    SMALL,
    SMALL | {"tp": 4, "quantization": "fp8", "kv_cache_dtype": "fp8"},
    SMALL | {"gpu": "mi355x", "tp": 2},
    SMALL | {"model": "llama-3.1-405b", "tp": 8, "pipeline_parallel_size": 3, "gpu": "h200"},
    SMALL | {"model": "qwen3-30b-a3b", "data_parallel_size": 4, "enable_expert_parallel": True},
    SMALL | {"model": "qwen3-30b-a3b", "tp": 4, "expert_parallel_size": 2},
    WIDE,
    WIDE | {"gpu": "gb200", "num_speculative_tokens": 2, "acceptance_length": 2.4},
    SMALL | {"num_speculative_tokens": 3, "acceptance_length": 2, "speculative_model": "o/eagle3"},
]
RULES = st.builds(
    "min=1,max={},metric={},target={},startup={}s,interval={}s,cooldown={}s".format,
    st.integers(12, 40),
    st.sampled_from(["requests", "waiting", "kv"]),
    st.sampled_from([0.35, 1]),
    st.sampled_from([0, 42.5, 600]),
    st.sampled_from([15, 60]),
    st.sampled_from([0, 300]),
)
FLEETS = st.fixed_dictionaries(
    {
        "scheduler": st.sampled_from(ENGINES),
        "router": st.sampled_from(ROUTERS),
        "replicas": st.integers(1, 12),
    },
    optional={
        "prefill_replicas": st.integers(1, 3),
        "prefill_tp": st.sampled_from([1, 8]),
        "prefill_gpu": st.just("b200"),
        "autoscale": RULES,
        "router_cache_threshold": st.just(0.6),
        "max_num_seqs": st.sampled_from([32, 48]),
        "kv_offloading_size": st.just(64),
    },
)


def facts(fleet):
    pools = [pool for pool in (fleet.prefill_pool, fleet) if pool]
    threshold = fleet.router == "approximate-prefix" and fleet.router_cache_threshold
    return {
        "pools": [(pool.gpu.name, pool.replicas, pool.split) for pool in pools],
        "engine": (fleet.scheduler, fleet.model.source, fleet.model.quantization),
        "router": (fleet.router, threshold),
        "limits": (fleet.max_num_seqs, pools[0].max_num_batched_tokens, fleet.async_scheduling),
        "drafts": (fleet.draft_method, fleet.num_speculative_tokens, fleet.acceptance_length),
    }


@settings(max_examples=40, phases=[Phase.generate])
@given(st.sampled_from(LAYOUTS), FLEETS)
def test_the_files_are_the_planned_fleet(tmp_path_factory, layout, others):
    try:
        planned = deploy(layout | others)
        assume(not capacity(planned).refusals)
    except InputError:
        assume(False)
    write_folder(files := files_for(layout | others), folder := tmp_path_factory.mktemp("fleet"))
    config = read_server(folder)
    read = deploy(config.settings)
    assert facts(read) == facts(planned) and read.autoscale == planned.autoscale
    assert capacity(read).tokens == pytest.approx(capacity(planned).tokens, rel=1e-3)
    assert (read.kv_offloading_size or 0) == pytest.approx(planned.kv_offloading_size or 0, rel=0.2)
    assert not [text for text in config.warnings if "not modelled" in text or "asks for" in text]
    if "compose.yaml" in files:
        assert facts(deploy(read_server(folder / "compose.yaml").settings)) == facts(planned)


def test_every_gateway_has_a_policy_for_every_router():
    assert all(gateway.policies.keys() == set(ROUTERS) for gateway in GATEWAYS)


def test_a_changed_router_is_read_as_it_now_is(tmp_path):
    text = files_for(SMALL | {"router": "prefix-aware"})["kubernetes.yaml"]
    (path := tmp_path / "fleet.yaml").write_text(text)
    assert "guesses a replica's cache" in read_server(path).warnings[0]
    path.write_text(text.replace("- '4'", "- '9'"))
    read = read_server(path).settings
    assert (read["router"], read["router_balance_abs_threshold"]) == ("approximate-prefix", 9)
    path.write_text(text.replace("- cache_aware", "- round_robin"))
    assert deploy(read_server(path).settings).router == "round-robin"
    path.write_text(text.replace("- cache_aware", "- consistent_hash"))
    assert "'consistent_hash' is not modelled" in read_server(path).warnings[0]
    assert read_server(path, {"router": "random", "gpu": "b200"}).settings["gpu"] == "b200"


def test_a_search_leaves_the_rule_out_and_current_keeps_it(tmp_path):
    write_folder(files_for(SMALL | {"autoscale": RULE}), tmp_path)
    searched = read_server(tmp_path, counts_copies=False)
    assert not {"autoscale", "replicas"} & searched.settings.keys()
    assert "--search autoscale" in searched.warnings[-1]
    listed, _ = spelled_out(str(tmp_path), None)
    assert str(deploy(Question({}, ["ttft.p99=1s"], current=listed).today()).autoscale) == RULE


@pytest.mark.parametrize(
    ("others", "old", "new"),
    [
        ({"prefill_replicas": 1}, "    name: chat-decode\n  min", "    name: chat-prefill\n  min"),
        ({}, "- --host", "- -dp=2\n        - --host"),
    ],
)
def test_a_rule_that_does_not_add_one_replica_at_a_time_is_named(tmp_path, others, old, new):
    text = files_for(SMALL | others | {"autoscale": RULE})["kubernetes.yaml"]
    (path := tmp_path / "fleet.yaml").write_text(text.replace(old, new, 1))
    config = read_server(path)
    assert "autoscale" not in config.settings and "a fixed number" in config.warnings[-1]


def scaled(tmp_path, kind, **spec):
    server = {"image": "vllm/vllm-openai", "args": ["qwen3-8b"]}
    pods = {"template": {"spec": {"containers": [server]}}}
    objects = [
        {"kind": "Deployment", "metadata": {"name": "chat"}, "spec": pods},
        {"kind": kind, "spec": {"scaleTargetRef": {"name": "chat"}} | spec},
    ]
    (path := tmp_path / "fleet.yaml").write_text(yaml.safe_dump_all(objects))
    return read_server(path)


def test_an_hpa_is_read(tmp_path):
    gauge = {"metric": {"name": "vllm:kv_cache_usage_perc"}, "target": {"averageValue": "800m"}}
    config = scaled(tmp_path, "HorizontalPodAutoscaler", maxReplicas=6, metrics=[{"pods": gauge}])
    assert config.settings["autoscale"].startswith("min=1,max=6,metric=kv,target=0.8,")
    assert "taken to start in 180 s" in config.warnings[0]


@pytest.mark.parametrize(
    ("query", "least", "metric"),
    [
        ('sum(vllm:num_requests_waiting{model_name="a}b"})', 1, "waiting"),
        ("sum(vllm:num_requests_running + vllm:num_requests_waiting)", 1, "requests"),
        ("sum(vllm:num_requests_waiting)", 0, None),
        ("avg(vllm:num_requests_waiting)", 1, None),
        ("sum(vllm:num_requests_waiting) / 4", 1, None),
        ("sum(vllm:num_requests_running)", 1, None),
        ("sum(rate(vllm:request_success_total[1m]))", 1, None),
    ],
)
def test_only_a_rule_that_is_modelled_is_read(tmp_path, query, least, metric):
    trigger = {"type": "prometheus", "metadata": {"query": query, "threshold": "5"}}
    config = scaled(tmp_path, "ScaledObject", minReplicaCount=least, triggers=[trigger])
    if metric:
        assert f"max=100,metric={metric},target=5," in config.settings["autoscale"]
    else:
        assert "autoscale" not in config.settings and "a fixed number" in config.warnings[0]


def test_tensorrt_llms_launch_line_is_read_back():
    flags = {"model": "qwen3-8b", "gpu": "h100", "scheduler": "trtllm", "tp": 2, "block_size": 64}
    flags |= {"kv_allocation": "paged", "enable_prefix_caching": False, "async_scheduling": False}
    config = read_server(launch_command(deploy(flags)), {"gpu": "h100"})
    assert config.settings.items() >= (flags | {"model": "Qwen/Qwen3-8B"}).items()
    assert not config.warnings
    line = """trtllm-serve serve m --max_batch_size 8 --config <(echo '{"max_batch_size": 4}')"""
    assert read_server(line).settings["max_num_seqs"] == 4
