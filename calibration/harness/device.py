"""The device under test: what it is, how much of it is free, and its raw speed."""

import os
from dataclasses import dataclass

import torch

from calibration.harness import timing
from calibration.harness.host import cpu_name, driver_version
from calibration.harness.layout import GIB
from planner.catalog.gpus import gpu_key
from planner.errors import InputError

CPU_ROOM = 4 * GIB
CUDA_RESERVE = 2 * GIB  # for kernels loaded late, workspaces, self-checks and fragmentation


@dataclass(frozen=True)
class Device:
    where: torch.device
    dtype: torch.dtype
    name: str
    gpu: str  # the key under which its profiles are found
    driver: str | None
    room: int  # bytes that a model may take
    noise: float  # the spread above which a point is measured again

    @property
    def cuda(self) -> bool:
        return self.gpu != "cpu"

    @property
    def clock(self) -> timing.Clock:
        """One that times any job."""
        return timing.event_clock if self.cuda else timing.wall_clock

    def rates(self) -> dict[str, float]:
        """Copy bandwidth, counting reads and writes, and the rate of a large matrix product."""
        size, side = (GIB // 2, 8192) if self.cuda else (GIB // 16, 512)
        source, target = torch.ones(2, size, dtype=torch.uint8, device=self.where)
        copy = timing.measure(self.clock, lambda: target.copy_(source), self.noise)
        a, b = torch.randn(2, side, side, dtype=self.dtype, device=self.where)
        product = timing.measure(self.clock, lambda: a @ b.T, self.noise)
        return {
            "copy_gb_s": 2 * size / copy.ms / 1e6,
            "matmul_tflops": 2 * side**3 / product.ms / 1e9,
        }


def find_device(wanted: str | None) -> Device:
    if wanted == "cpu" or (wanted is None and not torch.cuda.is_available()):
        return _cpu()
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise InputError(
            f"PyTorch {torch.__version__} sees {torch.cuda.device_count()} CUDA devices, and this "
            f"run needs {index + 1}. Check the driver and the PyTorch build, or use --device cpu."
        )
    torch.cuda.set_device(index)
    name = torch.cuda.get_device_name(index)
    free, _ = torch.cuda.mem_get_info(index)
    dtype = torch.bfloat16 if torch.cuda.get_device_capability(index) >= (8, 0) else torch.float16
    where, room = torch.device("cuda", index), free - CUDA_RESERVE
    return Device(where, dtype, name, gpu_key(name), driver_version(), room, noise=0.03)


def _cpu() -> Device:
    if "OMP_NUM_THREADS" not in os.environ:
        # With a thread on every core, any other process stalls them all.
        torch.set_num_threads(max(1, min(torch.get_num_threads(), (os.cpu_count() or 1) // 2)))
    name = f"{cpu_name()}, {torch.get_num_threads()} thread(s)"
    # Many CPUs only emulate 16-bit products.
    return Device(torch.device("cpu"), torch.float32, name, "cpu", None, CPU_ROOM, noise=0.1)
