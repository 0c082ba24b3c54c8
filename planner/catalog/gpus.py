"""GPUs: the built-in datasheets, the names they go by, and datasheet files for any other."""

import json
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

from planner.errors import InputError, check_range, unknown
from planner.files import decode


@dataclass(frozen=True)
class Gpu:
    name: str
    label: str
    memory_gib: float  # what vLLM sees, a little under the size on the box
    bandwidth_tb_s: float
    bf16_tflops: float  # dense; the figure "with sparsity" is twice this
    fp8_tflops: float | None
    link_gb_s: float  # to another GPU, one way


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("h100", "H100 SXM", 79.19, 3.35, 989, 1978, 450),
        Gpu("h200", "H200 SXM", 139.80, 4.8, 989, 1978, 450),
        Gpu("b200", "B200 SXM", 178.35, 7.7, 2250, 4500, 900),
        Gpu("a100", "A100 SXM 80GB", 79.25, 2.039, 312, None, 300),
        Gpu("l40s", "L40S", 44.39, 0.864, 362, 733, 32),
    )
}

# Words that may accompany a name. Any other (PCIe, NVL, 40GB, MIG) means different hardware.
_SAME_HARDWARE = {
    "h100": {"sxm", "sxm5", "hgx", "80gb", "hbm3"},
    "h200": {"sxm", "sxm5", "hgx", "141gb", "hbm3e"},
    "b200": {"sxm", "sxm6", "hgx", "180gb", "hbm3e"},
    "a100": {"sxm", "sxm4", "hgx", "80gb", "hbm2e"},
    "l40s": {"pcie", "48gb"},
}

# Wide enough for any accelerator, narrow enough to catch GB/s given as TB/s or MiB as GiB.
_FIGURES = {
    "memory_gib": (1, 2_000),
    "bandwidth_tb_s": (0.01, 50),
    "bf16_tflops": (1, 100_000),
    "fp8_tflops": (1, 200_000),
    "link_gb_s": (1, 10_000),
}


def gpu_key(name: str) -> str:
    """The built-in's key if `name` is one of its names, else a slug that is its own key."""
    text = re.sub(r"(?<=\d)\s+gb", "gb", name.lower())
    text = re.sub(r"rtx(pro)?", r"rtx \1 ", text)  # rtx4090 is the RTX 4090
    words = [word for word in re.findall(r"[a-z0-9]+", text) if word not in ("nvidia", "geforce")]
    for key, extras in _SAME_HARDWARE.items():
        if set(words) - extras == {key}:
            return key
    return "-".join(words) or "unknown"


def find_gpu(name_or_path: str) -> Gpu:
    """Look up a built-in GPU, or read a datasheet file."""
    if name_or_path.lower().endswith((".json", ".toml")):
        return _read_datasheet(Path(name_or_path))
    if gpu := GPUS.get(gpu_key(name_or_path)):
        return gpu
    remedy = (
        "For any other GPU, PCIe and NVL versions included, give a .toml or .json datasheet "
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

    keys = ["name", "label", *_FIGURES]
    for key in sheet:
        if key not in keys:
            raise unknown(f"key in {path}:", key, keys)
    for key, (low, high) in _FIGURES.items():
        value = sheet.setdefault(key, None)
        if type(value) not in (int, float) and (key, value) != ("fp8_tflops", None):
            raise InputError(f"{path} needs a number for {key}. Take it from the GPU's datasheet.")
        check_range(f"{path}: {key}", value, low, high)

    name = str(sheet.get("name") or path.stem)
    label = str(sheet.get("label") or name)
    if gpu_key(name) in GPUS:  # or it would be planned with the built-in's measurements
        name += " datasheet"
    return Gpu(gpu_key(name), label, **{key: sheet[key] for key in _FIGURES})
