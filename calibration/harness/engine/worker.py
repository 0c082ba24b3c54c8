"""Runs vLLM in this process, and times the batches that it is sent.

vLLM pins libraries that servecast needs at other versions, so this file is run by vLLM's own
interpreter, and imports nothing of servecast. Its arguments are vLLM's. Each line of its input is
a call of a method of `Engine`, in JSON, and each line of its output an answer.

It reaches into vLLM's scheduler, which has no public interface.
"""

import json
import os
import random
import sys
import time
import traceback
from importlib.metadata import version
from itertools import count
from typing import Any
from unittest.mock import patch

SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
ROUTING = "VLLM_MOE_ROUTING_SIMULATION_STRATEGY"
DISTINCT_PROMPTS = 2**18


class Engine:
    def __init__(self, arguments: list[str]) -> None:
        from vllm import EngineArgs, LLMEngine
        from vllm.platforms import current_platform
        from vllm.usage.usage_lib import UsageContext
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        # Dummy weights would send every token to the same few experts. The CPU's kernels cannot
        # take the choices of vLLM's own remedy.
        os.environ.setdefault(ROUTING, "" if current_platform.is_cpu() else "uniform_random")
        parser = EngineArgs.add_cli_args(FlexibleArgumentParser("vLLM"))
        parser.set_defaults(load_format="dummy", skip_tokenizer_init=True)
        parser.error = _refuse
        options = EngineArgs.from_cli_args(parser.parse_args(arguments))
        if options.speculative_config or options.kv_transfer_config:
            raise ValueError(
                "A profile holds plain steps, from which drafts and transfers are priced. "
                "Leave out --speculative-config and --kv-transfer-config"
            )
        if options.data_parallel_size > 1:
            raise ValueError("Give --data-parallel-size before the `--`")
        # With one batch in flight, a pipeline takes as long as the model would in one stage.
        serial = options.pipeline_parallel_size > 1
        if serial:
            options.async_scheduling = False
        # The context chooses the default limits, which must be a server's.
        self.llm = LLMEngine.from_engine_args(options, UsageContext.OPENAI_API_SERVER)
        self.config, self.client = self.llm.vllm_config, self.llm.engine_core
        core = self.client.engine_core
        if serial:
            core.step_fn = core.step
        self.core, self.scheduler = core, core.scheduler
        self.pool = self.scheduler.kv_cache_manager.block_pool
        model = self.config.model_config
        self.sampling = {k: v for k, v in model.get_diff_sampling_param().items() if k in SAMPLING}
        # The first and last ids are often special.
        ids = range(model.get_vocab_size() // 10, model.get_vocab_size() // 2)
        self.ids = random.Random(0).choices(ids, k=DISTINCT_PROMPTS + model.max_model_len)
        self.numbers = count()

    def facts(self) -> dict[str, Any]:
        import vllm
        from vllm.platforms import current_platform as platform

        config, scheduler = self.config, self.config.scheduler_config
        model, parallel, graphs = config.model_config, config.parallel_config, 0
        if not platform.is_cpu() and config.compilation_config.cudagraph_mode:
            graphs = config.compilation_config.max_cudagraph_capture_size or 0
        return {
            "versions": {"vllm": vllm.__version__, "torch": version("torch")},
            "device": None if platform.is_cpu() else platform.get_device_name(),
            "dtype": str(model.dtype).removeprefix("torch."),
            "layers": model.get_total_num_hidden_layers(),
            "hidden": model.get_hidden_size(),
            "has_experts": model.is_moe,
            "random_routing": bool(os.environ[ROUTING]),
            "dummy_weights": config.load_config.load_format == "dummy",
            "quantization": model.quantization,
            "kv_cache_dtype": config.cache_config.cache_dtype,
            "tp": parallel.tensor_parallel_size,
            "stages": parallel.pipeline_parallel_size,
            "enable_expert_parallel": parallel.enable_expert_parallel,
            "async_scheduling": bool(scheduler.async_scheduling),
            "max_num_batched_tokens": scheduler.max_num_batched_tokens,
            "max_num_seqs": scheduler.max_num_seqs,
            "max_model_len": model.max_model_len,
            "largest_graph": graphs,
            "sampling": self.sampling,
            "blocks": self.pool.get_num_free_blocks(),
            "block_size": config.cache_config.block_size,
            "groups": len(self.scheduler.kv_cache_config.kv_cache_groups),
        }

    def keep_blocks(self, blocks: int) -> None:
        """Data-parallel ranks with equal pools decide alike, so none waits for another in vain."""
        self.pool.get_new_blocks(self.pool.get_num_free_blocks() - blocks)

    def time(self, batch: list[tuple[int, int]], steps: int) -> list[dict[str, Any]] | None:
        """Take `steps` in a row of each request's tokens after its context. None if KV runs out.

        Returns what vLLM really scheduled in each step, and when the step ended. Decodes carry
        on from step to step, and each step has prompts of its own.
        """
        decodes = [(1, max(1, context - steps)) for tokens, context in batch if tokens == 1]
        prompts = [(tokens, context) for tokens, context in batch if tokens > 1]
        joining = [[self._request(*each, outputs=1) for each in prompts] for _ in range(steps)]
        joining[0][:0] = [self._request(*each, outputs=steps) for each in decodes]
        scheduled: list[list[tuple[int, int]]] = []
        ended: list[float] = []
        scheduler = self.scheduler
        schedule, update = scheduler.schedule, scheduler.update_from_output

        def noting_batch(*arguments: Any) -> Any:
            output = schedule(*arguments)
            requests, tokens = scheduler.requests, output.num_scheduled_tokens.items()
            scheduled.append([(n, requests[key].num_computed_tokens - n) for key, n in tokens])
            return output

        def noting_end(*arguments: Any) -> Any:
            outputs = update(*arguments)
            ended.append(time.perf_counter())
            return outputs

        fitted = True
        with patch.multiple(scheduler, schedule=noting_batch, update_from_output=noting_end):
            for requests in joining:
                if not (fitted := all(self._admit(*each) for each in requests)):
                    break
                self.client.get_output()
        names = [request.request_id for requests in joining for request, _ in requests]
        self.llm.abort_request(names, internal=True)
        while scheduler.has_requests() or self.core.batch_queue:
            self.client.get_output()
        taken = zip(scheduled, ended, strict=False)  # the last may still have been in flight
        return [{"batch": batch, "ended": end} for batch, end in taken] if fitted else None

    def _request(self, tokens: int, context: int, outputs: int) -> tuple[Any, int]:
        """Made as vLLM makes any, but held back from the scheduler until its step."""
        from vllm import SamplingParams

        number, held = next(self.numbers), list[Any]()
        start = number * 7919 % DISTINCT_PROMPTS  # no two start alike, so none hits the cache
        prompt = {"prompt_token_ids": self.ids[start : start + context + tokens]}
        sampling = SamplingParams(
            **self.sampling, max_tokens=outputs, ignore_eos=True, detokenize=False
        )
        with patch.object(self.scheduler, "add_request", held.append):
            self.llm.add_request(str(number), prompt, sampling)
        return held[0], context

    def _admit(self, request: Any, context: int) -> bool:
        """Its context gets blocks without being computed, as one sent by a prefill pool does."""
        if context:
            blocks = self.scheduler.kv_cache_manager.allocate_slots(
                request, 0, num_external_computed_tokens=context, delay_cache_blocks=True
            )
            if blocks is None:
                return False
            request.num_computed_tokens = context
        self.scheduler.add_request(request)
        return True


def _refuse(message: str) -> None:
    raise ValueError(message)


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever vLLM prints goes to its log
    try:
        engine = Engine(sys.argv[1:])
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            print(json.dumps({"result": getattr(engine, method)(*arguments)}), file=answers)
        engine.client.shutdown()
    except Exception as error:  # vLLM raises all kinds
        traceback.print_exc()
        print(json.dumps({"error": f"{type(error).__name__}: {error}"}), file=answers)


if __name__ == "__main__":
    main()
