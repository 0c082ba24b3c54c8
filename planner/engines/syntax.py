"""How an engine's arguments and start-up log are read."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from planner.deployment import flag
from planner.deployment.json_flags import as_json, json_object
from planner.errors import InputError

Flags = dict[str, str]  # as text; under our name if it is used, and otherwise under the engine's

UNSET = "\0"  # stands on each side of the name of a variable whose value is unknown
MODEL = "model"

_OPTION = re.compile(
    r"(?:--([a-zA-Z][\w-]*)|-([a-zA-Z]{1,3}\d?))(?:\.([\w.+-]+))?(?:[=\s]\s*(.*))?", re.S | re.A
)
_SEVERAL = re.compile(r"""[^{'"]*\s--[a-z]""")
_PIECE = re.compile(r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|\\.|[^'"\\,()\[\]{}]+|.""")
_MEMBER = re.compile(r"""\s*['"]?(\w+)['"]?\s*[:=]\s*(.*)""", re.S)


@dataclass(frozen=True)
class Syntax:
    """The patterns match whole names, with underscores."""

    engine: str
    command: str  # the last word or two of the command, before its arguments
    image: str  # found in the name of an image whose entry point is that command
    telltale: str  # flags that no other engine has
    used: Mapping[str, str]  # each spelling of a flag that is read, and its name in `Flags`
    switches: str  # flags that take no value
    lists: str  # flags that take several
    harmless: str  # flags that change neither memory nor time
    log_hint: str  # found in any line of its log that `after` can use
    after: Callable[[str, Flags], Flags]  # what its log has stated up to this line
    # Replaces flags that are no setting by settings, and yields warnings.
    interpret: Callable[[Flags], Iterator[str]]
    pool_flags: tuple[str, ...]  # for a server of one pool; the first says which, by `roles`
    roles: Mapping[str, str]
    before_pools: Callable[[Flags], None] = lambda flags: None  # takes what else those flags say
    ranks_share_mlps: bool = False  # even a dense model's, under DP attention
    config_prevails: bool = False  # its --config file, over its arguments

    @cached_property
    def spellings(self) -> dict[str, tuple[str, bool]]:
        """Each used flag, with its name and whether it negates."""
        found = {word: (name, word.startswith("disable_")) for word, name in self.used.items()}
        for word, (name, negates) in list(found.items()):
            if re.fullmatch(self.switches, word):
                found.setdefault(f"no_{word}", (name, not negates))
            if word.startswith("enable_"):
                found.setdefault(f"dis{word[2:]}", (name, True))
        return found

    def role(self, flags: Flags) -> str | None:
        """prefill or decode, if the server does only that."""
        text = flags.get(self.pool_flags[0], "")
        return next((role for word, role in self.roles.items() if word in text), None)

    def is_harmless(self, word: str) -> bool:
        return word not in self.spellings and bool(re.fullmatch(self.harmless, word))

    def spelled_in_full(self, word: str) -> str:
        """Its parser takes any start of a flag that no other flag has."""
        if word in self.spellings or self.is_harmless(word):
            return word
        starting = {
            meaning: full for full, meaning in self.spellings.items() if full.startswith(word)
        }
        if len(starting) > 1:
            choices = " or ".join(map(flag, starting.values()))
            raise InputError(f"{flag(word)} could be {choices}. Write it in full.")
        return next(iter(starting.values()), word)

    def named(self, stated: Mapping[str, str]) -> Flags:
        """Give flags that are spelled in full the names that `Flags` has."""
        flags = {}
        for word, text in stated.items():
            name, negates = self.spellings.get(word, (word, False))
            opposite = {"true": "False", "false": "True"}.get(text.lower(), text)
            flags[name] = opposite if negates else text
        return flags

    def read(self, words: Sequence[str]) -> Flags:
        """The flags in a server's arguments. Of two alike, the later counts."""
        flags: Flags = {}
        for key, member, values in _options(words):
            word = self.spelled_in_full(key) if len(key) > 1 else key
            known = word in self.spellings or self.is_harmless(word)
            if not word:
                count = 0
            elif re.fullmatch(self.switches, word):
                count = len([text for text in values[:1] if _is_boolean(text)])
            elif known and not re.fullmatch(self.lists, word):
                count = 1
            else:  # a variable after the first value may hold more flags
                count = next((i for i, v in enumerate(values) if i and UNSET in v), len(values))
            if count and not values and word in self.spellings:
                raise InputError(f"{flag(word)} has no value. Give it one.")
            text = values[0] if count and values else "True"
            if member:
                text = _with_member(flags.get(self.used.get(word, word), "{}"), member, text)
            if word:
                flags |= self.named({word: text})
            for value in values[count:]:
                if MODEL in flags or value.startswith("-"):
                    raise _stray(value, word)
                flags[MODEL] = value
        return flags


def _options(words: Sequence[str]) -> list[tuple[str, str, list[str]]]:
    """Each flag, its dotted member and the words after it. The first has no flag."""
    options: list[tuple[str, str, list[str]]] = [("", "", [])]
    # One item of a list may hold several flags.
    for word in (part for w in words for part in (w.split() if _SEVERAL.match(w) else [w])):
        if option := _OPTION.fullmatch(word):
            long, short, member, value = option.groups()
            key = long.replace("-", "_") if long else re.sub(r"^O\d$", "optimization_level", short)
            options.append((key, member or "", [] if value is None else [value.strip()]))
        elif word.startswith("--") and UNSET in word:
            raise unresolved(word.partition("=")[0], "A flag's name")
        elif word.startswith(("–", "—")):
            raise InputError("A flag begins with a long dash. Write it with two hyphens.")
        elif word != "--":
            options[-1][2].append(word)
    return options


def _is_boolean(text: str) -> bool:
    return text.lower() in (
        *("true", "false", "yes", "no", "on", "off", "1", "0", "enabled", "disabled"),
    )


def _with_member(config: str, path: str, text: str) -> str:
    """`--name.a.b 2` sets one member of a flag that takes JSON."""
    *outer, last = path.replace("-", "_").split(".")
    place = members = json_object(config, "A flag with dotted members")
    for key in outer:
        if not isinstance(place.get(key), dict):
            place[key] = {}
        place = place[key]
    place[last] = text
    return as_json(members)


def _stray(word: str, after: str) -> InputError:
    place = f"The word after {flag(after)}" if after else "The word after the model"
    if UNSET in word:
        return unresolved(word, place)
    return InputError(f"{place} is neither a flag nor a flag's value. Mend or remove it.")


def unresolved(text: str, what: str, remedy: str = "") -> InputError:
    name = text.split(UNSET)[1]
    return InputError(
        f"{what} is '${name or '(…)'}', whose value is not known without running something. "
        f"Write the value out{remedy}."
    )


def logged_members(text: str) -> Flags:
    """Those of `'a': 1, 'b': {…}}` or `a=1, b=B(…))`, up to the bracket that closes them."""
    members, depth = [[""]], 0
    for piece in _PIECE.findall(text):
        if piece in ("(", "[", "{"):
            depth += 1
        elif piece in (")", "]", "}"):
            depth -= 1
        if depth < 0:
            break
        if piece == "," and not depth:
            members.append([])
        else:
            members[-1].append(piece)
    pairs = filter(None, (_MEMBER.fullmatch("".join(pieces)) for pieces in members))
    return {pair[1]: _as_typed(pair[2].strip()) for pair in pairs}


def _as_typed(text: str) -> str:
    """A Python literal as it would be given to a flag."""
    if not text.startswith(("'", '"', "{")):
        return text
    try:
        value = ast.literal_eval(text)
        return value if isinstance(value, str) else json.dumps(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
