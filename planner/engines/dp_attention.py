"""Under DP attention, SGLang's and TensorRT-LLM's own sizes count the GPUs of every rank."""

from typing import Any

from planner.errors import InputError


def divide_tp(given: dict[str, Any], ranks: int, switch: str) -> None:
    """Make their --tp-size that of one rank, as ours is."""
    if "tp_size" in given:
        if given["tp_size"] % ranks:
            raise InputError(
                f"With {switch}, --tp-size counts the GPUs of all {ranks} ranks, so it must be a "
                f"multiple of {ranks}. Or give --tp and --data-parallel-size, as in vLLM."
            )
        given["tp_size"] //= ranks
    elif given.get("tp", 1) >= ranks > 1:
        raise InputError(
            f"--tp is one rank's GPUs, as in vLLM, but beside {switch} it reads as all the ranks'. "
            f"Write --tp-size for all of them, or leave out {switch}."
        )
