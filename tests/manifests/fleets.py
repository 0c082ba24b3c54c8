"""Plans for any fleet, made from a saved one without a search."""

import json
from pathlib import Path

import yaml

from planner.engines import deploy
from planner.manifests.render import manifests_of

SAVED = json.loads((Path(__file__).parents[1] / "released" / "1" / "plan.json").read_text())
SMALL = {"model": "llama-3.1-8b", "gpu": "h100", "replicas": 3}
WIDE = {"model": "deepseek-r1", "gpu": "b200", "replicas": 2, "max_model_len": 32_768}
WIDE |= {"data_parallel_size": 16, "enable_expert_parallel": True, "max_num_seqs": 64}
RULE = "min=2,max=9,metric=requests,target=24,startup=90s,interval=15s,cooldown=120s"
ENGINES = ("vllm", "sglang", "trtllm")
# Between them these have every kind of object.
KINDS = [
    fleet | {"scheduler": engine}
    for engine in ENGINES
    for fleet in (
        SMALL | {"prefill_replicas": 2, "router": "prefix-aware", "kv_offloading_size": 20},
        WIDE | {"autoscale": RULE, "router": "session-affinity"},
    )
] + [SMALL | {"gpu": "mi300x", "tp": 2}, SMALL | {"replicas": 1, "scheduler": "trtllm"}]


def plan_for(settings, name="chat", **others):
    if rule := (settings := dict(settings)).pop("autoscale", None):
        scaling = {"rule": rule, "met": True, "start_replicas": settings["replicas"]}
        others = {"autoscaling": scaling} | others
    fleet = deploy(settings)
    sizes = {key: getattr(fleet, key) for key in ("scheduler", "replicas", "prefill_replicas")}
    sizes |= {"gpus": fleet.gpus, "nodes": fleet.nodes, "settings": settings}
    return SAVED | {"name": name, "recommended": SAVED["recommended"] | sizes} | others


def files_for(settings, **others):
    return manifests_of(plan_for(settings, **others)).files


def documents(text):
    return list(yaml.load_all(text, yaml.CSafeLoader))


def objects_for(settings):
    """By kind, and by what follows the fleet's name."""
    found = documents(files_for(settings)["kubernetes.yaml"])
    return {(o["kind"], o["metadata"]["name"].removeprefix("chat").strip("-")): o for o in found}


def pods(each):
    spec = each.get("spec", {})
    group = spec.get("leaderWorkerTemplate", {})
    found = (spec.get("template"), group.get("leaderTemplate"), group.get("workerTemplate"))
    return [template for template in found if template]


def container(template):
    (only,) = template["spec"]["containers"]
    return only
