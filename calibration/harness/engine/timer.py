"""vLLM, started with dummy weights, and ready to time any shape."""

import hashlib
import json
import shutil
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import UTC, datetime
from itertools import pairwise
from os.path import isfile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from calibration.harness.engine.ranks import Call, started
from calibration.harness.grid import Limits
from calibration.harness.host import cpu_name, driver_version
from calibration.harness.records import OK, Header, Sample
from calibration.harness.settings import HarnessOptions
from calibration.harness.shapes import BatchShape, Requests
from planner import __version__
from planner.catalog.gpus import gpu_key
from planner.catalog.methods import with_precision
from planner.catalog.model import Model
from planner.catalog.models import find_model
from planner.catalog.shard import work_window
from planner.engines.eager import TIMED_EAGERLY
from planner.errors import InputError

# The first step admits the decodes and may compile a kernel, and the next waits behind it.
WARM_STEPS = 2
TIMED_MS, FEWEST_TIMED, MOST_TIMED = 200, 3, 24
PROBE_TOKENS = 512
PASSED_ON = ("quantization", "max_num_batched_tokens", "max_num_seqs", "max_model_len")
# What a replay of this engine needs to be told.
SETTINGS = ("enable_expert_parallel", "async_scheduling", *PASSED_ON[1:], "block_size")


@contextmanager
def vllm_timer(settings: HarnessOptions, say: Callable[[str], None]) -> Iterator["VllmTimer"]:
    name = settings.model or "llama-3.1-8b"
    try:
        model = find_model(name)
    except InputError as error:
        if "/" not in name and not Path(name).is_dir():
            raise
        say(f"warning: {error} If vLLM runs it, its steps are stored under its name alone.")
        model = Model(name, (), 0, 0, 0, source=name)
    with TemporaryDirectory() as folder:
        source = model.source
        if isfile(source):  # noqa: PTH113 (vLLM takes only a folder)
            source = str(Path(shutil.copy(source, Path(folder, "config.json"))).parent)
        arguments = ["--model", source, "--tensor-parallel-size", str(settings.tp)]
        for setting in PASSED_ON:
            if (value := getattr(settings, setting)) is not None:
                arguments += ["--" + setting.replace("_", "-"), str(value)]
        python, ranks = settings.engine_python or sys.executable, settings.data_parallel_size
        with started(python, [*arguments, *settings.engine_args], ranks, say) as call:
            yield VllmTimer(call, model, settings)


class VllmTimer:
    def __init__(self, call: Call, model: Model, settings: HarnessOptions) -> None:
        self.call, self.settings = call, settings
        ranks = call("facts")
        facts = self.facts = min(ranks, key=lambda rank: rank["blocks"])
        call("keep_blocks", facts["blocks"])
        if model.layers and (model.layers, model.hidden) != (facts["layers"], facts["hidden"]):
            raise InputError(
                f"vLLM built {facts['layers']} layers of width {facts['hidden']}, which is not "
                f"{model.name}. Give the config that it should build as --model."
            )
        if facts["device"] and facts["dtype"] == "float32":
            raise InputError("Plans are for 16-bit activations. Give vLLM --dtype bfloat16.")
        # vLLM names a checkpoint's own format too, which the model already knows.
        applied = facts["quantization"] if model.layers and model.quantization == "none" else None
        self.model = with_precision(
            model, settings.quantization or applied, facts["kv_cache_dtype"]
        )
        self.gpu = gpu_key(facts["device"]) if facts["device"] else "cpu"
        self.device = facts["device"] or cpu_name()
        self.limits = _limits(facts)
        self.window = work_window(model) if model.layers else 0
        # Two steps give a rough price for all others, which decides how often each is repeated.
        self.base_ms = self.token_ms = 0.0
        tokens = min(PROBE_TOKENS, self.limits.tokens, self.limits.length)
        # A prompt goes first, as on a server: vLLM's CPU build crashes if its first step decodes.
        (tokens, large), (_, small) = map(self._probe, (tokens, 1))
        self.base_ms, self.token_ms = small, max(0, large - small) / tokens

    def introduce(self) -> list[str]:
        where = self.device if self.facts["device"] else f"the CPU, not a GPU: {self.device}"
        limits = "up to {tokens:,} tokens, {sequences:,} requests and {kv_tokens:,} tokens of KV"
        return [
            f"Timing {self.model.name} at TP {self.facts['tp']} in {self.engine} on {where}.",
            f"Steps hold {limits.format(**asdict(self.limits))}.",
        ]

    @property
    def engine(self) -> str:
        return f"vLLM {self.facts['versions']['vllm']}"

    def header(self) -> Header:
        facts, model, ranks = self.facts, self.model, self.settings.data_parallel_size
        details = {
            "versions": facts["versions"] | {"servecast": __version__},
            "dtype": facts["dtype"],
            "architecture": asdict(replace(model, source="")) if model.layers else None,
            "graph_padding": facts["largest_graph"] > 0,
            "largest_graph": facts["largest_graph"],
            "sampling": facts["sampling"],
            "settings": {name: facts[name] for name in SETTINGS} | {"data_parallel_size": ranks},
        }
        driver = driver_version() if facts["device"] else None
        # vLLM's own arguments may hold a token, so they are kept only as part of this hash.
        same = [
            details,
            self.device,
            driver,
            facts["tp"],
            self.settings.engine_args,
            self.caveats(),
        ]
        return Header(
            setup=hashlib.sha256(json.dumps(same).encode()).hexdigest(),
            started=datetime.now(UTC).isoformat(),
            gpu=self.gpu,
            device=self.device,
            driver=driver,
            engine=self.engine,
            model=model.name,
            tp=facts["tp"],
            quantization=model.quantization,
            kv_cache_dtype=model.kv_cache_dtype,
            details=details | {"limits": asdict(self.limits), "caveats": self.caveats()},
        )

    def caveats(self) -> list[str]:
        found = [TIMED_EAGERLY] if self.facts["device"] and not self.facts["largest_graph"] else []
        if self.facts["has_experts"] and self.facts["random_routing"]:
            found.append(
                "vLLM was asked to choose experts at random, which its kernels that route by "
                "themselves ignore. Real traffic favours some experts."
            )
        elif self.facts["has_experts"] and self.facts["dummy_weights"]:
            found.append(
                "Dummy weights chose the experts, and favour a few, so large steps may be far too "
                "fast. `-- --load-format auto` loads the real ones."
            )
        if (stages := self.facts["stages"]) > 1:
            found.append(
                f"Each step was timed alone through {stages} pipeline stages, and stands for the "
                "model in one. It holds the hand-overs, so a replay errs on the slow side."
            )
        return found

    def admits(self, shape: BatchShape) -> bool:
        """With a step in flight, its prompts hold their seats and KV while the next is chosen."""
        again = [g for g in shape.groups if g.tokens > 1 and self.facts["async_scheduling"]]
        both = replace(self.limits, tokens=2 * self.limits.tokens)
        return self.limits.admit(shape) and both.admit(BatchShape((*shape.groups, *again)))

    def least_s(self, shape: BatchShape) -> float:
        return self._rough_ms(shape) * (WARM_STEPS + FEWEST_TIMED) / 1e3

    def blank(self, shape: BatchShape, status: str) -> Sample:
        return Sample.untimed(shape, status, self.window)

    def measure(self, shape: BatchShape, deadline: float) -> Sample:
        """The mean time between the ends of like steps, which is what a server's requests see."""
        rough_ms = self._rough_ms(shape)
        timed = min(max(FEWEST_TIMED, int(TIMED_MS / rough_ms) if rough_ms else 0), MOST_TIMED)
        steps = WARM_STEPS + timed + self.facts["async_scheduling"]
        taken = self.call("time", list(shape.requests()), steps)[0]
        if taken is None:
            return self.blank(shape, "out of memory")
        steady = _steady(taken)
        times = [ms for _, ms in steady]
        low, median, high = statistics.quantiles(times * 2, method="inclusive")  # it needs two
        # The counts are of what ran. The name is of what was asked, by which a run resumes.
        ran = self.blank(BatchShape.of(steady[len(steady) // 2][0]), OK)
        mean, spread = statistics.mean(times), (high - low) / median
        return replace(ran, shape=str(shape), step_ms=mean, spread=spread, repeats=len(times))

    def _rough_ms(self, shape: BatchShape) -> float:
        # A pair takes 4 operations for each unit of width, and a token 24 for each of its square.
        tokens = shape.tokens + shape.pairs() / (6 * int(self.facts["hidden"]))
        return self.base_ms + self.token_ms * tokens

    def _probe(self, tokens: int) -> tuple[int, float]:
        """The tokens that the step really held, and its time."""
        sample = self.measure(BatchShape((Requests(1, tokens, 16 if tokens == 1 else 0),)), 0)
        if not sample.step_ms:
            raise InputError(
                f"vLLM did not run steps of {tokens} tokens ({sample.status}). Give it more KV "
                "cache, or lower --max-num-batched-tokens."
            )
        return sample.prefill_tokens + sample.decode_requests, sample.step_ms


def _limits(facts: dict[str, Any]) -> Limits:
    """Each request holds whole blocks, in each group of layers."""
    blocks = facts["blocks"] // facts["groups"]
    sequences = max(2, min(facts["max_num_seqs"], blocks // 3))
    kv_tokens = (blocks - sequences) * facts["block_size"]
    length = min(facts["max_model_len"] - 1, kv_tokens)
    return Limits(
        min(facts["max_num_batched_tokens"], kv_tokens // 2), sequences, length, kv_tokens
    )


def _steady(taken: list[dict[str, Any]]) -> list[tuple[list[tuple[int, int]], float]]:
    """The batch and milliseconds of each step of the commonest kind that followed its like.

    vLLM may cut a prompt elsewhere than asked, and unlike steps in flight together share time.
    If no two are alike, the last stands alone.
    """

    def kind(step: dict[str, Any]) -> tuple[int, ...]:
        return tuple(sorted(tokens for tokens, _ in step["batch"]))

    pairs = [(a, b) for a, b in pairwise(taken[WARM_STEPS - 1 :]) if b["batch"]]
    pairs = [(a, b) for a, b in pairs if kind(a) == kind(b)] or pairs[-1:]
    usual = [each for each, _ in Counter(kind(b) for _, b in pairs).most_common(1)]
    return [(b["batch"], 1e3 * (b["ended"] - a["ended"])) for a, b in pairs if kind(b) in usual]
