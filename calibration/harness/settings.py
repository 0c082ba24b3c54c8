"""What a user chooses about a run."""

import re
from dataclasses import dataclass

from planner.deployment.setting import flag
from planner.errors import InputError, check_range

HELP = {
    "model": "Built-in name or config.json. Default: llama-3.1-8b, or smollm2-135m on a CPU.",
    "tp": "Time one rank's shard of this tensor parallelism.",
    "quantization": "fp8 for 8-bit linear layers. Default: the model's own precision.",
    "budget": "How long to run, such as 15s, 5m or 1h.",
    "device": "cuda or cpu. Default: CUDA where there is one.",
    "layers": "Time this many layers and scale. Default: all that fit.",
    "max_num_batched_tokens": "Most tokens in a step. Default: 8192; 16384 on B200; 256 on CPU.",
    "max_num_seqs": "Most requests in a step. Default: 1024, or 16 on a CPU.",
    "max_model_len": "Longest request. Default: the model's, or 2048 on a CPU.",
    "engine": "Whose steps to time: pytorch, or vllm, whose own defaults then apply.",
    "engine_python": "The interpreter that can import vLLM. Default: this one.",
    "data_parallel_size": "With --engine vllm, the ranks of a model with experts.",
    "engine_args": "After --, more flags for vLLM, such as -- --kv-cache-dtype fp8.",
}
ONLY_FOR = {
    "pytorch": ("device", "layers"),
    "vllm": ("engine_python", "data_parallel_size", "engine_args"),
}


@dataclass(frozen=True)
class HarnessOptions:
    model: str | None = None
    tp: int = 1
    quantization: str | None = None
    budget: str = "5m"
    device: str | None = None
    layers: int | None = None
    max_num_batched_tokens: int | None = None
    max_num_seqs: int | None = None
    max_model_len: int | None = None
    engine: str = "pytorch"
    engine_python: str | None = None
    data_parallel_size: int = 1
    engine_args: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_range("--budget in seconds", self.budget_s, 0.1)
        check_range("--layers", self.layers, 1)
        check_range("--max-num-batched-tokens", self.max_num_batched_tokens, 16, 2**20)
        check_range("--max-num-seqs", self.max_num_seqs, 2, 2**16)
        check_range("--max-model-len", self.max_model_len, 64)
        check_range("--data-parallel-size", self.data_parallel_size, 1, 256)
        if self.engine not in ONLY_FOR:
            raise InputError(
                f"--engine is {self.engine!r}; it must be pytorch or vllm. "
                "`servecast calibrate endpoint` times a running server of another."
            )
        for engine, names in ONLY_FOR.items():
            for name in names:
                if engine != self.engine and getattr(self, name) != getattr(HarnessOptions, name):
                    given = self.engine_args[0] if name == "engine_args" else flag(name)
                    raise InputError(f"{given} is only for --engine {engine}.")
        if self.device not in (None, "cuda", "cpu"):
            raise InputError(f"--device is {self.device!r}; it must be cuda or cpu.")

    @property
    def budget_s(self) -> float:
        match = re.fullmatch(r"(\d*\.?\d+)\s*(s|m|min|h|)", self.budget.strip())
        if not match:
            raise InputError(f"Cannot read --budget {self.budget!r}. Write it as 15s, 5m or 1h.")
        return float(match[1]) * {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}[match[2]]
