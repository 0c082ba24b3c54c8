"""Put launch lines through vLLM's and SGLang's own argument parsers, and record what they read.

`make launch-lines` runs it. The first form needs servecast, and the second needs the engines:

    python -m tests.engines.parsers | ENGINES_PYTHON tests/engines/parsers.py RECORD.json
"""

import argparse
import json
import os
import shlex
import sys
from importlib.machinery import ModuleSpec
from importlib.metadata import version
from pathlib import Path
from unittest.mock import MagicMock

LLAMA = {"model": "llama-3.1-8b", "gpu": "h100"}
YARN = '{"rope_scaling":{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}}'
RANKS = {"model": "deepseek-v3", "gpu": "h200", "enable_expert_parallel": True, "max_num_seqs": 64}
RANKS |= {"max_num_batched_tokens": 2048, "max_model_len": 16_384}
DRAFTS = {"num_speculative_tokens": 3, "acceptance_length": 2.5}
BOTH = [
    {},
    {"tp": 2, "max_num_seqs": 32, "max_num_batched_tokens": 512, "max_model_len": 4096},
    {"quantization": "fp8", "kv_cache_dtype": "fp8", "block_size": 32},
    {"enable_chunked_prefill": False, "enable_prefix_caching": False, "max_model_len": 8192},
    {"async_scheduling": False, "scheduling_policy": "priority"},
    {"model": "mixtral-8x7b", "tp": 4, "enable_expert_parallel": True},
    {"model": "qwen3-8b", "hf_overrides": YARN, "max_model_len": 131_072},
    {"prefill_replicas": 2},
    {"pipeline_parallel_size": 2},
    {"tp": 2, "kv_offloading_size": 119.209},  # 64 GB for each GPU
    {"tp": 4, "prefill_replicas": 1, "kv_offloading_size": 64},
    DRAFTS | {"speculative_method": "ngram"},
    DRAFTS | {"speculative_method": "eagle", "speculative_model": "org/head"},
    DRAFTS | {"speculative_method": "eagle3", "speculative_model": "org/head"},
    DRAFTS | RANKS | {"speculative_method": "mtp", "data_parallel_size": 8},
    {"model": "qwen3-30b-a3b", "tp": 2, "data_parallel_size": 2},
    {"model": "llama-3.1-405b", "tp": 8, "pipeline_parallel_size": 2},
    RANKS | {"tp": 16},
    RANKS | {"data_parallel_size": 16},
    RANKS | {"tp": 2, "data_parallel_size": 4, "gpu": "gb200"},
    RANKS | {"tp": 8, "data_parallel_size": 2, "gpu": "gb200"},
    RANKS | {"data_parallel_size": 16, "gpu": "mi355x"},
    RANKS | {"data_parallel_size": 16, "prefill_replicas": 1, "prefill_data_parallel_size": 8},
]
OWN = {
    "vllm": [
        {"num_gpu_blocks_override": 9000, "watermark": 0.01, "gpu_memory_utilization": 0.85},
        {"long_prefill_token_threshold": 256, "scheduler_reserve_full_isl": False},
        {"max_concurrent_requests": 99, "kv_cache_memory_bytes": 2**35},
        {"model": "gpt-oss-20b", "prefix_cache_retention_interval": 1024},
    ],
    "sglang": [
        {"enable_mixed_chunk": True, "schedule_conservativeness": 0.3, "max_queued_requests": 5},
        {"scheduling_policy": "lpm", "mem_fraction_static": 0.8, "max_num_batched_tokens": 32_768},
        {"scheduling_policy": "shortest-prompt"},
        {"model": "qwen3-30b-a3b", "tp": 4, "expert_parallel_size": 2},
        {"model": "qwen3-30b-a3b", "data_parallel_size": 2, "schedule_conservativeness": 0.15},
        {"model": "qwen3-235b-a22b", "gpu": "gb200", "quantization": "nvfp4"}
        | {"data_parallel_size": 8, "enable_expert_parallel": True},
    ],
}
# They serve only images, certificates and GPUs, so the parsers do without them.
UNUSED = ("torchvision", "watchfiles", "sgl_kernel")


def lines(engine):
    """Each node of each case, with its launch line."""
    from planner.engines import deploy, launch_command

    for settings in (*BOTH, *OWN[engine]):
        deployment = deploy(LLAMA | settings | {"scheduler": engine})
        for line in launch_command(deployment).splitlines():
            yield deployment, line


def arguments(line):
    """The words after the command. Figures that follow from the memory model are made round."""
    words = shlex.split(line, comments=True)
    words = words[2:] if words[0] == "vllm" else words[words.index("--model-path") :]
    rounded = {"--max-total-tokens": "100000", "--mem-fraction-static": "0.9"}
    return [rounded.get(before, word) for before, word in zip(["", *words], words, strict=False)]


class StandIns:
    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] in UNUSED else None

    def create_module(self, spec):
        return MagicMock(name=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def parser_of(engine):
    if engine == "vllm":
        from vllm.entrypoints.cli.serve import make_arg_parser
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        return make_arg_parser(FlexibleArgumentParser())
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser(allow_abbrev=False)
    ServerArgs.add_cli_args(parser)
    return parser


def record(engine, commands):
    parser, parsed = parser_of(engine), {}
    actions = parser._option_string_actions
    for words in commands:
        values = vars(parser.parse_args(words))  # it exits at a flag or value that it does not take
        names = [actions[word].dest for word in words if word.startswith("--")]
        parsed[shlex.join(words)] = {name: values[name] for name in names}
    kinds = {"switches": (0,), "single": (None,), "optional": ("?",), "lists": ("+", "*")}
    flags = {
        kind: " ".join(word for word, action in actions.items() if action.nargs in counts)
        for kind, counts in kinds.items()
    }
    return {"version": version(engine), "parsed": parsed, "flags": flags}


def plain(config):
    """Of --kv-transfer-config, whose other members are drawn at random."""
    return {"kv_connector": config.kv_connector, "kv_role": config.kv_role}


if __name__ == "__main__" and len(sys.argv) == 1:
    json.dump(
        {engine: [arguments(line) for _, line in lines(engine)] for engine in OWN}, sys.stdout
    )
elif __name__ == "__main__":
    os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    import transformers  # noqa: F401  (it must see which packages are really absent)

    sys.meta_path.append(StandIns())
    found = {engine: record(engine, commands) for engine, commands in json.load(sys.stdin).items()}
    Path(sys.argv[1]).write_text(json.dumps(found, indent=1, default=plain) + "\n")
