"""Request logs into a Trace."""

import csv
import json
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from planner.errors import InputError
from planner.trace.trace import MAX_ARRIVAL_NS, MAX_TOKENS, NS, Prefixes, Trace

FORMATS = {
    "native": ("arrival_s", "prompt_tokens", "output_tokens"),
    "azure": ("TIMESTAMP", "ContextTokens", "GeneratedTokens"),
    "mooncake": ("timestamp", "input_length", "output_length"),
}


@dataclass(frozen=True)
class ReadOptions:
    tokens_per_hash: int | None = None


def read_trace(
    sources: str | Path | Sequence[str | Path],
    options: ReadOptions = ReadOptions(),  # noqa: B008
) -> Trace:
    paths = [sources] if isinstance(sources, str | Path) else sources
    try:
        return _build([row for path in paths for row in _rows(Path(path))], options)
    except (OSError, ValueError, LookupError, ArithmeticError, StopIteration) as error:
        raise InputError(f"Cannot read the trace: {error}. Check the file.") from error


def _rows(path: Path) -> list[dict[str, Any]]:
    lines = path.read_text().splitlines()
    return list(map(json.loads, lines) if lines[0].startswith("{") else csv.DictReader(lines))


def _build(rows: list[dict[str, Any]], options: ReadOptions) -> Trace:
    name = next(name for name, keys in FORMATS.items() if all(key in rows[0] for key in keys))
    times, prompts, outputs = ([row[key] for row in rows] for key in FORMATS[name])
    if name == "azure":
        arrival = np.array(times, "datetime64[ns]").view(np.int64)
        arrival -= arrival.min()
    else:
        unit = NS if name == "native" else 10**6
        arrival = np.array([round(Decimal(time) * unit) for time in times], np.int64)
    tokens = np.array([prompts, outputs], np.int32)
    if tokens.min() < 1 or tokens.max() > MAX_TOKENS:
        raise ValueError("a token count is out of range")
    if arrival.min() < 0 or arrival.max() > MAX_ARRIVAL_NS:
        raise ValueError("an arrival is out of range")
    order = np.argsort(arrival, kind="stable")
    rows = [rows[index] for index in order]
    kinds = {"request_id": object, "tenant": object, "priority": np.int64, "max_tokens": np.int32}
    kinds |= {"ttft_ms": np.float64, "e2e_ms": np.float64}
    extra: dict[str, Any] = {
        key: np.array([row[key] for row in rows], kind)
        for key, kind in kinds.items()
        if key in rows[0]
    }
    if "hash_ids" in rows[0]:
        seen: dict[tuple[int, Any], int] = {}
        ids, offsets = [], [0]
        for row in rows:
            cell, parent = row["hash_ids"] or [], -1
            for block in json.loads(cell) if isinstance(cell, str) else cell:
                ids.append(parent := seen.setdefault((parent, block), len(seen)))
            offsets.append(len(ids))
        span = options.tokens_per_hash or 512
        extra["prefixes"] = Prefixes(np.array(offsets), np.array(ids, np.int64), span)
    return Trace(arrival[order], tokens[0, order], tokens[1, order], format=name, **extra)
