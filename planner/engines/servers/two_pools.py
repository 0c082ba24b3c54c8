"""A prefill server and a decode server as one deployment."""

from collections.abc import Mapping
from typing import Any

from planner.deployment import Pool, flag
from planner.errors import InputError

_LAYOUT = ("tp", "pipeline_parallel_size", "data_parallel_size", "enable_expert_parallel")
_FOR_PROMPTS = ("max_num_batched_tokens", "kv_offloading_size")


def joined(
    prefill: Mapping[str, Any], decode: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """The pools share all but their layouts. The budget and host cache are the prefill pool's."""
    if prefill.get("model") != decode.get("model"):
        raise InputError("Its prefill and decode servers differ in --model. Give one alone.")
    found = {name: value for name, value in decode.items() if name not in _FOR_PROMPTS}
    found["prefill_replicas"] = prefill.get("replicas", 1)
    found |= {name: prefill[name] for name in _FOR_PROMPTS if name in prefill}
    for name in _LAYOUT:
        own, main = (each.get(name, getattr(Pool, name)) for each in (prefill, decode))
        if own != main:
            found[f"prefill_{name}"] = own
    if groups := prefill.get("expert_parallel_size"):
        found["prefill_expert_parallel_size"] = groups
        found.pop("prefill_enable_expert_parallel", None)
    elif "expert_parallel_size" in decode:
        found["prefill_enable_expert_parallel"] = prefill.get("enable_expert_parallel", False)
    placed = {*_LAYOUT, *_FOR_PROMPTS, "expert_parallel_size", "replicas"}
    others = [name for name in {**prefill, **decode} if prefill.get(name) != decode.get(name)]
    if names := ", ".join(flag(name) for name in others if name not in placed):
        return found, [
            f"The prefill pool's own {names} cannot be replayed, so the decode pool's stand in."
        ]
    return found, []
