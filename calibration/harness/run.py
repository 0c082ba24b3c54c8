"""A run from start to end: set up, check, then time shapes until the budget is spent."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

from calibration.harness.engine.timer import vllm_timer
from calibration.harness.grid import CORNERS, Limits, grid, interleaved
from calibration.harness.layout import check_supported
from calibration.harness.records import OK, Header, Sample, SampleLog, achieved, beside
from calibration.harness.settings import HarnessOptions
from calibration.harness.shapes import BatchShape, Requests
from planner.catalog.methods import with_precision
from planner.catalog.model import Model
from planner.catalog.models import find_model
from planner.errors import InputError

Say = Callable[[str], None]
# Given the model and the GPU's key.
MoreShapes = Callable[[Model, str, Limits], Iterable[BatchShape]]

ENOUGH = 100  # samples for a first fit
MOST_PASSED_OVER = 1000  # new shapes in a row, before the run concludes that no more will do


class Timer(Protocol):
    """PyTorch or an engine, set up on a device."""

    model: Model
    limits: Limits

    def introduce(self) -> list[str]: ...

    def header(self) -> Header: ...

    def admits(self, shape: BatchShape) -> bool: ...

    def least_s(self, shape: BatchShape) -> float:
        """About the least time that it takes to measure a shape."""

    def blank(self, shape: BatchShape, status: str) -> Sample:
        """A sample without times."""

    def measure(self, shape: BatchShape, deadline: float) -> Sample: ...


def run(
    settings: HarnessOptions,
    log: SampleLog,
    say: Say,
    progress: Callable[[float], None],
    more_shapes: MoreShapes | None = None,
) -> list[Sample] | None:
    """Returns the samples taken, or None on the ranks that only help with all-reduce."""
    start = time.monotonic()
    with (
        vllm_timer(settings, say) if settings.engine == "vllm" else _torch_timer(settings) as timer
    ):
        if not timer:
            return None
        header = timer.header()
        extra = more_shapes(timer.model, header.gpu, timer.limits) if more_shapes else ()
        done = begin(timer, log, say)
        # However long compiling took, half of the budget is left for measuring.
        deadline = max(start + settings.budget_s, time.monotonic() + settings.budget_s / 2)
        samples = []
        for sample in sweep(timer, interleaved(grid(timer.limits), extra), log, done, deadline):
            samples.append(sample)
            progress(min(1, (time.monotonic() - start) / (deadline - start)))
    conclude(header, samples, say)
    return samples


def begin(timer: Timer, log: SampleLog, say: Say) -> set[str]:
    """Start the run or resume it. Returns the shapes that it already holds."""
    header = timer.header()
    for sentence in (*timer.introduce(), *(f"warning: {c}" for c in header.details["caveats"])):
        say(sentence)
    if done := log.resume(header):
        say(f"Resuming after {len(done):,} samples.")
    return done


def sweep(
    timer: Timer,
    shapes: Iterable[BatchShape],
    log: SampleLog,
    done: set[str],
    deadline: float,
    status: str = OK,
) -> Iterator[Sample]:
    """Time and save shapes until the deadline. Those that get a time get this `status`."""
    for shape, until in _affordable(shapes, done, timer, deadline):
        try:
            sample = timer.measure(shape, until)
        except (RuntimeError, MemoryError, InputError) as error:
            if not _out_of_memory(error) or isinstance(error, InputError):
                # A device error outlasts the call. Recording the shape lets a new process pass it.
                log.append(timer.blank(shape, "failed"))
                raise
            sample = timer.blank(shape, "out of memory")
        log.append(sample := replace(sample, status=status) if sample.status == OK else sample)
        yield sample


def conclude(header: Header, samples: list[Sample], say: Say) -> None:
    skipped = sum(sample.status == "out of memory" for sample in samples)
    say(f"Took {len(samples):,} samples" + (f"; {skipped} ran out of memory." if skipped else "."))
    if samples and (rates := header.details.get("rates")):
        for label, words in beside(rates | achieved(samples)):
            say(f"{label}: {words}.")


@contextmanager
def _torch_timer(settings: HarnessOptions) -> Iterator[Timer | None]:
    with pytorch():
        from calibration.harness.all_reduce import rank, time_all_reduce
        from calibration.harness.bench import StepTimer, wanted_limits
        from calibration.harness.device import find_device

        device = find_device(settings.device)
        name = settings.model or ("llama-3.1-8b" if device.cuda else "smollm2-135m")
        model = with_precision(find_model(name), settings.quantization, None)
        check_supported(model, settings.tp)
        most = wanted_limits(model, device, settings).tokens
        all_reduce = time_all_reduce(device, settings.tp, model.hidden, most)
        yield None if rank() else StepTimer(model, device, settings, all_reduce)


@contextmanager
def pytorch() -> Iterator[None]:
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
    shapes: Iterable[BatchShape], done: set[str], timer: Timer, deadline: float
) -> Iterator[tuple[BatchShape, float]]:
    """Shapes, each with the time until which it may be measured again.

    Passes over those too slow for the time left. A resumed run comes back to them.
    """
    passed_over, earlier = 0, len(done)
    small_s = 2 * timer.least_s(BatchShape((Requests(1, 1, 1),)))
    for shape in shapes:
        left = deadline - time.monotonic()
        if left <= 0 or passed_over > MOST_PASSED_OVER + earlier:
            return
        passed_over += 1
        if str(shape) in done or not timer.admits(shape):
            continue
        # The corners come first and may take longer, since they set the range that is covered.
        share_s = left / (10 if len(done) < CORNERS else max(4, ENOUGH - len(done)))
        if timer.least_s(shape) <= min(left, max(share_s, small_s)):
            done.add(str(shape))
            passed_over = 0
            yield shape, time.monotonic() + share_s


def _out_of_memory(error: Exception) -> bool:
    signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED")  # CUDA, CPU, cuBLAS
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
