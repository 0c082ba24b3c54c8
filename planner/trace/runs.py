"""Prefix hashes as runs of consecutive ids, such as `0-199 5000-5890`.

An agent's prompt is thousands of blocks, but only a few runs. `name:0-199` has ids of its own.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from planner.errors import InputError
from planner.trace.arrays import Text, encode, filled, to_arrow, to_numpy
from planner.trace.trace import Ints, Prefixes, check_hashes, offsets_of, pieces, ranges

ID_LIMIT = 10**11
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


class IdLists:
    """Parses lists such as `1, 2, 3`. Only the part that differs from the last one takes time."""

    def __init__(self) -> None:
        self.text, self.ids = b"", np.empty(0, np.int64)

    def parse(self, cell: str) -> Ints:
        """Raises ValueError unless every id is a whole number under ID_LIMIT."""
        text = cell.encode()
        size = min(len(text), len(self.text))
        differs = np.frombuffer(text, np.uint8, size) != np.frombuffer(self.text, np.uint8, size)
        cut = text.rfind(b",", 0, differs.argmax() if differs.any() else size) + 1
        rest = text[cut:]
        if rest.translate(None, b"0123456789, ") or b",," in b",%b," % rest.replace(b" ", b""):
            raise ValueError
        new = np.fromstring(rest, np.int64, sep=",")
        if len(new) != rest.count(b",") + 1 or new.max() >= ID_LIMIT:
            raise ValueError
        kept = len(self.ids) - 1 - self.text.count(b",", cut) if cut else 0
        self.text, self.ids = text, np.concatenate([self.ids[:kept], new])
        return self.ids


def as_runs(ids: Ints, name: str = "") -> list[str]:
    if not len(ids):
        return []
    (breaks,) = (ids[1:] != ids[:-1] + 1).nonzero()
    firsts, lasts = [ids[0], *ids[breaks + 1].tolist()], [*ids[breaks].tolist(), ids[-1]]
    return [f"{name}:{first}-{last}" for first, last in zip(firsts, lasts, strict=True)]
