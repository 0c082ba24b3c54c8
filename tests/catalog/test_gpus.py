import csv
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from planner.catalog.gpus import GPUS, Gpu, find_gpu, gpu_key
from planner.cost.bundled import bundled_profile
from planner.cost.select import Costs
from planner.engines import deploy
from planner.errors import InputError
from planner.store.store import open_store

SHEET = {"memory_gib": 23.5, "bandwidth_tb_s": 1.008, "bf16_tflops": 165, "link_gb_s": 32}


@pytest.mark.parametrize(
    ("name", "key"),
    [
        *(
            (name, "h100")
            for name in ("H100-SXM", "h100_sxm", "H100 80 GB", "NVIDIA H100 80GB HBM3")
        ),
        ("NVIDIA H200", "h200"),
        ("b200_sxm", "b200"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA B300 SXM6 AC", "b300"),
        ("NVIDIA GB200", "gb200"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000"),
        ("AMD Instinct MI300X VF", "mi300x"),
        *((gpu.label, gpu.name) for gpu in GPUS.values()),
    ],
)
def test_aliases(name, key):
    assert find_gpu(name) is GPUS[key]


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition",
        "AMD Instinct MI300A",
        "H100 NVL",
        "H200 NVL",
        "A100-SXM4-40GB",
        "A100 80GB PCIe",
        "GH200",
        "L40",
    ],
)
def test_relatives_are_not_the_built_in(name):
    assert gpu_key(name) not in GPUS
    with pytest.raises(InputError, match="datasheet"):
        find_gpu(name)


def test_other_gpus_get_one_key_however_they_are_written():
    assert gpu_key("NVIDIA GeForce RTX 4090") == gpu_key("rtx4090") == "rtx-4090"
    assert gpu_key("NVIDIA RTX PRO 6000") == gpu_key("rtxpro6000")


@given(st.text() | st.lists(st.sampled_from(["rtx", "pro", "80", "gb", " ", "-"])).map("".join))
def test_a_key_is_its_own_key(name):
    assert gpu_key(gpu_key(name)) == gpu_key(name) != ""


def test_datasheet_in_either_format(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(SHEET | {"name": "RTX 4090", "fp8_tflops": 330}))
    (tmp_path / "old.toml").write_text("\n".join(f"{key} = {SHEET[key]}" for key in SHEET))
    rtx = Gpu("rtx-4090", "RTX 4090", 23.5, 1.008, 165, 330, 32)
    assert find_gpu(str(tmp_path / "a.json")) == rtx
    assert find_gpu(str(tmp_path / "old.toml")) == Gpu("old", "old", 23.5, 1.008, 165, None, 32)


def test_built_ins_hold_the_published_figures(reference_data):
    rows = list(csv.DictReader((reference_data / "gpus.csv").read_text().splitlines()))
    assert {find_gpu(row["gpu"]).name for row in rows} == set(GPUS)
    for row in rows:
        gpu, row["bandwidth_tb_s"] = find_gpu(row["gpu"]), row["memory_tb_s"]
        assert 0.9 < gpu.memory_gib / float(row["memory_gib"]) <= 1
        for key in (vars(gpu).keys() & row.keys()) - {"memory_gib"}:
            assert (getattr(gpu, key) or 0) == pytest.approx(float(row[key] or 0), rel=1e-3)


def test_a_datasheet_may_describe_nodes(tmp_path):
    more = {"gpus_per_node": 4, "network_gb_s": 12.5, "fp4_tflops": 660, "vendor": "AMD"}
    (path := tmp_path / "card.json").write_text(json.dumps(SHEET | more))
    assert find_gpu(str(path)) == Gpu(
        "card", "card", 23.5, 1.008, 165, None, 32, 660, 4, 4, 12.5, "amd"
    )


@pytest.mark.parametrize("stored_as", ["l4", "rtx-pro-6000-blackwell-server-edition"])
def test_a_datasheet_keeps_the_profiles_stored_before_its_gpu_was_built_in(tmp_path, stored_as):
    (path := tmp_path / "card.json").write_text(json.dumps(SHEET | {"name": stored_as}))
    with open_store(str(tmp_path / "old.db")) as store:
        store.save_profile(replace(bundled_profile(GPUS["l40s"]), name="mine", gpu=stored_as))
        for gpu in (str(path), stored_as):
            deployment = deploy({"model": "qwen3-0.6b", "gpu": gpu})
            assert Costs(stored=store.profiles).of(deployment).profile.name == "mine"


def test_datasheet_never_passes_for_a_built_in(tmp_path):
    (path := tmp_path / "h100.json").write_text(json.dumps(SHEET))
    assert gpu_key(find_gpu(str(path)).name) not in GPUS


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (None, "Cannot read"),
        ("{", "not valid JSON"),
        ("[]", "must hold the keys"),
        ("{}", "number for memory_gib"),
        (json.dumps(SHEET | {"bandwidth_tb_s": 1008}), "bandwidth_tb_s is 1008"),
        (json.dumps(SHEET | {"memory_gib": float("nan")}), "memory_gib is nan"),
        (json.dumps(SHEET | {"memory_gib": "24"}), "number for memory_gib"),
        (json.dumps(SHEET | {"gpus_per_node": 2.5}), "whole number for gpus_per_node"),
        (json.dumps(SHEET | {"vendor": "acme"}), "vendor"),
        (json.dumps(SHEET | {"fp8_tflop": 330}), "Did you mean 'fp8_tflops'"),
    ],
)
def test_bad_datasheets(tmp_path, text, reason):
    path = tmp_path / "gpu.json"
    if text:
        path.write_text(text)
    with pytest.raises(InputError, match=reason):
        find_gpu(str(path))
