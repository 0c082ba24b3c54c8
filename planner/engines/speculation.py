"""Speculative decoding: the engines' names for its methods, and what acceptance to expect."""

from collections.abc import Iterator
from typing import Any

from planner.deployment import flag, parse_value
from planner.deployment.json_flags import json_object
from planner.errors import InputError

# The lowest, median and highest acceptance length for 1 to 8 drafts, over SemiAnalysis's
# measurements with vLLM on coding prompts (InferenceX, golden_al_distribution, Apache-2.0).
# fmt: off
TYPICAL = {
    "mtp": ((1.8, 1.9, 1.9), (2.3, 2.6, 2.7), (2.5, 3.0, 3.4), (2.5, 3.3, 4.0),
            (2.5, 3.6, 4.4), (2.5, 3.8, 4.8), (2.5, 3.9, 5.0), (2.6, 4.1, 5.2)),
    "eagle": ((1.8, 1.8, 1.8), (2.3, 2.4, 2.5), (2.8, 2.9, 3.0), (3.0, 3.2, 3.4),
              (3.2, 3.4, 3.7), (3.3, 3.5, 3.8), (3.5, 3.6, 3.9), (3.5, 3.8, 4.1)),
}
# fmt: on
_METHODS = {
    **dict.fromkeys(("mtp", "nextn"), "mtp"),
    **dict.fromkeys(("ngram", "[ngram]", "ngram_gpu"), "ngram"),
    "eagle": "eagle",
    "eagle3": "eagle3",
}
# The members of vLLM's --speculative-config that are settings, and those that cost nothing.
_MEMBERS = {
    "method": "speculative_method",
    "model": "speculative_model",
    "num_speculative_tokens": "num_speculative_tokens",
}
_HARMLESS = ("prompt_lookup_min", "prompt_lookup_max", "revision", "code_revision")


def method_named(word: str) -> str | None:
    """Ours for any engine's, or None if it is not modelled."""
    return "mtp" if word.lower().endswith("_mtp") else _METHODS.get(word.lower())


def read_config(text: str) -> tuple[dict[str, str], list[str]]:
    """The settings in --speculative-config, as text, and the members that are not modelled."""
    members = json_object(text, "--speculative-config")
    stated = {key: str(value) for key, value in members.items() if value is not None}
    found = {name: stated.pop(key) for key, name in _MEMBERS.items() if key in stated}
    if method_named(found.get("speculative_model", "")):  # as older releases name a method
        found.setdefault("speculative_method", found.pop("speculative_model"))
    return found, [key[:40] for key in stated if key not in _HARMLESS]


def method_of_checkpoint(name: str) -> str:
    """vLLM's, where none is stated. A draft_model is a whole small model, and not a head."""
    return next((word for word in ("eagle3", "eagle") if word in name.lower()), "draft_model")


def config_settings(text: str) -> dict[str, Any]:
    """--speculative-config as a flag of ours."""
    found, others = read_config(text)
    if others:
        raise InputError(f"{others[0]!r} in --speculative-config is not modelled. Leave it out.")
    if not found:
        raise InputError("--speculative-config is empty. Give method and num_speculative_tokens.")
    checkpoint = "speculative_method" not in found and found.get("speculative_model")
    if checkpoint and not method_named(method_of_checkpoint(checkpoint)):
        raise InputError(
            f"With no method in --speculative-config, vLLM runs {checkpoint[:80]!r} as a whole "
            "draft model, which is not modelled. If it is a head, give the method eagle or eagle3."
        )
    kinds = {"num_speculative_tokens": int}
    return {name: parse_value(flag(name), kinds.get(name, str), found[name]) for name in found}


def settle_drafts(label: str, flags: dict[str, str]) -> Iterator[str]:
    """Leave a server's speculation as settings that can be replayed, and warn of what differs."""
    theirs = flags.pop("speculative_method", None)
    if "num_speculative_tokens" not in flags and theirs:
        yield (
            f"{label} speculates, but its number of drafts is not stated. Give "
            "--num-speculative-tokens and --acceptance-length, or it is replayed without."
        )
    if theirs:
        flags["speculative_method"] = method_named(theirs) or "eagle"
    if theirs and not method_named(theirs):
        yield (
            f"{label} drafts with {theirs[:40]!r}, which is not modelled. Its drafts are charged "
            "the time and memory of an EAGLE head, and the launch line asks for one."
        )
        flags.pop("speculative_model", None)


def acceptance_needed(method: str, drafts: int, reported: str) -> InputError:
    if method in TYPICAL:
        count = min(drafts, len(TYPICAL[method]))
        low, median, high = TYPICAL[method][count - 1]
        typical = (
            f"With {method} and {count} draft{'s' if count > 1 else ''}, SemiAnalysis measured "
            f"{low} to {high} on coding prompts (median {median}); other text will differ."
        )
    else:
        typical = "No figure is typical of ngram: it is near 1 unless outputs repeat their prompts."
    return InputError(
        f"Speculative decoding needs --acceptance-length, from 1 to {drafts + 1}: the mean tokens "
        f"that a step emits. {reported} {typical}"
    )
