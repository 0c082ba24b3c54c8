"""A run from start to end: set up, check, then time shapes until the budget is spent."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from calibration.harness.grid import CORNERS, Limits, grid, interleaved
from calibration.harness.layout import check_supported
from calibration.harness.records import Sample, SampleLog, achieved, beside
from calibration.harness.settings import HarnessOptions
from calibration.harness.shapes import BatchShape, Requests
from planner.catalog.methods import with_precision
from planner.catalog.model import Model
from planner.catalog.models import find_model
from planner.errors import InputError

if TYPE_CHECKING:
    from calibration.harness.bench import StepTimer

Say = Callable[[str], None]
MoreShapes = Callable[
    [Model, str, Limits], Iterable[BatchShape]
]  # given the model and the GPU's key

ENOUGH = 100  # samples for a first fit
MOST_PASSED_OVER = 1000  # new shapes in a row, before the run concludes that no more will do


def run(
    settings: HarnessOptions,
    log: SampleLog,
    say: Say,
    progress: Callable[[float], None],
    more_shapes: MoreShapes | None = None,
) -> list[Sample] | None:
    """Returns the samples taken, or None on the ranks that only help with all-reduce."""
    with _pytorch():
        from calibration.harness.all_reduce import rank, time_all_reduce
        from calibration.harness.bench import StepTimer, wanted_limits
        from calibration.harness.device import find_device

        start = time.monotonic()
        device = find_device(settings.device)
        name = settings.model or ("llama-3.1-8b" if device.cuda else "smollm2-135m")
        model = with_precision(find_model(name), settings.quantization, None)
        check_supported(model, settings.tp)
        most = wanted_limits(model, device, settings).tokens
        all_reduce = time_all_reduce(device, settings.tp, model.hidden, most)
        if rank():
            return None

        where = f"CUDA: {device.name}" if device.cuda else f"the CPU, not a GPU: {device.name}"
        say(f"Timing {model.name} at TP {settings.tp} on {where}.")
        bench = StepTimer(model, device, settings)
        for check in bench.checks:
            error = "" if check.error is None else f", within {check.error:.1e} of the reference"
            say(f"{check.name.capitalize()}: {check.used}{error}.")
        for caveat in bench.caveats():
            say(f"warning: {caveat}")
        extra = more_shapes(model, device.gpu, bench.limits) if more_shapes else ()
        done = log.resume(bench.header(all_reduce))
        if done:
            say(f"Resuming after {len(done):,} samples.")

        # However long compiling took, half of the budget is left for measuring.
        deadline = max(start + settings.budget_s, time.monotonic() + settings.budget_s / 2)
        shapes = _affordable(interleaved(grid(bench.limits), extra), done, bench, deadline)
        samples = []
        for shape, until in shapes:
            samples.append(_take(bench, shape, log, until))
            progress(min(1, (time.monotonic() - start) / (deadline - start)))

    skipped = sum(sample.status != "ok" for sample in samples)
    say(f"Took {len(samples):,} samples" + (f"; {skipped} ran out of memory." if skipped else "."))
    for label, rates in beside(bench.rates | achieved(samples)) if samples else ():
        say(f"{label}: {rates}.")
    return samples


@contextmanager
def _pytorch() -> Iterator[None]:
    try:
        import torch
    except ImportError:
        raise InputError(
            "Timing steps needs PyTorch. In servecast's clone, run `pip install '.[calibrate]'`."
        ) from None
    try:
        with torch.no_grad():
            yield
    except RuntimeError as error:
        from calibration.harness.checks import first_line

        remedy = "Samples taken so far are saved, and the same command resumes."
        if _out_of_memory(error):
            remedy = "Free the device's memory, or lower --layers."
        raise InputError(f"PyTorch failed: {first_line(error)}. {remedy}") from error


def _affordable(
    shapes: Iterable[BatchShape], done: set[str], bench: "StepTimer", deadline: float
) -> Iterator[tuple[BatchShape, float]]:
    """Shapes, each with the time until which it may be measured again.

    Passes over those too slow for the time left. A resumed run comes back to them.
    """
    passed_over, earlier = 0, len(done)
    small_s = 2 * bench.least_s(BatchShape((Requests(1, 1, 1),)))
    for shape in shapes:
        left = deadline - time.monotonic()
        if left <= 0 or passed_over > MOST_PASSED_OVER + earlier:
            return
        passed_over += 1
        if str(shape) in done or not bench.limits.admit(shape):
            continue
        # The corners come first and may take longer, since they set the range that is covered.
        share_s = left / (10 if len(done) < CORNERS else max(4, ENOUGH - len(done)))
        if bench.least_s(shape) <= min(left, max(share_s, small_s)):
            done.add(str(shape))
            passed_over = 0
            yield shape, time.monotonic() + share_s


def _take(bench: "StepTimer", shape: BatchShape, log: SampleLog, deadline: float) -> Sample:
    try:
        sample = bench.measure(shape, deadline)
    except (RuntimeError, MemoryError) as error:
        if not _out_of_memory(error):
            # A device error outlasts the call. Recording the shape lets a new process pass it.
            log.append(bench.blank(shape, "failed"))
            raise
        sample = bench.blank(shape, "out of memory")
    log.append(sample)
    return sample


def _out_of_memory(error: Exception) -> bool:
    signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED")  # CUDA, CPU, cuBLAS
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
