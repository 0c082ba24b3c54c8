"""Continuous batching under one token budget, which decodes and prefills share."""

from planner.simulator.jit import kernel, wide
from planner.simulator.scheduler import DECODES, EVERYONE, PREFILLS, Scheduler


@kernel
def schedule_running_first(scheduler: Scheduler) -> None:
    """vLLM, and Orca."""
    scheduler.schedule_running(wide(EVERYONE))
    scheduler.schedule_waiting()


@kernel
def schedule_decode_first(scheduler: Scheduler) -> None:
    """Sarathi, TensorRT-LLM, and TGI with chunking."""
    scheduler.schedule_running(wide(DECODES))
    scheduler.schedule_running(wide(PREFILLS))
    scheduler.schedule_waiting()
