"""What is particular to BLIS traces: prefix groups, and a header in a file of its own."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from planner.errors import InputError
from planner.trace.arrays import Text, blanks, encode, filled, scalar, strings, to_arrow
from planner.trace.numbers import floats
from planner.trace.source import HEAD, MAX_LINE, opened
from planner.trace.trace import MAX_TOKENS, check_hashes

BLOCK = 16


def warm_up(headers: Iterable[Path]) -> int:
    """How many requests the header marks as warm-up."""
    for header in filter(Path.is_file, headers):
        with opened(header) as stream:
            text = next(stream.blocks(HEAD, MAX_LINE), "")
        if re.search(r"""(?m)^session_context_growth:\s*["']?accumulate""", text):
            raise InputError(
                f"{header.name} has session_context_growth: accumulate, so input_tokens is only "
                "what each round adds. Give each round its whole prompt, with the session's "
                "earlier inputs and outputs, and remove that key."
            )
        if found := re.search(r"(?m)^warm_up_requests:\s*(\d{1,9})", text):
            return int(found[1])
    return 0


def with_prefix_groups(cells: Mapping[str, Text], marks: Mapping[str, str]) -> dict[str, Text]:
    """A prefix group's tokens come before `input_tokens`, and all its requests share them."""
    size = len(cells["prompt_tokens"])
    own, length, served = (
        floats(cells[name], marks[name]) if name in cells else np.zeros(size)
        for name in ("prompt_tokens", "group_tokens", "served_tokens")
    )
    group = cells.get("group", blanks(size))
    prefix = np.where(filled(group) & (length > 0), length, 0)
    prompt = np.where(~filled(group) & (served > 0), served, own + prefix)
    blocks = np.where(prefix <= MAX_TOKENS, prefix, 0).astype(np.int64) // BLOCK
    check_hashes(int(blocks.sum()))
    ids = strings(f"{number}," for number in encode(group)[1].tolist())
    return {
        "prompt_tokens": to_arrow(prompt).cast(pa.string()),
        "hash_ids": pc.binary_repeat(ids, to_arrow(blocks)),
        "tokens_per_hash": pa.repeat(scalar(str(BLOCK)), size),
    }
