"""An acceptance length is measured for one drafter and number of drafts. It holds for no other."""

from collections.abc import Mapping, Sequence
from typing import Any

from planner.engines.settings import read_setting
from planner.errors import InputError

DRAFTS, ACCEPTANCE, METHOD = "num_speculative_tokens", "acceptance_length", "speculative_method"
_PAIRS = "Write DRAFTS:LENGTH, as in --search spec-tokens=0,1:1.8,3:2.5."


def acceptance_lengths(
    given: Mapping[str, Any], choices: Mapping[str, Sequence[Any]], searched: Sequence[str]
) -> dict[int, float]:
    """By number of drafts. `searched` are the values of `--search`, such as `0` and `3:2.5`."""
    if len(choices.get(METHOD, ())) > 1:
        raise InputError(
            "Each --speculative-method has its own acceptance length, so --search cannot vary it. "
            "Make a plan for each, and see `servecast plans compare`."
        )
    counts = [drafts for drafts in choices.get(DRAFTS, [given.get(DRAFTS)]) if drafts]
    pairs = [
        (read_setting(DRAFTS, count), read_setting(ACCEPTANCE, length))
        for count, colon, length in (word.partition(":") for word in searched)
        if colon
    ]
    if ACCEPTANCE in choices:
        if pairs or len(counts) > 1:
            raise InputError(f"Search acceptance lengths for one number of drafts alone. {_PAIRS}")
        return {}
    unpaired = [drafts for drafts in counts if drafts not in dict(pairs)]
    if ACCEPTANCE in given and counts:
        pairs.append((given.get(DRAFTS) or (unpaired or counts)[0], given[ACCEPTANCE]))
    found = dict(pairs)
    for drafts, length in pairs:
        if not drafts or found[drafts] != length:
            raise InputError(
                f"{drafts} drafts cannot have an acceptance of {length:g} too. {_PAIRS}"
            )
    for drafts in unpaired if DRAFTS in choices else ():
        if drafts not in found:
            raise InputError(
                f"--search needs the --acceptance-length of {drafts} drafts: each number has its "
                f"own. {_PAIRS}"
            )
    return found


def with_drafts(
    settings: Mapping[str, Any], drafts: int, lengths: Mapping[int, float]
) -> dict[str, Any]:
    """The settings with that many drafts, and their acceptance length if it is known."""
    dropped = (ACCEPTANCE,) if drafts else (ACCEPTANCE, METHOD)
    found = {name: value for name, value in settings.items() if name not in dropped}
    return found | {DRAFTS: drafts} | ({ACCEPTANCE: lengths[drafts]} if drafts in lengths else {})
