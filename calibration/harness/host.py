"""What this machine says of its processor and its GPUs, without PyTorch."""

import platform
import re
import subprocess
from pathlib import Path


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return f"{named[1] if named else platform.machine()} CPU"


def gpu_facts(*names: str) -> list[dict[str, str]]:
    """Fields of `nvidia-smi --query-gpu`, for each GPU. None without NVIDIA's driver."""
    command = ["nvidia-smi", f"--query-gpu={','.join(names)}", "--format=csv,noheader"]
    try:
        lines = subprocess.check_output(command, text=True, timeout=20).splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
    return [dict(zip(names, line.split(", "), strict=False)) for line in lines]


def driver_version() -> str | None:
    return next((gpu["driver_version"] for gpu in gpu_facts("driver_version")), None)
