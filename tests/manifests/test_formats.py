"""The files against their formats' own schemas and tools, and what a schema cannot see."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml

from planner.engines import deploy, launch_command
from planner.engines.servers import read_server
from planner.manifests.folder import write_folder
from planner.manifests.render import manifests_of
from tests.manifests.fleets import (
    KINDS,
    RULE,
    SAVED,
    SMALL,
    WIDE,
    container,
    documents,
    files_for,
    objects_for,
    plan_for,
    pods,
)

SCHEMAS = Path(kubernetes_validate.__file__).parent / "kubernetes-json-schema"
CUSTOM = ("LeaderWorkerSet", "ScaledObject")  # `make manifests` has the schemas of more


@pytest.fixture(scope="module")
def validate():
    """By the strict schemas of the newest Kubernetes, which allow no unknown key."""
    newest = max(SCHEMAS.glob("*-strict"))
    shared = json.loads((newest / "_definitions.json").read_text())
    (section,) = shared.keys() & {"$defs", "definitions"}

    def check(kind, version, value):
        name = next(name for name in shared[section] if name.endswith(f".{version}.{kind}"))
        jsonschema.Draft202012Validator(shared | {"$ref": f"#/{section}/{name}"}).validate(value)

    with pytest.raises(jsonschema.ValidationError):
        check("Deployment", "v1", {"spec": {"selector": {}, "template": {}, "replica": 1}})
    return check


@pytest.mark.parametrize("settings", KINDS)
def test_objects_are_valid_and_refer_to_each_other(settings, validate):
    objects = objects_for(settings)
    templates = [template for each in objects.values() for template in pods(each)]
    for (kind, _), each in objects.items():
        if kind not in CUSTOM:
            validate(kind, "v1", each)
    for template in templates:
        validate("PodTemplateSpec", "v1", template)
        own, spec = container(template), template["spec"]
        assert re.search(r":v?\d+\.\d+\.\d+", own["image"])
        assert ("serviceAccountName" in spec) == ("--service-discovery" in own.get("args", ()))
        defined = {each["name"] for each in own["env"]} | {"LWS_LEADER_ADDRESS"}
        assert set(re.findall(r"(?<!\$)\$\((\w+)\)", str(own))) <= defined
        for path in (word for word in own["command"] + own.get("args", []) if word[:5] == "/etc/"):
            assert Path(path).name in objects["ConfigMap", ""]["data"]

    def selected(labels):
        found = [t for t in templates if labels.items() <= t["metadata"]["labels"].items()]
        return [container(template)["name"] for template in found]

    has_router = ("Deployment", "router") in objects
    front = selected(objects["Service", ""]["spec"]["selector"])
    assert front == ["router" if has_router else "server"]
    words = " ".join(container(templates[-1]).get("args", ()))
    for pool, pairs in re.findall(r"--(\w*)-?selector((?: \S+=\S+)+)", words):
        assert selected(dict(pair.split("=") for pair in pairs.split())) == [pool or "server"]

    asked = 0
    for each in objects.values():
        size = each.get("spec", {}).get("leaderWorkerTemplate", {}).get("size", 1)
        for template, copies in zip(pods(each), (1, size - 1), strict=False):
            limits = container(template)["resources"].get("limits", {})
            vendor = "amd" if "mi3" in settings["gpu"] else "nvidia"
            asked += each["spec"]["replicas"] * copies * limits.get(f"{vendor}.com/gpu", 0)
    assert asked == deploy(settings).gpus


def expanded(word, variables):
    """As the kubelet does it."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", word)


def started(template, tmp_path, **variables):
    """What the engine is given, once the kubelet and any shell have had their turn."""
    own = container(template)
    words = [expanded(word, variables) for word in own["command"] + own.get("args", [])]
    for name in ("vllm", "python3", "mpirun", "ssh"):
        script = "" if name == "ssh" else f'printf "%s\\0" {name} "$@"'
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.defpath}"}
    output = subprocess.run(words, env=variables | path, capture_output=True, check=True).stdout
    return output.decode().split("\0")[:-1]


@pytest.mark.parametrize(
    "layout", [{"data_parallel_size": 32}, {"data_parallel_size": 2, "tp": 16}]
)
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_each_node_gets_its_launch_line(engine, layout, tmp_path):
    settings = WIDE | layout | {"scheduler": engine}
    leader, worker = pods(objects_for(settings)["LeaderWorkerSet", "server"])
    lines = launch_command(deploy(settings)).splitlines()
    assert len(lines) == 4

    def flags(words):
        return set(" ".join(words).partition("deepseek-ai/")[2].split(" --"))

    for index, line in enumerate(lines):
        variables = {"LWS_LEADER_ADDRESS": "HEAD_NODE", "LWS_WORKER_INDEX": str(index)}
        given = flags(started(worker if index else leader, tmp_path, **variables))
        added = {"host 0.0.0.0", "port 8000", "shutdown-timeout 300", "enable-metrics"}
        assert given - added == flags(shlex.split(line, comments=True))


def test_mpirun_reaches_every_node(tmp_path):
    settings = WIDE | {"scheduler": "trtllm", "data_parallel_size": 32}
    leader, _ = pods(objects_for(settings)["LeaderWorkerSet", "server"])
    words = started(leader, tmp_path, LWS_LEADER_ADDRESS="s-1.s.ns")
    hosts = "s-1.s.ns:8,s-1-1.s.ns:8,s-1-2.s.ns:8,s-1-3.s.ns:8"
    assert f"-n 32 -H {hosts}" in " ".join(words)
    assert "trtllm-llmapi-launch trtllm-serve deepseek-ai/DeepSeek-R1" in " ".join(words)


def test_offloading_asks_for_its_memory():
    settings = SMALL | {"tp": 2, "prefill_replicas": 1, "kv_offloading_size": 100}
    objects = objects_for(settings)
    for pool, memory, shared in (("prefill", "116Gi", "108Gi"), ("decode", "16Gi", "8Gi")):
        (pod,) = pods(objects["Deployment", pool])
        assert container(pod)["resources"]["requests"]["memory"] == memory
        assert pod["spec"]["volumes"][0]["emptyDir"] == {"medium": "Memory", "sizeLimit": shared}


@pytest.mark.parametrize(
    ("settings", "image"),
    [
        ({"engine_version": "v0.17"}, "vllm/vllm-openai:v0.17.0"),
        ({"gpu": "mi325x"}, "vllm/vllm-openai-rocm:v0.33.0"),
        ({"gpu": "mi355x", "scheduler": "sglang"}, "lmsysorg/sglang:v1.0.1-rocm10-mi35x"),
        ({"engine_version": "0.5.6.post2+cu1", "scheduler": "sglang"}, "sglang:v0.5.6.post2"),
    ],
)
def test_the_image_suits_the_version_and_the_gpu(settings, image):
    (pod,) = pods(objects_for(SMALL | settings)["Deployment", "server"])
    assert container(pod)["image"].endswith(image)


def compose_config(tool, folder):
    command = [tool, "--project-directory", folder, "-f", folder / "compose.yaml", "config"]
    done = subprocess.run([*command, "--format", "json"], capture_output=True, text=True)
    assert not (done.returncode or done.stderr), done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("settings", [each for each in KINDS if each["model"] != WIDE["model"]])
def test_compose_accepts_it_and_no_gpu_is_shared(settings, docker_compose, tmp_path):
    write_folder(files_for(settings), tmp_path)
    services, gpus = compose_config(docker_compose, tmp_path)["services"], []
    for service in (each for name, each in services.items() if name != "router"):
        devices = service["deploy"]["resources"]["reservations"].get("devices")
        visible = service["environment"].get("HIP_VISIBLE_DEVICES", "")
        gpus += devices[0]["device_ids"] if devices else visible.split(",")
    assert sorted(map(int, gpus)) == list(range(deploy(settings).gpus))
    assert set(re.findall(r"http://([\w-]+):8000", str(services))) <= services.keys()


def test_a_users_text_stays_text(docker_compose, promtool, tmp_path):
    model = tmp_path / "m $(HF_TOKEN) ${HOME} $$ `id` 'a' \"b\" #c: é;"
    model.mkdir()
    config = {"model_type": "llama", "hidden_size": 1024, "num_hidden_layers": 2}
    config |= {"num_attention_heads": 16, "intermediate_size": 2048, "vocab_size": 32_000}
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 4096}))
    rows = [{"slo": 'ttft.p99=1ms@tenant={{ x }}"\nkind: Secret'}]
    plan = plan_for(SMALL | {"model": str(model)}, name='9"} or {{ $x }}\n$(A)')
    plan["recommended"]["predicted"] = {"slo": rows}
    write_folder(files := manifests_of(plan).files, folder := tmp_path / "out")

    server = documents(files["kubernetes.yaml"])[0]
    assert server["metadata"]["name"] == "llm-9-or-x-a-server"
    assert started(pods(server)[0], tmp_path, HF_TOKEN="secret")[2] == str(model)
    service = compose_config(docker_compose, folder)["services"]["server-0"]
    for printed in (service["command"][1], service["volumes"][1]["source"]):
        assert printed.replace("$$", "$") == str(model)  # it prints a file that it could read
    subprocess.run([promtool, "check", "rules", folder / "alerts.yaml"], check=True)
    assert [*documents(files["alerts.yaml"])[0]] == ["groups"]
    for source in (folder, folder / "compose.yaml"):
        assert read_server(source).settings["model"] == str(model)

    wide = plan_for(SMALL | {"model": str(model), "tp": 16})
    _, worker = pods(documents(manifests_of(wide).files["kubernetes.yaml"])[0])
    assert started(worker, tmp_path, LWS_WORKER_INDEX="1")[2] == str(model)


def test_every_engines_rules_are_valid(promtool, tmp_path):
    slo = ("ttft.mean=1000ms", "99%:ttft=500ms,e2e=9000ms", "itl.p90=40ms", "tpot.p100=1ms")
    paths = []
    for index, settings in enumerate(KINDS):
        plan = plan_for(settings)
        plan["recommended"]["predicted"] = {"slo": [{"slo": each} for each in slo]}
        manifests = manifests_of(plan)
        assert "tpot.p100=1ms, so no alert" in " ".join(manifests.notes)
        (rules,) = documents(manifests.files["alerts.yaml"])
        assert documents(manifests.files["monitoring.yaml"])[1]["spec"] == rules
        paths.append(tmp_path / f"{index}.yaml")
        paths[-1].write_text(manifests.files["alerts.yaml"])
    subprocess.run([promtool, "check", "rules", "--lint-fatal", *paths], check=True)


def series(name, values, pods="ab", **more):
    for pod in pods:
        labels = {"fleet": "chat", "pool": "server", "pod": pod} | more
        listed = ",".join(f'{key}="{value}"' for key, value in labels.items())
        yield {"series": f"{name}{{{listed}}}", "values": values}


def test_alerts_fire_where_the_plan_breaks(promtool, tmp_path):
    """The trace has 10 requests a second, 20 in its busiest minute, and holds to 1.5 times that."""
    rate = {"mean": 10, "peak": 20, "peak_window_s": 60}
    traffic = SAVED["traffic"] | {"requests": 6000, "span_s": 600, "requests_per_s": rate}
    settings = WIDE | {"autoscale": RULE.replace("requests,target=24", "kv,target=0.1")}
    plan = plan_for(settings, traffic=traffic, holds_to_load=1.5)
    plan["recommended"]["predicted"] = {"slo": [{"slo": "ttft.p90=500ms"}]}
    write_folder(manifests_of(plan).files, tmp_path)

    def case(firing, per_s=10, slow=9, up="1x60", kv=0.44, last_minute=None):
        counts = [n * 7.5 * per_s for n in range(61)]  # of each of two pods, every 15 s
        counts[57:] = [counts[56] + n * 7.5 * (last_minute or per_s) for n in range(1, 5)]
        ttft = "vllm:time_to_first_token_seconds_bucket"
        inputs = [
            *series("vllm:request_success_total", " ".join(map(str, counts))),
            *series("vllm:request_success_total", "0+9999x60", fleet="other"),
            *series(ttft, f"0+{100 - slow}x60", le="0.5"),
            *(each for le in ("0.75", "+Inf") for each in series(ttft, "0+100x60", le=le)),
            *series("up", up),
            *(
                each
                for rank in range(16)
                for each in series("vllm:kv_cache_usage_perc", f"{kv}x60", engine=rank)
            ),
        ]
        expected = [{"labels": f'{{alertname="Servecast{name}"}}', "value": 1} for name in firing]
        query = 'group by (alertname) (ALERTS{alertstate="firing"})'
        check = {"expr": query, "eval_time": "15m", "exp_samples": expected}
        return {"interval": "15s", "input_series": inputs, "promql_expr_test": [check]}

    cases = [
        case([], last_minute=20),
        case(["HeadroomHalfUsed"], per_s=14.5),
        case(["HeadroomHalfUsed", "LoadPastPlan"], per_s=15.5),
        case(["HeadroomHalfUsed", "LoadPastPlan"], last_minute=31),
        case(["SloMissed"], slow=11),
        case(["ReplicasMissing"], up="0x60"),
        case(["AtCeiling"], kv=0.46),  # two replicas' 0.92 would need more than nine at 0.1
    ]
    (tmp_path / "test.yaml").write_text(
        yaml.safe_dump({"rule_files": ["alerts.yaml"], "tests": cases})
    )
    subprocess.run([promtool, "test", "rules", tmp_path / "test.yaml"], check=True)
