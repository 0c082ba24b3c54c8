"""The last start of a server in its log."""

import json
import re
from collections.abc import Iterable, Iterator

from planner.engines.servers.commands import SYNTAXES
from planner.engines.syntax import Flags, Syntax
from planner.errors import InputError

MOST_LOG_CHARACTERS = 2**30
LONGEST_LINE = 2**17  # of which more is not read

_HINT = re.compile("|".join(each.log_hint for each in SYNTAXES))
_QUOTES_A_CLIENT = re.compile(r"Received request|Generated response|Receive: obj=|Finish: obj=")
_COLOUR = re.compile(r"(?:\x1b|\\u001b)\[[\d;]*m")


def last_start(pieces: Iterable[str]) -> tuple[Syntax, Flags] | None:
    """None if the text is no log, or begins after the server's arguments."""
    stated: dict[str, Flags] = {each.engine: {} for each in SYNTAXES}
    latest = None
    for line in _lines(pieces):
        for syntax in SYNTAXES:
            hinted = re.search(syntax.log_hint, line)
            if hinted and (flags := syntax.after(line, stated[syntax.engine])):
                stated[syntax.engine], latest = flags, (syntax, flags)
    return latest


def _lines(pieces: Iterable[str]) -> Iterator[str]:
    """Those that may say something, with plain spaces and no colours."""
    rest, count = "", 0
    for piece in pieces:
        if (count := count + len(piece)) > MOST_LOG_CHARACTERS:
            raise too_long()
        *lines, rest = (rest[:LONGEST_LINE] + piece).split("\n")
        yield from _telling(lines)
    yield from _telling([rest])


def _telling(lines: list[str]) -> Iterator[str]:
    for line in lines:
        plain = " ".join(line.replace("\0", "")[:LONGEST_LINE].split())
        if _HINT.search(plain) and not _QUOTES_A_CLIENT.search(plain):
            yield _COLOUR.sub("", _message(plain))


def _message(line: str) -> str:
    """Docker and log collectors wrap each line in JSON."""
    try:
        texts = [text for text in json.loads(line).values() if isinstance(text, str)]
    except (ValueError, AttributeError, RecursionError):
        return line
    return next(filter(_HINT.search, texts), line)


def too_long() -> InputError:
    return InputError("It is over 1 GiB, the limit for a log. Give the lines of its last start.")
