"""The parts of vLLM that the worker uses, with a known step cost and a clock that never waits.

`make engine-check` runs the worker against vLLM itself. This adds what a CPU's vLLM lacks: a GPU's
name, CUDA graphs and asynchronous scheduling.
"""

import argparse
import os
import sys
import time
from collections import deque
from types import SimpleNamespace as Record

__version__ = "0.0.1"
BLOCK, HOST_MS = 16, 2.0


def step_ms(batch):
    pairs = sum(n * (before + n / 2) for n, before in batch if n > 1)
    read = sum(before for _, before in batch)
    return 12 + 0.04 * sum(n for n, _ in batch) + 0.01 * len(batch) + 1e-4 * read + 3e-6 * pairs


class EngineArgs:
    @staticmethod
    def add_cli_args(parser):
        numbers = {"tensor-parallel-size": 1, "pipeline-parallel-size": 1, "data-parallel-size": 1}
        numbers |= {"max-num-batched-tokens": 1024, "max-num-seqs": 64, "max-model-len": 8192}
        for name, default in (numbers | {"layers": 32, "crash-at": 0, "cut-at": 10**6}).items():
            parser.add_argument(f"--{name}", type=int, default=default)
        for name in ("model", "quantization", "speculative-config", "kv-transfer-config"):
            parser.add_argument(f"--{name}")
        parser.add_argument("--kv-cache-dtype", default="auto")
        parser.add_argument("--enable-expert-parallel", action="store_true")
        parser.add_argument("--enforce-eager", action="store_true")
        parser.add_argument("--no-async-scheduling", dest="async_scheduling", action="store_false")
        return parser

    @staticmethod
    def from_cli_args(parsed):
        return parsed


class Scheduler:
    def __init__(self, options):
        self.options, self.requests, self.held = options, {}, {}
        self.blocks = 4000 + 500 * int(os.environ.get("VLLM_DP_RANK", 0))
        self.kv_cache_manager = self.block_pool = self
        self.kv_cache_config = Record(kv_cache_groups=[None])

    def get_num_free_blocks(self):
        return self.blocks - sum(self.held.values())

    def get_new_blocks(self, number):
        self.blocks -= number

    def allocate_slots(self, request, tokens, num_external_computed_tokens=0, **_):
        wanted = -(-(request.num_computed_tokens + num_external_computed_tokens + tokens) // BLOCK)
        if wanted - self.held.get(request.request_id, 0) > self.get_num_free_blocks():
            return None
        self.held[request.request_id] = wanted
        return wanted

    def add_request(self, request):
        self.requests[request.request_id] = request

    def has_requests(self):
        return bool(self.requests)

    def schedule(self):
        budget, chosen = self.options.max_num_batched_tokens, {}
        for key, request in list(self.requests.items())[: self.options.max_num_seqs]:
            done, last = request.num_computed_tokens, request.prompt + request.outputs - 1
            tokens = min(max(1, request.prompt - done), last - done, budget, self.options.cut_at)
            if tokens and self.allocate_slots(request, tokens):
                chosen[key], budget = tokens, budget - tokens
                request.num_computed_tokens += tokens
        batch = [(n, self.requests[key].num_computed_tokens - n) for key, n in chosen.items()]
        ending = [
            key
            for key, r in self.requests.items()
            if key in chosen and r.num_computed_tokens == r.prompt + r.outputs - 1
        ]
        return Record(num_scheduled_tokens=chosen, batch=batch, ending=ending)

    def update_from_output(self, output, _):
        self.finish(output.ending)

    def finish(self, keys):
        for key in keys:
            self.requests.pop(key, None), self.held.pop(key, None)


class LLMEngine:
    @classmethod
    def from_engine_args(cls, options, _):
        assert options.load_format == "dummy"
        assert os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] == "0"
        print("a line of vLLM's log")
        return cls(options)

    def __init__(self, options):
        self.options, self.scheduler, self.batch_queue = options, Scheduler(options), deque()
        self.engine_core, self.step_fn = self, self.step
        self.now = self.gpu_free_at = self.steps = 0
        time.perf_counter = lambda: self.now / 1e3
        model = Record(
            get_diff_sampling_param=lambda: {"top_p": 0.9, "max_tokens": 5},
            get_vocab_size=lambda: 1000,
            get_total_num_hidden_layers=lambda: options.layers,
            get_hidden_size=lambda: 4096,
            is_moe="Mixtral" in options.model,
            dtype="torch.bfloat16",
            **vars(options),
        )
        self.vllm_config = Record(
            model_config=model,
            scheduler_config=options,
            parallel_config=options,
            load_config=options,
            cache_config=Record(cache_dtype=options.kv_cache_dtype, block_size=BLOCK),
            compilation_config=Record(
                cudagraph_mode=not options.enforce_eager, max_cudagraph_capture_size=2
            ),
        )

    def add_request(self, name, prompt, sampling):
        tokens = len(prompt["prompt_token_ids"])
        assert tokens + sampling.max_tokens <= self.options.max_model_len
        lengths = {"prompt": tokens, "outputs": sampling.max_tokens, "num_computed_tokens": 0}
        self.scheduler.add_request(Record(request_id=f"{name}-inner", **lengths))

    def abort_request(self, names, internal):
        assert internal
        self.scheduler.finish(names)

    def get_output(self):
        self.step_fn()

    def step(self):
        """Asynchronously, it starts one batch and then waits for the one before."""
        self.steps += 1
        if self.steps == self.options.crash_at:
            os._exit(1)
        if self.scheduler.has_requests():
            output = self.scheduler.schedule()
            self.now += HOST_MS
            self.gpu_free_at = max(self.now, self.gpu_free_at) + step_ms(output.batch)
            self.batch_queue.append((output, self.gpu_free_at))
            if self.options.async_scheduling and len(self.batch_queue) < 2:
                return
        output, ended = self.batch_queue.popleft()
        self.now = max(self.now, ended)
        self.scheduler.update_from_output(output, None)

    def shutdown(self):
        pass


SamplingParams, FlexibleArgumentParser = Record, argparse.ArgumentParser
UsageContext = Record(OPENAI_API_SERVER=None)
current_platform = Record(is_cpu=lambda: False, get_device_name=lambda: "NVIDIA H100 80GB HBM3")
if __name__ == "vllm":
    for part in ("usage", "usage.usage_lib", "utils", "utils.argparse_utils", "platforms"):
        sys.modules[f"vllm.{part}"] = sys.modules[__name__]
