"""`calibrate run`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from calibration.cli.fit import PlotOption, report_fits
from calibration.harness.settings import HELP, HarnessOptions
from planner.cli.console import JsonFlag, err, progress
from planner.cli.db import DbOption


def run(
    engine_args: Annotated[
        list[str] | None, Argument(help=HELP["engine_args"], metavar="[-- VLLM FLAGS]")
    ] = None,
    model: Annotated[str | None, Option(help=HELP["model"])] = None,
    tp: Annotated[int, Option("--tp", "--tensor-parallel-size", help=HELP["tp"])] = 1,
    quantization: Annotated[str | None, Option(help=HELP["quantization"])] = None,
    budget: Annotated[str, Option(help=HELP["budget"])] = HarnessOptions.budget,
    trace: Annotated[
        Path | None, Option(help="Also time the batches that this request log leads to.")
    ] = None,
    device: Annotated[str | None, Option(help=HELP["device"])] = None,
    layers: Annotated[int | None, Option(help=HELP["layers"])] = None,
    max_num_batched_tokens: Annotated[
        int | None, Option(help=HELP["max_num_batched_tokens"])
    ] = None,
    max_num_seqs: Annotated[int | None, Option(help=HELP["max_num_seqs"])] = None,
    max_model_len: Annotated[int | None, Option(help=HELP["max_model_len"])] = None,
    engine: Annotated[str, Option(help=HELP["engine"])] = HarnessOptions.engine,
    engine_python: Annotated[str | None, Option(help=HELP["engine_python"])] = None,
    data_parallel_size: Annotated[int, Option(help=HELP["data_parallel_size"])] = 1,
    fresh: Annotated[bool, Option("--fresh", help="Start a new run, and resume none.")] = False,
    plot: PlotOption = None,
    db: DbOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Time real forward steps on this machine, store them, and fit a profile."""
    from calibration.harness import run as harness
    from calibration.steps.log import StoreLog
    from planner.store.store import open_store

    settings = HarnessOptions(
        model,
        tp,
        quantization,
        budget,
        device,
        layers,
        max_num_batched_tokens=max_num_batched_tokens,
        max_num_seqs=max_num_seqs,
        max_model_len=max_model_len,
        engine=engine,
        engine_python=engine_python,
        data_parallel_size=data_parallel_size,
        engine_args=tuple(engine_args or ()),
    )
    more_shapes = None
    if trace:
        from calibration.steps.traffic import trace_shapes
        from planner.trace.read import read_trace

        more_shapes = partial(trace_shapes, read_trace(trace), tp)
    with open_store(db) as store:
        with store.database.writing():
            pass  # a database that cannot be written is found before minutes of set-up
        log = StoreLog(store, fresh)
        try:
            with progress("Timing steps") as advance:
                samples = harness.run(settings, log, err.print, advance, more_shapes)
        except KeyboardInterrupt:
            err.print("Stopped. The samples so far are saved; the same command resumes.")
            raise Exit(130) from None
        if samples is not None:
            report_fits(store, [log.run], db, as_json, plot=plot)
