"""Compose files, Kubernetes manifests and Helm values."""

import json
import re
import textwrap

import pytest

import planner
from planner.engines.servers import read_server
from planner.errors import InputError

FLEET = {"model": "Qwen/Qwen3-8B", "tp": 2, "max_num_seqs": 48, "replicas": 3}
ARGS = "[Qwen/Qwen3-8B, --tensor-parallel-size, '2', --max-num-seqs=48]"
IMAGE = "image: vllm/vllm-openai:latest"
TYPED = "--model Qwen/Qwen3-32B --tp 2 --max-model-len 16384 --max-num-seqs 48"
FP8 = "--kv-cache-dtype fp8 --gpu-memory-utilization 0.85 --engine-version 0.19.0"


def workload(container, kind="Deployment", name="chat", replicas=3):
    return (
        f"apiVersion: apps/v1\nkind: {kind}\nmetadata: {{name: {name}}}\nspec:\n"
        f"  replicas: {replicas}\n  template:\n    spec:\n"
        f"      initContainers: [{{{IMAGE}, args: [other]}}]\n"
        "      containers:\n      - {name: proxy, image: envoy, args: [-c, x]}\n"
        "      - name: main\n" + textwrap.indent(container, " " * 8)
    )


@pytest.mark.parametrize(
    ("file", "typed", "gpus", "tokens"),
    [
        ("compose-flags-ignored/compose.yaml", f"{TYPED} {FP8}", 2, 550_560),
        ("compose-flags-ignored/values.yaml", f"{TYPED} {FP8} --replicas 3", 6, 550_560),
        (
            "kubernetes-deployment/deployment.yaml",
            f"{TYPED} --gpu-memory-utilization 0.95 --replicas 6",
            12,
            340_144,
        ),
    ],
)
def test_a_file_replays_as_its_flags_typed(servecast, trace, cases, file, typed, gpus, tokens):
    replay = ("replay", trace, "--gpu", "h100", "--json")
    read = servecast(*replay, "--from-server", cases / file).json
    assert (read["gpus"], read["kv_capacity_tokens"]) == (gpus, tokens)
    assert read == servecast(*replay, *typed.split()).json


SOURCES = {
    "compose with .env and anchors": f"""\
x-base: &base
  {IMAGE}
  command: --model ${{MODEL}} -tp ${{TP:-2}} --max-num-seqs $SEQS --api-key ${{KEY:?}}
services:
  a: {{<<: *base, deploy: {{replicas: 2}}}}
  b: *base
  router: {{image: vllm/vllm-router, command: --policy round_robin --model x --max-num-seqs 1}}
  bench: {{{IMAGE}, entrypoint: [vllm, bench, serve], command: --model x}}
""",
    "compose with a shell": """\
services:
  llm:
    build: .
    scale: 3
    env_file: [.env]
    environment: [TP=2]
    entrypoint: [/bin/bash, -c]
    command:
      - |
        pip install x
        vllm serve $$MODEL -tp $${TP} \\
          --max-num-seqs $$SEQS
""",
    "compose with a config file": f"""\
services:
  llm:
    {IMAGE}
    deploy: {{replicas: 3}}
    volumes: ["./conf:/etc/vllm:ro"]
    command: [--config, /etc/vllm/a.yaml]
""",
    "deployment": workload(f"{IMAGE}\nargs: {ARGS}"),
    "several flags to an item": workload(
        f"{IMAGE}\nargs: [--model Qwen/Qwen3-8B --tensor-parallel-size 2, --max-num-seqs 48]"
    ),
    "a command in one item": workload(
        "command: [vllm serve Qwen/Qwen3-8B]\nargs: [-tp, '2', --max-num-seqs, '48']"
    ),
    "compose with continuations": f"services:\n a:\n  {IMAGE}\n  scale: 3\n  command: |\n"
    "   Qwen/Qwen3-8B \\\n   -tp 2 \\\n   --max-num-seqs 48",
    "small letters": workload(
        f"{IMAGE}\nargs: [Qwen/Qwen3-8B, -tp, $(tp), --max-num-seqs=48]\n"
        "env: [{name: tp, value: 2}]"
    ),
    "own image": workload(f"image: registry.example/llm:3\nargs: {ARGS}", "StatefulSet"),
    "two zones": "\n---\n".join(workload(f"{IMAGE}\nargs: {ARGS}", replicas=n) for n in (1, 2, 0)),
    "variables": workload(
        "command: [vllm, serve, $(MODEL), -tp, $(TP), --max-num-seqs, $(N), --api-key, $(KEY)]\n"
        "envFrom: [configMapRef: {name: c}]\n"
        "env:\n- {name: TP, value: '2'}\n- {name: KEY, valueFrom: {secretKeyRef: {name: s}}}\n"
        "- {name: N, valueFrom: {configMapKeyRef: {name: c, key: seqs}}}"
    )
    + "\n---\nkind: ConfigMap\nmetadata: {name: c}\ndata: {MODEL: Qwen/Qwen3-8B, seqs: '48'}",
    "mounted script": workload("command: [bash, /scripts/run.sh]")
    + "\n---\nkind: ConfigMap\ndata: {run.sh: vllm serve Qwen/Qwen3-8B -tp 2 --max-num-seqs 48}",
    "kubectl's JSON": json.dumps(
        {
            "kind": "List",
            "items": [
                {"kind": "Pod", "spec": {"containers": [{"command": command}]}}
                for command in 3
                * [["vllm", "serve", "Qwen/Qwen3-8B", "-tp=2", "--max-num-seqs=48"]]
            ],
        }
    ),
    "leader and workers": f"""\
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
spec:
  replicas: 3
  leaderWorkerTemplate:
    size: 2
    leaderTemplate:
      spec:
        containers:
        - {IMAGE}
          command: [sh, -c, "bash ray.sh leader --size=$(LWS_GROUP_SIZE);
            vllm serve Qwen/Qwen3-8B -tp 2 --max-num-seqs 48"]
          resources: {{limits: {{nvidia.com/gpu: 1}}}}
    workerTemplate:
      spec:
        containers: [{{{IMAGE}, command: [vllm, serve, m, --headless]}}]
""",
    "KServe": """\
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
spec:
  predictor:
    minReplicas: 3
    model:
      modelFormat: {name: huggingface}
      storageUri: hf://Qwen/Qwen3-8B
      args: [--model_name=chat, --tensor_parallel_size=2, --max_num_seqs=48]
""",
    "KServe with a runtime": """\
kind: ServingRuntime
metadata: {name: own}
spec:
  containers:
  - command: [python, -m, vllm.entrypoints.openai.api_server]
    args: [--model=/mnt/models, "--served-model-name={{.Name}}", --max-num-seqs=48]
---
kind: InferenceService
spec:
  predictor:
    minReplicas: 3
    model: {runtime: own, storageUri: "hf://Qwen/Qwen3-8B", args: [--tensor-parallel-size=2]}
""",
    "KServe's LLM service": """\
kind: LLMInferenceService
spec:
  model: {uri: "hf://Qwen/Qwen3-8B", name: chat}
  replicas: 3
  parallelism: {tensor: 2}
  template:
    containers:
    - name: main
      env: [{name: VLLM_ADDITIONAL_ARGS, value: --max-num-seqs 48}]
""",
    "a chart with a command": """\
image:
  repository: vllm/vllm-openai
  tag: latest
  command: [vllm, serve, Qwen/Qwen3-8B, -tp, "2", --max-num-seqs, "48"]
replicaCount: 3
""",
    "a chart with keys": """\
replicaCount: 3
image: {repository: vllm/vllm-openai, tag: latest}
vllm: {model: Qwen/Qwen3-8B, tensorParallelSize: 2, extraArgs: [--max-num-seqs, 48]}
""",
    "a chart with pools": """\
modelArtifacts: {uri: "hf://Qwen/Qwen3-8B"}
decode:
  replicas: 3
  parallelism: {tensor: 2}
  containers: [{name: vllm, modelCommand: vllmServe, args: [--max-num-seqs, "48"]}]
prefill: {create: false, containers: [{modelCommand: vllmServe}]}
""",
}


@pytest.mark.parametrize("name", SOURCES)
def test_ways_to_write_one_fleet(name, read):
    beside = {
        ".env": '# ours\nMODEL="Qwen/Qwen3-8B"\nexport SEQS=48 # enough',
        "conf/a.yaml": "model: Qwen/Qwen3-8B\ntensor_parallel_size: 2\nmax-num-seqs: 48",
    }
    config = read(SOURCES[name], beside=beside)
    assert config.settings.pop("router", "round-robin") == "round-robin"
    assert (config.settings, config.warnings) == (FLEET, ())


def test_the_nodes_of_a_replica_are_not_replicas(read):
    command = "command: [vllm, serve, m, -tp=16, --nnodes=2, --node-rank=$(RANK)]"
    config = read(workload(command, "StatefulSet", replicas=4))
    assert config.settings["replicas"] == 2 and not config.warnings


def test_one_of_several_servers_is_chosen_by_name(read, tmp_path):
    text = (
        workload(f"{IMAGE}\nargs: {ARGS}") + "\n---\n" + workload(f"{IMAGE}\nargs: [e]", name="e")
    )
    with pytest.raises(InputError, match=r"different servers \(chat, e\).*FILE#chat"):
        read(text)
    assert read_server(tmp_path / "source#chat").settings == FLEET


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (workload(f"{IMAGE}\nargs: [m]\nresources: {{limits: {{nvidia.com/gpu: 4}}}}"), "4 GPUs"),
        (workload(f"{IMAGE}\nargs: [m]") + "\n---\nkind: ScaledObject", "An autoscaler"),
        (f"modelSpec: [{{{IMAGE}, modelURL: m, enableLoRA: true}}]", "--enable-lora,"),
        (f"modelSpec: [{{{IMAGE}, modelURL: m, vllmConfig: {{dtype: auto}}}}]", "caching off"),
        (f"modelSpec: [{{{IMAGE}, modelURL: m, lmcacheConfig: {{enabled: true}}}}]", "--kv-trans"),
        (f"{IMAGE}\nargs: [m]\nvllmConfig: {{maxLoras: 4, hfToken: sk-secret}}", "--max-loras,"),
        (f"{IMAGE}\nargs: [m]\nllm: {{maxModelLen: 9, gpuMemUtil: 1}}", "maxModelLen, gpuMemUtil,"),
        (f"{IMAGE}\nargs: [m]\nextraFlags: [--tensor-parallel-size=2]", "have extraFlags,"),
        (f"services: {{a: {{{IMAGE}, command: m, environment: [MAX_NUM_SEQS=4]}}}}", "MAX_NUM_S"),
        (workload(f"{IMAGE}\nargs: [m]\nenvFrom: [configMapRef: {{name: c}}]"), "ConfigMap 'c'"),
        (workload(f"{IMAGE}\nargs: [m]\nresources: {{limits: {{x/mig-1g.10gb: 1}}}}"), "a part of"),
        (workload(f"{IMAGE}\nargs: [m]", "DaemonSet"), "every node"),
        (SOURCES["KServe"] + "      resources: {requests: {nvidia.com/gpu: 4}}", "4 GPUs"),
    ],
)
def test_what_is_not_modelled_is_named(text, words, read):
    (warning,) = read(text).warnings
    assert words in warning and "sk-secret" not in warning


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"services: {{a: {{{IMAGE}, command: 'm -tp ${{TP}}'}}}}", "--tp is '$TP'"),
        (f"services: {{a: {{{IMAGE}, command: m, scale: $N}}}}", "scale is '$N'"),
        (f"services: {{a: {{{IMAGE}, extends: b}}}}", "extends another"),
        (f"services: {{a: {{{IMAGE}}}}}", "no arguments"),
        (workload(f"{IMAGE}\nargs: [m, $(EXTRA)]"), "'$EXTRA'"),
        (workload(f"{IMAGE}\ncommand: [/absent.sh]"), "holds neither"),
        (workload(f"{IMAGE}\nargs: [m]", replicas="{{ .Values.n }}"), "Helm template"),
        ("services:\n  a:\n    command: vllm serve m --api-key sk-secret: x\n", "YAML: line 3"),
        (workload("command: [sh, -c]\nargs: [vllm serve m, -tp, '2']"), "never gets them"),
        ("modelSpec: [{repository: x, modelURL: a}, {repository: y, modelURL: b}]", "differ in"),
        (f"prefill: &a {{{IMAGE}, args: [m]}}\ndecode: *a", "(prefill, decode), which differ"),
        (f"services: {{a: &a {{{IMAGE}, command: m}}, b: {{<<: *a, profiles: [x]}}}}", "profiles"),
        ("services: {db: {image: postgres}}", "holds neither"),
        ("services: &a {b: *a}", "Not valid YAML"),
        (
            "a0: &a0 [x, x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "aliases make over",
        ),
    ],
)
def test_what_is_not_known_is_refused_by_name(text, words, read):
    with pytest.raises(InputError, match=re.escape(words)) as refusal:
        read(text)
    assert "sk-secret" not in str(refusal.value)


def test_a_plan_searches_the_replicas_and_judges_todays(servecast, trace, cases):
    manifest = cases / "kubernetes-deployment" / "deployment.yaml"
    flags = (
        "--gpu",
        "h100",
        "--slo",
        "ttft.p99=2s",
        "--from-vllm",
        manifest,
        "--current",
        manifest,
    )
    outcome = servecast("plan", trace, *flags, "--json")
    assert (outcome.json["minimum"]["gpus"], outcome.json["current"]["gpus"]) == (2, 12)
    assert "6 replicas are left to the search" in " ".join(outcome.json["warnings"])
    plan = planner.plan(trace, "ttft.p99=2s", gpu="h100", from_server=manifest, current=manifest)
    assert list(plan.fleets.loc[["minimum", "current"], "gpus"]) == [2, 12]


def test_python_and_scenarios_read_a_server(servecast, trace, tmp_path):
    (tmp_path / "run.sh").write_text("sglang serve --model qwen3-8b --tp 2 --enable-lora")
    (tmp_path / "s.yaml").write_text(
        "{trace: trace.csv, gpu: h100, from-vllm: run.sh, configurations: {a: {replicas: 2}}}"
    )
    compared = servecast("compare", tmp_path / "s.yaml", "--json").json["configurations"]["a"]
    called = planner.predict(trace, gpu="h100", from_server=tmp_path / "run.sh", replicas=2).data
    assert called == compared and called["gpus"] == 4 and "sglang" in called["launch_command"]
    assert any("--enable-lora" in warning for warning in called["warnings"])
