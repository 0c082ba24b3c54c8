"""Users' text where a terminal or a command line could act on it."""

import re

# Control codes but for the line feed, marks that reorder or break lines, and halves of characters.
_ACTIVE = re.compile("[\0-\t\v-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With each terminal code spelled out, as in \\x1b[31m."""
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """So that it cannot pass for a line of the output's own."""
    return printable(text).replace("\n", "\\n")


def as_argument(path: object) -> str:
    """A path that no command takes for a flag. A dash alone is standard input."""
    text = str(path)
    return f"./{text}" if text.startswith("-") and text != "-" else text
