"""The reader of vLLM's settings under its former name."""

from planner.engines.vllm.config import read_vllm, spelled_out

__all__ = ["read_vllm", "spelled_out"]
