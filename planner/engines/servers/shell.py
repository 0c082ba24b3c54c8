"""The commands of a shell script, with the variables that the script itself sets filled in."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from planner.engines.syntax import UNSET
from planner.errors import InputError

MOST_CHARACTERS = 2**19  # of a script or manifest, and of what its variables expand to
MOST_DEPTH = 4  # of scripts within scripts
BREAK = "\1"  # between the words that an array or an unquoted variable makes

_PARENS = r"\((?:[^()]++|\((?:[^()]++|\([^()]*+\))*+\))*+\)"
_BRACES = r"\{(?:[^{}]++|\{(?:[^{}]++|\{[^{}]*+\})*+\})*+\}"
_EXPANSION = rf"\$(?:[A-Za-z_]\w*+|[\d@*#?!]|{_BRACES}|{_PARENS})|`[^`]*+`"
_QUOTED = rf"""'[^']*+'|"(?:\\.|{_EXPANSION}|[^"\\])*+"|\\."""
_TOKEN = re.compile(
    rf"""(?P<space>[^\S\n]+|[\\^`][^\S\n]*+\n|\#[^\n]*)
    |<<-?\s*['"\\]?(?P<heredoc>\w+)['"]?
    |(?P<supplied><\(echo[ ]++'[^']*+'\))
    |(?P<redirect>[\d&]?[<>]+&?)
    |(?P<end>&&|\|\||;;|[\n;&|()])
    |(?P<array>\w++\+?=\()
    |(?P<word>(?:(?![\\^`][^\S\n]*+\n(?!\S))(?:{_QUOTED}|{_EXPANSION}|[^\s'"\\`;&|<>()]))++)""",
    re.S | re.X,
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.S)
_PARAMETER = re.compile(r"(\w+|[@*])(?:\[([@*])\])?(?:(:?)([-=+?])(.*))?", re.S)
_DECLARES = ("export", "local", "readonly", "declare", "typeset")
_OPENS = ("if", "case", "for", "while", "until")
_LOOPS = ("for", "while", "until")
_CLOSES = ("fi", "esac", "done")
_KEYWORDS = (*_OPENS, *_CLOSES, "then", "else", "elif", "do", "{", "}", "!")


@dataclass(frozen=True)
class Command:
    words: list[str]
    variables: Mapping[str, str]
    blocks: tuple[str, ...] = ()  # the keywords of the branches and loops that it is in
    unclosed: bool = False  # a quote; the last word is then the rest of the script

    @property
    def repeats(self) -> bool:
        return any(block in _LOOPS for block in self.blocks)


class Variables(dict[str, str]):
    """They count what they expand to, which could otherwise double with every line."""

    expanded = 0

    def spend(self, value: str) -> str:
        self.expanded += len(value)
        if self.expanded > MOST_CHARACTERS:
            raise InputError(
                f"Its variables expand to over {MOST_CHARACTERS // 1024} KiB. Write them out."
            )
        return value


def unset(name: str) -> str:
    return f"{UNSET}{name}{UNSET}"


PASSED_ON = (unset("@"), unset("*"))  # a script's own arguments


def commands(
    script: str, variables: Variables, source: Callable[[str], str | None], depth: int = 0
) -> Iterator[Command]:
    """`source` gives the text of a file that the script reads variables from, if it is at hand."""
    blocks: list[tuple[str, set[str]]] = []  # each with the variables that it has set
    for operator, words, unclosed in _split(script):
        ends_branch = operator == ";;"
        while words and words[0] in _KEYWORDS:
            keyword, *words = words
            if blocks and keyword in (*_CLOSES, "else", "elif"):
                _forget(variables, blocks[-1][1])
            if keyword in _OPENS:
                blocks.append((keyword, set()))
            elif blocks and keyword in _CLOSES:
                blocks.pop()
            if keyword == "for":
                _forget(variables, set(words[:1]))
        if ends_branch and blocks:
            _forget(variables, blocks[-1][1])
        if words and words[0] in _DECLARES:
            words = [word for word in words if _ASSIGNMENT.match(word)]
        assignments = [match for word in words if (match := _ASSIGNMENT.fullmatch(word))]
        if len(assignments) == len(words):
            for name, adds, value in (match.groups() for match in assignments):
                before = variables.get(name, "") if adds else ""
                variables[name] = (
                    unset(name) if operator == "?" else before + _value(value, variables)
                )
                for _, assigned in blocks:
                    assigned.add(name)
            continue
        expanded = BREAK.join(_expand(word, variables, splits=True) for word in words)
        fields = list(filter(None, expanded.split(BREAK)))
        reads = len(fields) > 1 and fields[0] in ("source", ".") and depth < MOST_DEPTH
        if reads and (text := source(fields[1])) is not None:
            yield from commands(variables.spend(text), variables, source, depth + 1)
        elif fields:
            yield Command(fields, variables, tuple(kind for kind, _ in blocks), unclosed)


def _forget(variables: Variables, names: set[str]) -> None:
    """Which branch ran is not known."""
    variables.update({name: unset(name) for name in names})


def _split(script: str) -> Iterator[tuple[str, list[str], bool]]:
    """Each command's words, after the operator before it: `?` if it depends on a test."""
    words: list[str] = []
    array: list[str] | None = None
    place, operator, heredoc, redirected = 0, "", "", False
    while token := _TOKEN.match(script, place):
        place, kind, text = token.end(), token.lastgroup, token[0]
        if kind in ("word", "supplied") and not redirected:
            (words if array is None else array).append(text)
        elif kind == "array":
            array = [text[:-1]]
        elif kind == "heredoc":
            heredoc = token[kind]
        elif kind == "end" and array is not None:
            if text == ")":
                words.append(f"{array[0]}({BREAK.join(array[1:])}")
                array = None
        elif kind == "end":
            if words:
                yield operator, words, False
                tested = words[0] in ("[", "[[", "test") or operator == "?"
                operator = "?" if text == "||" or (text == "&&" and tested) else text
            elif text == ";;":
                operator = text
            words = []
            if heredoc and text == "\n":
                last = re.compile(rf"^[ \t]*{heredoc}[ \t]*$", re.M).search(script, place)
                place, heredoc = last.end() if last else len(script), ""
        redirected = kind == "redirect" or (redirected and kind == "space")
    rest = script[place:].strip().removesuffix("\\")
    yield operator, [*words, rest] if rest else words, bool(rest)


def _value(word: str, variables: Variables) -> str:
    if word.startswith("("):
        return BREAK + _expand(word[1:], variables, splits=True)
    return _expand(word, variables, splits=False)


def _expand(word: str, variables: Variables, splits: bool) -> str:
    def piece(match: re.Match[str]) -> str:
        text = match[0]
        if text[0] == "'":
            return text[1:-1]
        if text[0] == "\\":
            return text[1].strip("\n")
        if text[0] == '"':
            return re.sub(rf'\\[$`"\\\n]|{_EXPANSION}', in_quotes, text[1:-1])
        value = _parameter(text, variables)
        return re.sub(r"\s+", BREAK, value) if splits else value

    def in_quotes(match: re.Match[str]) -> str:
        return match[0][1].strip("\n") if match[0][0] == "\\" else _parameter(match[0], variables)

    return re.sub(f"{_QUOTED}|{_EXPANSION}", piece, word, flags=re.S)


def substitute(text: str, variables: Variables) -> str:
    """As Compose does it: quotes mean nothing, and `$$` is a dollar sign."""

    def value(match: re.Match[str]) -> str:
        return "$" if match[0] == "$$" else _parameter(match[0], variables)

    return re.sub(rf"\$(?:\$|[A-Za-z_]\w*|{_BRACES})", value, text)


def _parameter(text: str, variables: Variables) -> str:
    inner = text[2:-1] if text.startswith("${") else text[1:]
    if text[0] == "`" or not (parameter := _PARAMETER.fullmatch(inner)):
        return unset("")
    name, spread, colon, operator, word = parameter.groups()
    value = variables.spend(variables[name]) if name in variables else None
    if value is not None and UNSET in value:
        return value
    if value is None or (colon and not value):
        if operator not in ("-", "="):
            return "" if operator == "+" else unset(name)
        value = _expand(word, variables, splits=False)
        if operator == "=":
            variables[name] = value
    elif operator == "+":
        return _expand(word, variables, splits=False)
    return value.replace(BREAK, " ") if "*" in (name, spread) else value
