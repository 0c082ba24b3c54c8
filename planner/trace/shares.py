"""Every count in a log beside the two main ones: added to them, inside them, or warned of."""

import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from planner.trace.arrays import Text, blanks, encode, filled, matches
from planner.trace.columns import Found
from planner.trace.fields import LENGTHS
from planner.trace.formats import TRUE, Format
from planner.trace.numbers import floats
from planner.trace.table import Table, key
from planner.trace.trace import Mask
from planner.trace.usage import (
    BY_NAME,
    CONVENTIONS,
    EVERY_SHARE,
    MAIN_COUNTS,
    PERHAPS_APART,
    Role,
    bears_on_load,
    convention_of,
    role_of,
)

Floats = NDArray[np.float64]

PROMPT, OUTPUT = LENGTHS
CACHE = (Role.READ, Role.WRITE, Role.WRITE_5M, Role.WRITE_1H)
NUMERIC = {*CACHE, Role.TOOL_USE, Role.REASONING, Role.TOTAL}
SOME = rf"[1-9]\d*([., ]\d{{3}})*(\.0)?|{TRUE}"
SEVERAL = r"([2-9]|[1-9]\d)(\.0)?"
# When this much of a model's shares exceed their main count, none of its shares is inside it.
PROOF = 0.1
MOST_SUMMED = 1e15  # tokens in a cell, which may be of a whole period


@dataclass
class Share:
    """Tokens of one kind, which each row either counts in `field` or keeps apart."""

    field: str
    columns: list[str]
    tokens: Floats
    stated: Mask  # the rows where the writer's convention keeps them apart
    apart: Mask


class Shares:
    """Takes its columns from the table, before that lets go of them."""

    def __init__(self, table: Table, form: Format, found: Found) -> None:
        self.table, self.found = table, found
        used = {key(part) for columns in found.values() for c in columns for part in c.keys}
        used |= {key(name) for skip in form.skips for name in skip.columns.split()}
        self.roles = {
            name: role_of(name)
            for name in table.columns
            if name == key(name) and bears_on_load(name) and name not in used
        }
        self.addends = {field: self._addends(field) for field in LENGTHS}
        added = [name for names in self.addends.values() for name in names]
        self.roles |= {name: role_of(key(name)) for name in added}
        self.roles |= {column.keys[0]: Role.READ for column in found["cached_tokens"]}
        self.cells = {name: table.columns[name] for name in self.roles}
        self.numeric = {
            name: self.cells[name]
            for name, role in self.roles.items()
            if role in (*NUMERIC, Role.REST) or name in added
        }
        prompts = [column.keys[0] for column in found[PROMPT]] if self.numeric else []
        self.sources = {name: filled(table.columns[name]) for name in prompts}
        self.lengths_are_whole = form.benchmark  # a load generator counts every token itself

    def _addends(self, field: str) -> list[str]:
        """The columns that `--columns` adds with a plus, and Langfuse's parts of a count."""
        first = self.found[field][0]
        if first.by_hand:
            return list(first.keys[1:])
        side = LENGTHS.index(field)
        ends = tuple(key(known[side]) for known in CONVENTIONS if known.apart == EVERY_SHARE)
        mains = tuple(c.keys[0] for c in self.found[field] if c.keys[0].endswith(ends))
        parts = (name for name, role in self.roles.items() if role not in NUMERIC)
        return [name for name in parts if name.startswith(mains)]

    def settle(
        self, lengths: dict[str, Floats], marks: Mapping[str, str], models: Text | None
    ) -> Floats | None:
        """Complete `lengths` in place. Return the prompt tokens that were cache hits, if logged."""
        if not self.numeric:
            return None
        values = {
            name: np.nan_to_num(floats(cells, marks[name])).clip(0, MOST_SUMMED)
            for name, cells in self.numeric.items()
        }

        def amount(role: Role) -> Floats:
            """Columns of one role repeat a count, or break it down."""
            counts = (values[name] for name in self._with(role))
            return functools.reduce(np.maximum, counts, np.zeros(len(self.table.keep)))

        for field, names in self.addends.items():
            lengths[field] += sum(values[name] for name in names)
        written = np.maximum(amount(Role.WRITE), amount(Role.WRITE_5M) + amount(Role.WRITE_1H))
        cached, total = amount(Role.READ), amount(Role.TOTAL)
        shares = [
            self._share(PROMPT, CACHE, cached + written, values),
            self._share(PROMPT, [Role.TOOL_USE], amount(Role.TOOL_USE), values),
            self._share(OUTPUT, [Role.REASONING], amount(Role.REASONING), values),
        ]
        # Gemini leaves out its output count when a reply is all thoughts.
        lengths[OUTPUT][np.isnan(lengths[OUTPUT]) & shares[-1].stated] = 0
        unexplained = np.where(total > 0, total - lengths[PROMPT] - lengths[OUTPUT], np.nan)
        _follow_total(shares, unexplained)
        # Where the uncached tokens and the cached make up the prompt, the cached are inside it.
        rest = amount(Role.REST)
        known = lengths[PROMPT] - rest
        shares[0].apart &= (
            (rest == 0) | (known == 0) | ((known != cached) & (known != cached + written))
        )
        for share in shares:
            share.apart |= self._cannot_be_inside(share, lengths[share.field], models)
            share.apart &= share.tokens > 0
        for share in shares:
            unexplained -= np.where(share.apart, share.tokens, 0)
            self._add(share, lengths)
        summed = set(self._with(Role.READ)) & set(self.addends[PROMPT])
        if self.found[PROMPT][0].by_hand and not summed:  # then they are not in the prompt
            cached[shares[0].apart] = 0
        self._check_total(total, unexplained)
        return cached if cached.any() else None

    def _with(self, *roles: Role | None) -> list[str]:
        return [name for name, role in self.roles.items() if role in roles]

    def _share(
        self, field: str, roles: Iterable[Role], tokens: Floats, values: Mapping[str, Floats]
    ) -> Share:
        """A share, kept apart where its column's name and the row's convention say so."""
        columns = [name for name in self._with(*roles) if name not in self.addends[field]]
        stated, likely, seen = (np.zeros(len(tokens), bool) for _ in range(3))
        for source, rows in self.sources.items():
            apart = convention_of(key(source)).apart
            for name in columns if apart and not self.lengths_are_whole else ():
                has = rows & ~seen & (values[name] > 0)
                if re.search(apart, key(name)):
                    stated |= has
                elif apart == BY_NAME and PERHAPS_APART.search(key(name)):
                    likely |= has
            seen |= rows
        for name in self._with(*roles):
            if name in self.addends[field]:
                tokens = np.maximum(tokens - values[name], 0)
        columns = [name for name in columns if values[name][self.table.keep].any()]
        return Share(field, columns, tokens, stated, stated | likely)

    def _cannot_be_inside(self, share: Share, main: Floats, models: Text | None) -> Mask:
        over = (share.tokens > main) & self.table.keep
        if not over.any():
            return over
        _, model = encode(blanks(len(over)) if models is None else models)
        proven = np.bincount(model, over) > PROOF * np.bincount(model, share.tokens > 0)
        return np.asarray(over | proven[model])

    def _add(self, share: Share, lengths: dict[str, Floats]) -> None:
        keep = self.table.keep & ~np.isnan(lengths[share.field])
        column = self.found[share.field][0]
        tokens = np.where(share.apart, share.tokens, 0)
        main = "+".join(map(self.table.spelled, column.keys))
        names = self._listed(share.columns)
        if column.by_hand:
            if tokens[keep].any():
                self.table.warnings.append(
                    f"--columns reads {main} alone, which leaves out the {tokens[keep].sum():,.0f} "
                    f"tokens of {names}. To count them, add their columns with a plus: "
                    f"{share.field}=A+B. A known usage object needs no --columns."
                )
            return
        lengths[share.field] += tokens
        remedy = f"If that is wrong, name the right sum with --columns {share.field}=A+B."
        if count := np.count_nonzero(share.apart & ~share.stated & keep):
            self.table.warnings.append(
                f"{main} seems to leave out {names}, so that was added in {count:,} rows. {remedy}"
            )
        if count := np.count_nonzero(share.stated & ~share.apart & keep):
            self.table.warnings.append(
                f"Going by the log's totals, {main} includes {names} in {count:,} rows. {remedy}"
            )

    def _check_total(self, total: Floats, unexplained: Floats) -> None:
        missing = unexplained[self.table.keep & (unexplained > 0)].sum()
        if missing > 0.01 * total[self.table.keep].sum():
            self.table.warnings.append(
                f"{self._listed(self._with(Role.TOTAL)[:1])} holds {missing:,.0f} tokens more than "
                "the prompts and outputs that were read, perhaps of unlogged reasoning. If so, "
                "make up for them with --output-scale."
            )

    def warn_of_the_rest(self) -> None:
        """Name the columns that bear on load and are not modelled."""

        def used(names: Iterable[str], pattern: str) -> tuple[str, int]:
            rows = {name: matches(self.cells[name], pattern) & self.table.keep for name in names}
            count = np.count_nonzero(np.logical_or.reduce(list(rows.values())))
            return self._listed(name for name in rows if rows[name].any()), int(count)

        warn = self.table.warnings.append
        names, count = used(self._with(Role.MEDIA), SOME)
        if count:
            warn(
                f"{count:,} requests have images, audio or video ({names}). Their tokens count as "
                "text, and encoding them is not modelled: leave headroom for it."
            )
        names, count = used(self._with(Role.CHOICES), SEVERAL)
        if count:
            warn(
                f"{count:,} requests ask for several completions ({names}), and each is replayed "
                "as one long output. If most ask for N, give --parallel-samples N, with "
                "--output-scale set to 1/N."
            )
        names, count = used(filter(self._is_unknown, self._with(None)), SOME)
        if count and not self.lengths_are_whole:
            warn(
                f"Not used: {names}. If one counts tokens that the prompt or the output leaves "
                "out, add it with --columns prompt_tokens=A+B; if it counts cache hits, give "
                "--columns cached_tokens=NAME."
            )

    def _is_unknown(self, column: str) -> bool:
        """Neither added to a main count, nor that count again in another place."""
        endings = {column.rpartition("usage")[2], key(self.table.spelled(column).split(".")[-1])}
        return column not in self.numeric and endings.isdisjoint(MAIN_COUNTS)

    def _listed(self, columns: Iterable[str]) -> str:
        names = [self.table.spelled(name) for name in columns]
        return ", ".join(names if len(names) <= 4 else [*names[:4], "…"])


def _follow_total(shares: list[Share], excess: Floats) -> None:
    """Where a row's total contradicts its convention, keep apart the shares that make it up."""
    usual = sum(np.where(share.apart, share.tokens, 0) for share in shares)
    open_rows = excess != usual
    for choice in itertools.product((False, True), repeat=len(shares)):
        fits = open_rows & (excess == sum(s.tokens for s in itertools.compress(shares, choice)))
        for share, apart in zip(shares, choice, strict=True):
            share.apart[fits] = apart
        open_rows &= ~fits
