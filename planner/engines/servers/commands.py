"""The servers that a command line starts, through any `docker run` or `sh -c` around it."""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from planner.deployment import release_of
from planner.engines.gateways import gateway_of
from planner.engines.servers.shell import BREAK, MOST_DEPTH, PASSED_ON, Variables, commands
from planner.engines.sglang.config import SYNTAX as SGLANG
from planner.engines.syntax import Syntax
from planner.engines.trtllm.config import SYNTAX as TRTLLM
from planner.engines.vllm.config import SYNTAX as VLLM
from planner.errors import InputError

SYNTAXES = (SGLANG, VLLM, TRTLLM)  # SGLang first: it has some of vLLM's flags beside its own
Files = Callable[[str], str | None]  # the text of a file that a source names, if it is at hand

_PUBLISHED = (  # tagged by version
    r"(^|/)(vllm/vllm-openai|lmsysorg/sglang|nvidia/tensorrt-llm/release)[\w-]*(?=[:@]|$)"
)
_NO_SERVER = r"router|bench|operator|gateway|proxy|exporter|dashboard|controller"
_ONLY_MENTION = ("echo", "printf", "log", "logger", "pkill", "pgrep", "grep", "cat", "which")
_SHELLS = ("sh", "bash", "zsh", "dash")
_FUNCTION = re.compile(
    r"^(?:function +)?(\w+) *\(\)\s*\{([^\n]*\}$|(?:.*\n(?!\}|\w+ *\(\)))*+.*)", re.M
)
_DOCKER_SWITCHES = r"-[dit]+|--(rm|detach|init|privileged|interactive|tty|read-only)|-.*=.*"
_COMMANDS = "|".join(each.command for each in SYNTAXES).replace(" ", r"\s+")
_MENTION = re.compile(rf"\b(?:{_COMMANDS})\b|vllm/vllm-openai")


@dataclass(frozen=True)
class Server:
    syntax: Syntax
    words: Sequence[str]  # its arguments
    environment: Mapping[str, str] = field(default_factory=dict)
    image: str = ""
    name: str = ""
    group: str = ""  # a pool or a Compose profile: servers of two are not replicas of each other
    copies: int | None = 1  # None if it is not known
    spans_nodes: bool = False  # whether one copy is all of a replica's nodes
    gpus: str | None = None  # that a copy asks for
    files: Files = lambda name: None
    warnings: tuple[str, ...] = ()

    @property
    def version(self) -> str | None:
        """Only the project's own images are tagged with the engine's version."""
        tag = self.image.partition("@")[0].rpartition(":")[2]
        known = re.search(_PUBLISHED, self.image) and release_of(tag)
        return tag.removeprefix("v") if known else None


def mentions_server(text: str) -> bool:
    return bool(_MENTION.search(text))


def syntax_of_image(image: str) -> Syntax | None:
    name = _short_name(image)
    if re.search(_NO_SERVER, name):
        return None
    return next((each for each in SYNTAXES if re.search(each.image, name)), None)


def _short_name(image: str) -> str:
    return image.lower().partition("@")[0].rpartition("/")[2].partition(":")[0]


def syntax_of_flags(words: Sequence[str], image: str = "") -> Syntax | None:
    """For an image that is not named after its engine."""
    if re.search(_NO_SERVER, _short_name(image)):
        return None
    names = [re.split(r"[=\s]", w[2:])[0].replace("-", "_") for w in words if w.startswith("--")]
    return next((d for d in SYNTAXES if any(re.fullmatch(d.telltale, n) for n in names)), None)


def in_script(
    script: str, variables: Mapping[str, str], files: Files, depth: int = 0
) -> list[Server]:
    found: list[Server] = []
    unread: list[str] = []
    starters = {name for name, body in _FUNCTION.findall(script) if mentions_server(body)}
    uses = 0  # of those functions, with their definitions
    for command in commands(script, Variables(variables), files):
        first, *rest = command.words
        if command.unclosed and first not in _ONLY_MENTION:
            if mentions_server(" ".join(command.words)):
                raise InputError("The server's command line has an unclosed quote. Close it.")
            break
        if first.startswith("--") and found:
            raise InputError(
                f"A line begins with {re.split(r'[^a-z_-]', first)[0]}, after the server's command "
                "has ended. End the line before it with \\, and put no comment between them."
            )
        if (
            first in ("source", ".")
            and rest
            and not re.search("activate|conda|rc$|profile", rest[0])
        ):
            unread.append(
                f"The script reads {PurePosixPath(rest[0]).name[:40]!r}, which is not beside it. "
                "Any variable that it sets is taken to be unset."
            )
        if first in starters:
            uses += 2 if command.repeats or set(rest) - set(PASSED_ON) else 1
        for server in in_command(command.words, command.variables, files, depth):
            warnings = (*server.warnings, *unread)
            if command.repeats:
                warnings += ("The script starts its server in a loop. Give --replicas.",)
            copies = None if command.blocks else server.copies
            found.append(replace(server, copies=copies, warnings=warnings))
    if uses > 2:
        doubt = (
            "The script starts its server in a function, whose calls and their arguments are not "
            "followed. Give --replicas, and any flag that a call sets."
        )
        return [replace(server, warnings=(*server.warnings, doubt)) for server in found]
    return found


def in_command(
    words: Sequence[str], variables: Mapping[str, str], files: Files, depth: int = 0
) -> Iterator[Server]:
    if not words or words[0] in _ONLY_MENTION or depth > MOST_DEPTH:
        return
    assigned: dict[str, str] = {}  # before the command, or by `env` or `docker run -e`
    image, after_image = "", len(words)
    if gateway_of(words):
        return
    names = [re.split("[/=]", word)[-1] for word in words]
    for place, word in enumerate(words):
        for syntax in SYNTAXES:
            for end in (place + 2, place + 1):
                if re.fullmatch(syntax.command, " ".join(names[place:end])):
                    yield Server(syntax, words[end:], {**variables, **assigned}, image, files=files)
                    return
        script = None
        if match := re.fullmatch(r"(?:--env=)?([A-Za-z_]\w*)=(.*)", word, re.S):
            assigned[match[1]] = match[2]
        elif re.search(r"\s", word) and mentions_server(word):
            script, passed = word, words[place + 2 :]
            if place == 0:  # with no shell before it, the rest can only be its arguments
                script = f"{word.strip()} {shlex.join(words[1:])}"
            elif _has_flag(words[place + 1 :]) and not re.search(r"\$\{?[@*\d]", word):
                raise InputError(
                    "Flags follow the script that a shell is given, so the server never gets them. "
                    "Move them into the script."
                )
        elif word.endswith(".sh") and (place == 0 or names[place - 1] in (*_SHELLS, "-c", "exec")):
            script, passed = files(word), words[place + 1 :]
        elif not image and (place == 0 or "run" in words[:3]) and _is_image(word):
            image, after_image = word, place + 1
        if script:
            inner = {**variables, **assigned} | {str(n): w for n, w in enumerate(passed, 1)}
            inner |= dict.fromkeys("@*", BREAK.join(passed))
            for server in in_script(script, inner, files, depth + 1):
                yield replace(server, image=server.image or image)
            return
    if not image and (past := _end_of_image(words)):
        image, after_image = words[past - 1], past
    if image:
        yield from of_entry_point(image, words[after_image:], {**variables, **assigned}, files)


def _end_of_image(words: Sequence[str]) -> int | None:
    """In `docker run`, the image is the first word that is no option, nor an option's value."""
    if "run" not in words[:3] or not {"docker", "podman"} & set(words[:2]):
        return None
    place = words.index("run") + 1
    while place < len(words) and words[place].startswith("-"):
        place += 1 if re.fullmatch(_DOCKER_SWITCHES, words[place], re.S) else 2
    return place + 1 if place < len(words) else None


def _has_flag(words: Sequence[str]) -> bool:
    return any(re.match("--?[a-z]", word) for word in words)


def _is_image(word: str) -> bool:
    """As opposed to a container's name, a volume or an option."""
    named = re.fullmatch(r"\w[\w.:-]*(/[\w.-]+)+(:[\w.-]+)?(@[\w:]+)?", word.replace("\0", ""))
    return bool(named and ":/" not in word and syntax_of_image(word))


def of_entry_point(
    image: str, words: Sequence[str], variables: Mapping[str, str], files: Files
) -> Iterator[Server]:
    """The server of an image whose own entry point is given these arguments."""
    words = words[1:] if words[:1] == ["serve"] else words
    program = PurePosixPath(words[0]).name if words else ""
    if re.fullmatch(
        r"python[\d.]*|vllm|ray|sleep|tail|hf|huggingface-cli|-l?c|.*\.(sh|py)", program
    ):
        return
    if program not in _SHELLS and (
        syntax := syntax_of_image(image) or syntax_of_flags(words, image)
    ):
        yield Server(syntax, words, variables, image, files=files)
