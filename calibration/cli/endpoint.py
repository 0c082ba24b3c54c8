"""`calibrate endpoint`, and the live half of `validate --endpoint`."""

import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Exit, Option

from calibration.cli.fit import PlotOption, report_fits
from planner.cli.console import JsonFlag, err, progress, warn
from planner.cli.db import DbOption
from planner.cli.deployment_options import FromVllm
from planner.cli.groups import with_groups
from planner.errors import InputError, check_range
from planner.trace.options import parse_duration

if TYPE_CHECKING:
    from calibration.endpoint.client import Client
    from calibration.endpoint.traffic import Served
    from calibration.serving.predict import Pricing
    from planner.store.store import Store
    from planner.store.tables import Run
    from planner.trace.trace import Trace

PROBES_AT_ONCE, TRACE_AT_ONCE = 64, 512
STALL_S = 60.0
RESUMES = "The samples so far are saved, and the same command resumes."


@dataclass(frozen=True)
class GuestOptions:
    served_model_name: Annotated[
        str | None, Option(help="The model's name on the server, if it has several.")
    ] = None
    budget: Annotated[str, Option(help="The longest that the server is loaded for.")] = "5m"
    concurrency: Annotated[
        int | None,
        Option(help=f"Most requests at once: {PROBES_AT_ONCE} probes, {TRACE_AT_ONCE} of a trace."),
    ] = None
    yes: Annotated[bool, Option("--yes", "-y", help="Send the load without asking.")] = False

    def __post_init__(self) -> None:
        check_range("--budget in seconds", self.seconds, 1)
        check_range("--concurrency", self.concurrency, 1, 10_000)

    @property
    def seconds(self) -> float:
        return parse_duration(self.budget, "--budget")

    def client(self, url: str) -> "Client":
        from calibration.endpoint.client import Client

        return Client(url, stall_s=min(STALL_S, self.seconds / 2))

    def ask(self, load: str) -> None:
        err.print(f"{load} Anyone else on that server will be slowed, and will spoil the times.")
        if self.yes:
            return
        if not sys.stdin.isatty():
            raise InputError("No load was sent, as there is no terminal to ask on. Add --yes.")
        if not typer.confirm("Send it?", err=True):
            raise InputError("No load was sent. --budget and --concurrency make it smaller.")


@with_groups
def endpoint(
    url: Annotated[str, Argument(help="One replica's address, such as http://HOST:8000.")],
    gpu: Annotated[str, Option(help="What it runs on: any GPU's name, a datasheet, or cpu.")],
    guest: GuestOptions,
    model: Annotated[str | None, Option(help="What it serves; any name will do.")] = None,
    tp: Annotated[int | None, Option("--tp", "--tensor-parallel-size", help="Its TP.")] = None,
    quantization: Annotated[str | None, Option(help="Its weights' precision.")] = None,
    max_num_batched_tokens: Annotated[
        int | None, Option(help="Its token budget. Default: found by probing.")
    ] = None,
    max_model_len: Annotated[
        int | None, Option(help="Longest request to send. Default: its limit, up to 32,768.")
    ] = None,
    kv_cache_tokens: Annotated[
        int | None, Option(help="Its KV cache size. Default: from its /metrics.")
    ] = None,
    from_vllm: FromVllm = None,
    fresh: Annotated[bool, Option("--fresh", help="Start a new run, and resume none.")] = False,
    plot: PlotOption = None,
    db: DbOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Time the steps of a running server, store them, and fit a profile. Reads OPENAI_API_KEY."""
    import asyncio

    from calibration.endpoint.run import Calibrator, Setup
    from calibration.endpoint.server import survey
    from calibration.steps.live import doubts
    from planner.engines.eager import beside_eager_steps
    from planner.engines.servers import read_server
    from planner.store.store import open_store

    flags = {
        "model": model,
        "gpu": gpu,
        "tp": tp,
        "quantization": quantization,
        "max_num_batched_tokens": max_num_batched_tokens,
        "max_model_len": max_model_len,
        "kv_cache_tokens": kv_cache_tokens,
    }
    given: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    eager = False
    if from_vllm:
        config = read_server(from_vllm, given)
        warn(doubtful := beside_eager_steps(config.warnings))
        eager = len(doubtful) < len(config.warnings)
        given = config.settings
        # The steps that are timed already hold what speculation gains.
        given.pop("num_speculative_tokens", None)
    if given.pop("pipeline_parallel_size", 1) > 1:
        raise InputError(
            "A pipeline's steps overlap, so they cannot be timed from outside. Calibrate a server "
            "that runs the model in one stage."
        )
    if "model" not in given:
        raise InputError("Say what the server runs, with --model or --from-vllm.")
    client = guest.client(url)
    server = asyncio.run(survey(client, guest.served_model_name, given))
    known = server.settings | given
    if known.get("scheduler") == "sglang" and not known.get("enable_mixed_chunk"):
        raise InputError(
            "SGLang keeps prefills apart from decodes, so they cannot be timed from outside. "
            "Start it with --enable-mixed-chunk to calibrate."
        )
    warn(server.warnings())
    setup = Setup.of(server, given, guest.concurrency or PROBES_AT_ONCE, eager)
    with open_store(db) as store:
        calibrator, limits = Calibrator(store, client, setup, fresh), setup.limits
        if calibrator.run:
            err.print(f"Resuming run {calibrator.run.id}; --fresh starts another.")
        guest.ask(
            f"This keeps {server.model} at {client.url} ({server.engine}) busy for {guest.budget}, "
            f"with up to {limits.sequences} requests at once, random prompts of up to "
            f"{limits.longest_prompt:,} tokens, and up to {limits.room:,} tokens in its KV cache."
        )
        try:
            with progress("Timing steps") as advance:
                run = asyncio.run(calibrator.measure(guest.seconds, err.print, advance))
        except KeyboardInterrupt:
            err.print(f"Stopped. {RESUMES}")
            raise Exit(130) from None
        except InputError as error:
            raise InputError(f"{error} {RESUMES}" if calibrator.run else str(error)) from None
        try:
            report_fits(store, [run], db, as_json, plot=plot)
        except InputError:
            warn(doubts(store.steps(run)))
            raise
        err.print(_usage(store, run, given))


def _usage(store: "Store", run: "Run", given: Mapping[str, Any]) -> str:
    """The flags that replay this server."""
    from planner.catalog.gpus import GPUS
    from planner.sizing.question import as_flags

    known = run.details["settings"] | {"max_num_batched_tokens": run.details["limits"]["tokens"]}
    known |= {**given, "profile": store.list_profiles(run_id=run.id)[0].name}
    if run.gpu == "cpu":
        known.setdefault("async_scheduling", False)  # vLLM has none there
    lacking = {
        "gpu": run.gpu not in GPUS and not given["gpu"].lower().endswith((".json", ".toml")),
        "model": not run.details["architecture"],
    }
    unknown = [name for name, lacks in lacking.items() if lacks]
    note = ""
    if unknown:
        names = " and ".join(getattr(run, name) for name in unknown)
        note = f"Nothing else is known of {names}, so --profile and --kv-cache-tokens stand in. "
    flags = as_flags({name: value for name, value in known.items() if name not in unknown})
    return f"{note}To replay this server:\n  servecast replay TRACE {shlex.join(flags)}"


def serve_trace(
    url: str, guest: GuestOptions, trace: "Trace", flags: Mapping[str, Any], pricing: "Pricing"
) -> tuple["Served", dict[str, Any]]:
    """Send one replica's share of the trace. Also gives the settings that describe the server."""
    import asyncio

    from calibration.endpoint.server import survey
    from calibration.endpoint.traffic import send, slice_of
    from planner.engines import deploy

    client = guest.client(url)
    server = asyncio.run(survey(client, guest.served_model_name, flags))
    warn(server.warnings())
    settings = server.settings | dict(flags)
    if "num_gpu_blocks_override" in flags and "kv_cache_tokens" not in flags:
        settings.pop("kv_cache_tokens", None)
    deployment = deploy(settings)
    pricing(deployment)  # flags that cannot be replayed are found before any load is sent
    if deployment.prefill_replicas or deployment.parallel_samples > 1:
        raise InputError("--endpoint checks one replica of one pool, with one sample a request.")
    if deployment.closed_loop:
        raise InputError("--endpoint sends requests at the trace's times. Leave out --closed-loop.")
    trace = slice_of(trace, deployment.replicas, deployment.length_limit, guest.seconds)
    if not {"max_num_batched_tokens", "max_num_seqs"} & settings.keys():
        trace = trace.warn(
            "The server's scheduler limits are assumed to be the defaults. --from-vllm reads them."
        )
    if server.speculates and not deployment.num_speculative_tokens:
        trace = trace.warn(
            "The server decodes speculatively, and the prediction does not. Give "
            "--num-speculative-tokens and --acceptance-length, unless its own profile is in use."
        )
    concurrency = guest.concurrency or TRACE_AT_ONCE
    guest.ask(
        f"This sends {len(trace):,} requests to {server.model} at {client.url} over "
        f"{trace.span_s:,.0f} s: {trace.prompt_tokens.sum():,} prompt tokens and "
        f"{trace.output_tokens.sum():,} output tokens, up to {concurrency} requests at once, "
        f"for at most {guest.budget}."
    )
    with progress("Sending") as advance:
        served = asyncio.run(send(client, server, trace, concurrency, guest.seconds, advance))
    return served, settings | {"replicas": 1}
