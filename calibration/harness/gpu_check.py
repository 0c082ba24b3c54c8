"""Check and time this machine's GPU, and leave the results in one folder.

It needs only PyTorch. Each part runs in a process of its own, within its share of the time, so one
that fails or hangs costs only itself. Without a GPU it runs on shrunken models, to test itself.
"""

import argparse
import json
import multiprocessing
import os
import platform
import shlex
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch

from calibration.harness import run
from calibration.harness.bench import StepTimer
from calibration.harness.device import find_device
from calibration.harness.grid import grid
from calibration.harness.host import gpu_facts
from calibration.harness.records import REPLAYED, FileLog
from calibration.harness.replayed import replayed
from calibration.harness.settings import HarnessOptions
from calibration.harness.shapes import BatchShape, Requests
from planner.catalog.flat import FlatExperts, FlatModel
from planner.catalog.methods import with_precision
from planner.catalog.model import Model
from planner.catalog.models import find_model
from planner.errors import InputError

Part = Callable[[Path, float], None]  # given the folder, and the time by which it must end

SWEPT = ("llama-3.1-8b", "qwen2.5-14b")
# Paths that the sweeps do not take, tried on one layer: model and quantization.
CHECKED = {"experts": ("qwen3-30b-a3b", None), "fp8": ("llama-3.1-8b", "fp8")}
IMPORT_S = 30  # of the budget, left for starting Python and importing PyTorch
ENDING_SHARE = 0.08  # of a part's time, left for its last sample
REPLAYED_SHARE = 0.25
SMALL = HarnessOptions(max_num_batched_tokens=64, max_model_len=256)
SMALL_SWEEP, SMALL_REPLAY = 28, 8  # on a CPU these counts end a part, whatever its speed
GPU_FACTS = (
    *("name", "driver_version", "memory.total", "memory.used", "mig.mode.current"),
    *("power.limit", "power.draw", "clocks.max.sm", "clocks.sm", "temperature.gpu"),
)
LOG = "log.txt"
STOPPING = (signal.SIGINT, signal.SIGTERM)
INTERRUPTED = "interrupted"

say = partial(print, flush=True)


def device_facts(folder: Path, _: float) -> None:
    """Saved before the device is touched as well, in case that fails."""
    facts: dict[str, object] = {
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "nvidia_smi": gpu_facts(*GPU_FACTS),
    }
    (path := folder / "device.json").write_text(json.dumps(facts, indent=2))
    device = find_device(None)
    facts |= {"device": device.name, "gpu": device.gpu, "rates": device.rates()}
    path.write_text(json.dumps(facts, indent=2))
    say(json.dumps(facts))
    if facts["nvidia_smi"] and not device.cuda and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        raise InputError(
            "This machine has a GPU that PyTorch cannot use, so every part runs on the CPU. "
            "Check the driver, and that this Python holds a CUDA build of PyTorch."
        )


def sweep(name: str, folder: Path, end: float) -> None:
    """The grid, and then a replayed run that the fit is tested on."""
    timer, log = _timer(name, None, None), FileLog(folder / f"{name}.jsonl")
    done = run.begin(timer, log, say)
    counts = (None, None) if timer.device.cuda else (SMALL_SWEEP, SMALL_REPLAY)
    until = end - REPLAYED_SHARE * (end - time.monotonic())
    samples = list(run.sweep(timer, islice(grid(timer.limits), counts[0]), log, done, until))
    shapes = islice(replayed(timer.limits), counts[1])
    samples += run.sweep(timer, shapes, log, done, end, REPLAYED)
    run.conclude(timer.header(), samples, say)
    if state := gpu_facts(*GPU_FACTS):
        say(f"The GPU afterwards: {state}")
    _require_fast_paths(timer)


def self_check(name: str, quantization: str | None, _: Path, end: float) -> None:
    timer = _timer(name, quantization, layers=1)
    say(*timer.introduce(), sep="\n")
    shape = BatchShape((Requests(2, 1, 100), Requests(1, 6, 20)))
    say(f"One mixed step ({shape}) takes {timer.measure(shape, end).step_ms:.2f} ms.")
    _require_fast_paths(timer)


def _require_fast_paths(timer: StepTimer) -> None:
    if fallbacks := [check.fallback for check in timer.checks if check.fallback]:
        raise InputError(" ".join(fallbacks))


def _timer(name: str, quantization: str | None, layers: int | None) -> StepTimer:
    device, model, options = find_device(None), find_model(name), HarnessOptions()
    if not device.cuda:
        model, options = _shrunken(model), SMALL
    model = with_precision(model, quantization, None)
    return StepTimer(model, device, replace(options, layers=layers))


def _shrunken(model: Model) -> Model:
    heads, experts = model.nominal.heads // 8, FlatExperts(8, 2, 32) if model.experts else None
    name = f"shrunken-{model.name}"
    return FlatModel(name, 1, 16 * heads, heads, 1, 16, 128, 512, 256, experts=experts).model()


# Each with its weight in the time. What one leaves over goes to those after it, so the sweeps,
# which use all that they get, come last. The others need room for a cold disk and compiler.
PARTS: dict[str, tuple[Part, float]] = {
    "the device's facts": (device_facts, 2),
    **{f"self-checks of {path}": (partial(self_check, *of), 3) for path, of in CHECKED.items()},
    **{f"steps of {name}": (partial(sweep, name), 5) for name in SWEPT},
}


def _in_child(part: Part, folder: Path, end: float) -> None:
    os.setpgid(0, 0)
    for number in (*STOPPING, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    signal.alarm(round(end - time.monotonic()) + 10)  # should the parent have been killed
    with (folder / LOG).open("a", buffering=1) as log:
        sys.stdout = sys.stderr = log
        for descriptor in (1, 2):  # for what compilers and CUDA print
            os.dup2(log.fileno(), descriptor)
        try:
            with torch.no_grad():
                part(folder, end - ENDING_SHARE * (end - time.monotonic()))
        except Exception:
            traceback.print_exc()
            os._exit(1)
    os._exit(0)  # without waiting for the compiler's threads


def _outcome(part: Part, folder: Path, seconds: float) -> str | None:
    """None if it went well."""
    end, signals = time.monotonic() + seconds, list[int]()
    # Noted and not raised, since an exception in the middle of the fork would orphan the child.
    handlers = {each: signal.signal(each, lambda n, _: signals.append(n)) for each in STOPPING}
    # This process never touches CUDA, so it may be forked, and PyTorch is imported only once.
    child = multiprocessing.get_context("fork").Process(target=_in_child, args=(part, folder, end))
    child.start()
    assert child.pid
    # Not `join`, whose pipe the compiler's workers keep open.
    while child.is_alive() and time.monotonic() < end and not signals:
        time.sleep(0.05)
    status = child.exitcode
    child.kill()
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)  # the compiler's workers
    child.join(5)  # until it has let go of the GPU's memory
    for number, handler in handlers.items():
        signal.signal(number, handler)
    if signals:
        return INTERRUPTED
    return "ran out of time" if status is None else f"failed, status {status}" if status else None


def check(folder: Path, seconds: float) -> int:
    """The number of parts that failed."""
    end, failed = time.monotonic() + max(seconds - IMPORT_S, seconds / 2), 0
    weights = [weight for _, weight in PARTS.values()]
    with (folder / LOG).open("a", buffering=1) as log, (folder / LOG).open(errors="replace") as new:
        new.seek(0, os.SEEK_END)
        for index, (name, (part, weight)) in enumerate(PARTS.items()):
            start = time.monotonic()
            share_s = max(0, end - start) * weight / sum(weights[index:])
            print(f"== {name}, in at most {share_s:.0f} s", file=log)
            say(new.read(), end="")
            problem = _outcome(part, folder, share_s)
            print(f"== {name}: {problem or 'ok'} ({time.monotonic() - start:.0f} s)", file=log)
            say(new.read())
            if problem == INTERRUPTED:
                raise KeyboardInterrupt
            failed += bool(problem)
    return failed


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m calibration.harness.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="The folder to write, or resume.")
    parser.add_argument("--budget", default="8m", help="The longest that it takes. Default: 8m.")
    options = parser.parse_args(arguments)
    following = f"Next: servecast calibrate fit {shlex.quote(str(options.out))}"
    try:
        seconds = HarnessOptions(budget=options.budget).budget_s
        options.out.mkdir(parents=True, exist_ok=True)
        failed = check(options.out, seconds)
    except (InputError, OSError) as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        say(f"Stopped. The samples so far are kept, and the same command resumes. {following}")
        return 130
    say(f"{len(PARTS) - failed} of {len(PARTS)} parts passed. {following}")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
