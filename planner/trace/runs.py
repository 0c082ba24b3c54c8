"""Prefix hashes as runs of consecutive ids, such as `0-199 5000-5890`.

An agent's prompt is thousands of blocks, but only a few runs. `name:0-199` has ids of its own.
"""

import itertools
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from planner.errors import InputError
from planner.trace.arrays import Text, chunks, encode, filled, strings, to_arrow, to_numpy
from planner.trace.trace import Ints, Prefixes, check_hashes, offsets_of, pieces, ranges

Runs = list[range]

ID_LIMIT = 10**11
LONG_LIST = 1000  # characters, past which finding the runs is quicker than splitting the list
RUN = r"^(?:(?P<name>\S*):)?(?P<first>\d{1,11})-(?P<last>\d{1,11})$"


def split_runs(cells: Text, scopes: Ints) -> tuple[Ints, Ints]:
    """How many ids each cell has, and a dense number for each. Scopes share no ids."""
    listed = filled(cells)
    lists = pc.ascii_split_whitespace(cells.filter(to_arrow(listed)))
    runs = np.zeros(len(listed), np.int64)
    runs[listed] = to_numpy(pc.list_value_length(lists), np.int64)
    parts = pc.extract_regex(pc.list_flatten(lists), RUN)
    if parts.null_count:
        raise InputError("hash_ranges must be runs of whole numbers, such as 0-199 500-731.")
    first, last = (to_numpy(pc.struct_field(parts, side), np.int64) for side in ("first", "last"))
    if (last < first).any():
        raise InputError("A run in hash_ranges ends before it starts. Write it as FIRST-LAST.")
    lengths = last - first + 1
    check_hashes(int(lengths.sum(dtype=float)))
    names = encode(pc.struct_field(parts, "name"))[1].astype(np.int64)
    _, owner = np.unique(np.repeat(scopes, runs) * len(names) + names, return_inverse=True)
    return np.diff(offsets_of(lengths)[offsets_of(runs)]), ranges(
        _packed(owner * ID_LIMIT + first, lengths), lengths
    )


def _packed(starts: Ints, lengths: Ints) -> Ints:
    """Where runs start once the gaps between them are closed."""
    order = np.argsort(starts)
    reached = np.append(0, np.maximum.accumulate((starts + lengths)[order]))[:-1]
    packed = starts.copy()
    packed[order] -= np.cumsum(np.maximum(starts[order] - reached, 0))
    return packed


def runs_text(prefixes: Prefixes, rows: slice) -> Text:
    offsets = prefixes.offsets[rows.start : rows.stop + 1]
    ids, offsets = prefixes.ids[offsets[0] : offsets[-1]], offsets - offsets[0]
    jumps = [np.flatnonzero(np.diff(ids[at]) != 1) + at.start + 1 for _, at in pieces(offsets)]
    edges = np.unique(np.concatenate([offsets, *jumps]))
    first, last = (to_arrow(ids[at]).cast(pa.string()) for at in (edges[:-1], edges[1:] - 1))
    runs = pc.binary_join_element_wise(first, last, "-")
    return pc.binary_join(pa.ListArray.from_arrays(np.searchsorted(edges, offsets), runs), " ")


def lists_as_runs(cells: Text, session: NDArray[np.int32]) -> Text | None:
    """None unless the lists are long, and of numbers that mostly count up, as an agent's are."""
    if cells.nbytes < LONG_LIST * len(cells):
        return None
    parsers: defaultdict[int, IdLists] = defaultdict(IdLists)
    texts = (cell.strip("[] ") for part in chunks(cells) for cell in part.to_pylist())
    converted, room = [], cells.nbytes // 4
    for text, number in zip(texts, session.tolist(), strict=True):
        try:
            converted.append(spelled(parsers[number].parse(text)) if text else "")
        except ValueError:
            return None
        if (room := room - len(converted[-1])) < 0:
            return None
    return strings(converted)


class IdLists:
    """Parses lists such as `1, 2, 3`. Only the part that differs from the last one takes time."""

    def __init__(self) -> None:
        self.text = b""
        self.runs: Runs = []

    def parse(self, cell: str) -> Runs:
        """Raises ValueError unless every id is a whole number under ID_LIMIT."""
        text, last = cell.encode() + b",", self.text
        if text.startswith(last):
            cut, runs = len(last), self.runs
        else:
            size = min(len(text), len(last))
            differs = np.frombuffer(text, np.uint8, size) != np.frombuffer(last, np.uint8, size)
            cut = text.rfind(b",", 0, differs.argmax() if differs.any() else size) + 1
            runs = parted(self.runs, sum(map(len, self.runs)) - last.count(b",", cut))[0]
        new = _runs_in(text[cut:-1]) if cut < len(text) else []
        if runs and new and runs[-1].stop == new[0].start:
            runs, new = runs[:-1], [range(runs[-1].start, new[0].stop), *new[1:]]
        self.text, self.runs = text, runs + new
        return self.runs


def _runs_in(text: bytes) -> Runs:
    if text.translate(None, b"0123456789, ") or b",," in b",%b," % text.replace(b" ", b""):
        raise ValueError
    ids = np.fromstring(text, np.int64, sep=",")
    edges = [0, *((ids[1:] - ids[:-1] != 1).nonzero()[0] + 1).tolist(), len(ids)]
    runs = [range(ids.item(at), ids.item(end - 1) + 1) for at, end in itertools.pairwise(edges)]
    if len(ids) != text.count(b",") + 1 or max(run.stop for run in runs) > ID_LIMIT:
        raise ValueError
    return runs


def parted(runs: Runs, count: int) -> tuple[Runs, Runs]:
    """The first `count` ids, and the rest."""
    for at, run in enumerate(runs):
        if count <= 0:
            return runs[:at], runs[at:]
        if count < len(run):
            return [*runs[:at], run[:count]], [run[count:], *runs[at + 1 :]]
        count -= len(run)
    return runs, []


def alike(one: Runs, other: Runs) -> int:
    """How many ids both start with."""
    count = 0
    for left, right in zip(one, other, strict=False):
        if left.start == right.start:
            count += min(len(left), len(right))
        if left != right:
            break
    return count


def spelled(runs: Runs, name: str = "") -> str:
    return " ".join(f"{name}:{run.start}-{run.stop - 1}" for run in runs)
