"""GPUs: the built-in datasheets, the names they go by, and datasheet files for any other."""

import json
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from planner.errors import InputError, check_range, unknown
from planner.files import decode

Vendor = Literal["nvidia", "amd"]


@dataclass(frozen=True)
class Gpu:
    name: str
    label: str
    memory_gib: float  # what vLLM sees, a little under the size on the box
    bandwidth_tb_s: float
    bf16_tflops: float  # dense; the figure "with sparsity" is twice this
    fp8_tflops: float | None
    link_gb_s: float  # to another GPU of its link domain, one way
    fp4_tflops: float | None = None
    gpus_per_node: int = 8
    gpus_per_link_domain: int = 8  # more than a node where NVLink spans a rack
    network_gb_s: float = 25  # each GPU's rate to other link domains, one way
    vendor: Vendor = "nvidia"


# fmt: off
GPUS = {gpu.name: gpu for gpu in (
    #                                GiB   TB/s   bf16   fp8 link    fp4  node domain network
    Gpu("h100", "H100 SXM",          79.19,  3.35,   989,  1978, 450,   None, 8,  8,  50),
    Gpu("h200", "H200 SXM",         139.80,   4.8,   989,  1978, 450,   None, 8,  8,  50),
    Gpu("b200", "B200 SXM",         178.35,   7.7,  2250,  4500, 900,   9000, 8,  8,  50),
    Gpu("a100", "A100 SXM 80GB",     79.25, 2.039,   312,  None, 300,   None, 8,  8,  25),
    Gpu("l40s", "L40S",              44.39, 0.864,   362,   733,  32,   None, 8,  8,  50),
    Gpu("b300", "B300 SXM",         267.69,  7.75,  2250,  4500, 900,  14000, 8,  8, 100),
    Gpu("gb200", "GB200 NVL72",     184.31,     8,  2500,  5000, 900,  10000, 4, 72,  50),
    Gpu("gb300", "GB300 NVL72",     276.50,     8,  2500,  5000, 900,  15000, 4, 72, 100),
    Gpu("rtx-pro-6000", "RTX PRO 6000", 94.97, 1.792, 467.8, 935.6,  64, 1871.2, 8,  8,  50),
    Gpu("l4", "L4",                  22.03,   0.3,   121,   242,  32,   None, 8,  8,  25),
    Gpu("h100-pcie", "H100 PCIe",    79.19,     2, 756.5,  1513,  64,   None, 8,  8,  50),
    Gpu("mi300x", "MI300X",         191.98,   5.3,  1307,  2615, 448,   None, 8,  8,  50, "amd"),
    Gpu("mi325x", "MI325X",         255.98,     6,  1307,  2615, 448,   None, 8,  8,  50, "amd"),
    Gpu("mi355x", "MI355X",         287.98,     8,  2516,  5033, 538,  10066, 8,  8,  50, "amd"),
)}
# fmt: on

# Words that may accompany a name. Any other (NVL, 40GB, MIG, Max-Q) means different hardware.
_INSTINCT = {"amd", "instinct", "oam", "vf", "hbm3", "hbm3e"}
_SAME_HARDWARE = {
    "h100": {"sxm", "sxm5", "hgx", "80gb", "hbm3"},
    "h200": {"sxm", "sxm5", "hgx", "141gb", "hbm3e"},
    "b200": {"sxm", "sxm6", "hgx", "180gb", "hbm3e"},
    "a100": {"sxm", "sxm4", "hgx", "80gb", "hbm2e"},
    "l40s": {"pcie", "48gb"},
    "b300": {"sxm", "sxm6", "hgx", "ac", "pc", "270gb", "288gb", "hbm3e"},
    "gb200": {"nvl72", "186gb", "hbm3e"},
    "gb300": {"nvl72", "288gb", "hbm3e"},
    "rtx-pro-6000": {"blackwell", "server", "edition", "se", "pcie", "96gb"},
    "l4": {"pcie", "24gb"},
    "h100-pcie": {"80gb", "hbm2e"},
    "mi300x": {*_INSTINCT, "192gb"},
    "mi325x": {*_INSTINCT, "256gb"},
    "mi355x": {*_INSTINCT, "288gb"},
}
# Databases hold the profiles of a datasheet named like one of these under "h100-datasheet".
_RESERVED = ("h100", "h200", "b200", "a100", "l40s")

# Wide enough for any accelerator, narrow enough to catch GB/s given as TB/s or MiB as GiB.
_FIGURES = {
    "memory_gib": (1, 2_000),
    "bandwidth_tb_s": (0.01, 50),
    "bf16_tflops": (1, 100_000),
    "link_gb_s": (1, 10_000),
}
_OPTIONAL_FIGURES = {
    "fp8_tflops": (1, 200_000),
    "fp4_tflops": (1, 400_000),
    "gpus_per_node": (1, 1_024),
    "gpus_per_link_domain": (1, 1_024),
    "network_gb_s": (0.1, 2_000),
}


def gpu_key(name: str) -> str:
    """The built-in's key if `name` is one of its names, else a slug that is its own key."""
    text = re.sub(r"(?<=\d)\s+gb", "gb", name.lower())
    text = re.sub(r"rtx(pro)?", r"rtx \1 ", text)  # rtx4090 is the RTX 4090
    words = [word for word in re.findall(r"[a-z0-9]+", text) if word not in ("nvidia", "geforce")]
    for key, extras in _SAME_HARDWARE.items():
        if set(words) - extras == set(key.split("-")):
            return key
    return "-".join(words) or "unknown"


def find_gpu(name_or_path: str) -> Gpu:
    """Look up a built-in GPU, or read a datasheet file."""
    if name_or_path.lower().endswith((".json", ".toml")):
        return _read_datasheet(Path(name_or_path))
    if gpu := GPUS.get(gpu_key(name_or_path)):
        return gpu
    remedy = (
        "For any other GPU, NVL and 40GB versions included, give a .toml or .json datasheet "
        f"with {', '.join(_FIGURES)}."
    )
    raise unknown("GPU", name_or_path, GPUS, remedy)


def _read_datasheet(path: Path) -> Gpu:
    parse = tomllib.loads if path.suffix.lower() == ".toml" else json.loads
    try:
        sheet = parse(decode(path.read_bytes()))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid {path.suffix[1:].upper()}: {error}.") from error
    if not isinstance(sheet, dict):
        raise InputError(f"{path} must hold the keys {', '.join(_FIGURES)}.")

    keys = ["name", "label", "vendor", *_FIGURES, *_OPTIONAL_FIGURES]
    for key in sheet:
        if key not in keys:
            raise unknown(f"key in {path}:", key, keys)
    name = str(sheet.get("name") or path.stem)
    key = gpu_key(f"{name} datasheet" if gpu_key(name) in _RESERVED else name)
    vendor = str(sheet.get("vendor") or GPUS.get(key, GPUS["h100"]).vendor).lower()
    if vendor not in get_args(Vendor):
        raise unknown(f"vendor in {path}:", vendor, get_args(Vendor))
    facts = _figures(path, sheet)
    facts["vendor"] = vendor
    return Gpu(key, str(sheet.get("label") or name), **facts)


def _figures(path: Path, sheet: dict[str, Any]) -> dict[str, Any]:
    figures: dict[str, Any] = {"fp8_tflops": None}
    for key, (low, high) in (_FIGURES | _OPTIONAL_FIGURES).items():
        if (value := sheet.get(key)) is None and key in _OPTIONAL_FIGURES:
            continue
        whole = key.startswith("gpus_per")
        if type(value) not in ((int,) if whole else (int, float)):
            kind = "whole number" if whole else "number"
            raise InputError(f"{path} needs a {kind} for {key}. Take it from the GPU's datasheet.")
        check_range(f"{path}: {key}", value, low, high)
        figures[key] = value
    figures.setdefault("gpus_per_link_domain", figures.get("gpus_per_node", Gpu.gpus_per_node))
    return figures
