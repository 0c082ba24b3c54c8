"""One calibration of a server: started or resumed, kept to its budget, and saved as it goes."""

import asyncio
import hashlib
import json
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import count
from typing import Any

from calibration.endpoint.batch import Step
from calibration.endpoint.client import Client, now
from calibration.endpoint.probe import ServerLimits, find_token_budget, run_round
from calibration.endpoint.server import Endpoint, disturbed, greet, settled
from calibration.harness.records import Sample
from calibration.steps.importers import labelled_model
from calibration.steps.live import DISTURBED
from planner.catalog.cache import request_cache
from planner.catalog.gpus import find_gpu, gpu_key
from planner.catalog.model import Model
from planner.cost.work import LARGEST_GRAPH, largest_graph
from planner.engines.eager import TIMED_EAGERLY
from planner.errors import InputError, check_range
from planner.store.store import Store
from planner.store.tables import Run

ORIGIN = "servecast calibrate endpoint"
LONGEST, SHORTEST_LENGTH = 32_768, 256  # a request, unless --max-model-len asks for more
UNKNOWN_LENGTH, UNKNOWN_KV_TOKENS = 4096, 32_768  # what nearly any server holds
ROUNDS = 12  # at least about so many fit in the budget
ROUND_POSITIONS = 100_000  # a sample's position tells its round, and so where to resume
SPECULATION = (
    "The server decodes speculatively. Steps are its time per token on random prompts, whose "
    "acceptance rate is not your traffic's. They include that gain, so leave out "
    "--num-speculative-tokens with this profile."
)


@dataclass(frozen=True)
class Setup:
    """What is being measured."""

    server: Endpoint
    model: Model
    gpu: str
    tp: int
    limits: ServerLimits
    max_num_seqs: int | None  # the server's own, where it is known
    eager: bool  # whether it is known to have no CUDA graphs

    @classmethod
    def of(
        cls, server: Endpoint, given: Mapping[str, Any], concurrency: int, eager: bool = False
    ) -> "Setup":
        """`given` holds settings of `Deployment`. Any name will do for the model and GPU."""
        known = server.settings | dict(given)
        model = labelled_model(
            known["model"], known.get("quantization"), known.get("kv_cache_dtype")
        )
        gpu = known["gpu"]
        gpu = find_gpu(gpu).name if gpu.lower().endswith((".json", ".toml")) else gpu_key(gpu)
        served = server.settings.get("max_model_len")
        asked = given.get("max_model_len", LONGEST if served else UNKNOWN_LENGTH)
        limits = ServerLimits(
            sequences=min(concurrency, known.get("max_num_seqs", concurrency)),
            length=min(asked, served or asked),
            kv_tokens=known.get("kv_cache_tokens", UNKNOWN_KV_TOKENS),
            tokens=known.get("max_num_batched_tokens"),
            chunk_cap=known.get("long_prefill_token_threshold"),
        )
        check_range("--tp", known.get("tp"), 1, 64)
        check_range("--concurrency, and the server's --max-num-seqs,", limits.sequences, 2)
        check_range("--max-model-len", limits.length, SHORTEST_LENGTH)
        check_range("--kv-cache-tokens", limits.kv_tokens, 2 * SHORTEST_LENGTH)
        check_range("--max-num-batched-tokens", limits.tokens, 32)
        return cls(server, model, gpu, known.get("tp", 1), limits, known.get("max_num_seqs"), eager)

    def key(self, url: str) -> str:
        """Equal for runs that may be joined. The URL is kept only as part of this hash."""
        facts = (url, asdict(self.server), asdict(self.model), self.gpu, self.tp)
        split = self.limits.tokens, self.limits.chunk_cap
        return hashlib.sha256(
            json.dumps([facts, split, *["eager"] * self.eager]).encode()
        ).hexdigest()


class Calibrator:
    def __init__(self, store: Store, client: Client, setup: Setup, fresh: bool) -> None:
        self.store, self.client, self.setup = store, client, setup
        self.key, self.limits = setup.key(client.url), replace(setup.limits)
        alike = [run for run in store.runs(origin=ORIGIN) if run.details["setup"] == self.key]
        self.run: Run | None = alike[-1] if alike and not fresh else None
        self.crowded = False

    async def measure(
        self, seconds: float, say: Callable[[str], None], progress: Callable[[float], None]
    ) -> Run:
        start = now()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                async with self.client.session():
                    await greet(self.client)
                run = self.run = self.run or await self._start(say)
                self.limits.tokens = run.details["limits"]["tokens"]
                warned, positions = False, self.store.steps(run).position
                first = int(positions.max()) // ROUND_POSITIONS + 1 if len(positions) else 0
                for number in count(first):
                    progress((now() - start) / seconds)
                    if await self._round(run, number, seconds / ROUNDS) and not warned:
                        say("Other traffic is disturbing the server. Such rounds are left out.")
                        warned = True
        if not self.run:
            raise InputError(
                "The budget ran out before any step was timed. Raise --budget, or save the search "
                "for the server's --max-num-batched-tokens by giving it."
            )
        return self.run

    async def _start(self, say: Callable[[str], None]) -> Run:
        setup, limits = self.setup, self.limits
        if not limits.tokens:
            limits.tokens = await find_token_budget(self.client, limits)
            found = f"{limits.tokens:,}" if limits.tokens else f"over {limits.longest_prompt:,}"
            say(f"The server's steps take {found} tokens.")
        model = setup.model
        # An unknown limit is taken to be as high as vLLM's defaults, which leave every graph.
        largest = largest_graph(setup.max_num_seqs or LARGEST_GRAPH, limits.tokens or LARGEST_GRAPH)
        graphs = not setup.eager and setup.gpu != "cpu"
        caveats = {SPECULATION: setup.server.speculates, TIMED_EAGERLY: setup.eager}
        details = {
            "setup": self.key,
            "label": model.name,
            "architecture": asdict(model) if model.layers else None,
            "graph_padding": setup.server.engine.startswith("vLLM") and graphs,
            "largest_graph": largest,
            "limits": asdict(limits),
            "settings": setup.server.settings,
            "caveats": [text for text, holds in caveats.items() if holds],
        }
        run = Run(
            digest=uuid.uuid4().hex,
            kind="steps",
            origin=ORIGIN,
            gpu=setup.gpu,
            engine=setup.server.engine,
            model=model.name,
            tp=setup.tp,
            quantization=model.quantization,
            kv_cache_dtype=model.kv_cache_dtype,
            details=details,
        )
        self.store.add_steps(run)
        return run

    async def _round(self, run: Run, number: int, seconds: float) -> bool:
        """Save its steps once nothing is being timed, however it ends. True if it was disturbed."""
        client, server = self.client, self.setup.server
        steps: list[Step] = []
        async with client.session():
            before, sent = await settled(client, server), client.prompt_tokens_sent
        # A round that is cut short cannot be checked, so it goes by the one before.
        crowded = self.crowded or disturbed(before, before, 0)
        try:
            await run_round(client, self.limits, number, seconds, steps.append)
            async with client.session():
                after = await settled(client, server) if before else None
            crowded = self.crowded = disturbed(before, after, client.prompt_tokens_sent - sent)
        finally:
            samples = [
                asdict(self._sample(replace(step, status=DISTURBED) if crowded else step))
                | {"position": number * ROUND_POSITIONS + index}
                for index, step in enumerate(steps)
            ]
            self.store.add_steps(run, samples)
        return crowded

    def _sample(self, step: Step) -> Sample:
        window = request_cache(self.setup.model, self.setup.tp).window
        sample = Sample.untimed(step.shape, step.status, window)
        return replace(sample, step_ms=step.ms, spread=step.spread, repeats=step.repeats)
