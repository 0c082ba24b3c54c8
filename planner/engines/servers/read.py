"""From a command line or a file to the settings of the one server that it describes."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import chain
from os.path import isdir, isfile  # unlike Path's methods, these never raise
from pathlib import Path
from typing import Any

from planner.deployment import Pool, flag
from planner.deployment.documents import read_text, read_yaml
from planner.engines.aliases import translate
from planner.engines.servers import logs
from planner.engines.servers.commands import Files, Server, in_script, mentions_server
from planner.engines.servers.containers import Document, as_list, as_words, at
from planner.engines.servers.fleet import KUBERNETES_FILE, around
from planner.engines.servers.manifests import in_documents
from planner.engines.servers.settings import listed, settings_of
from planner.engines.servers.shell import MOST_CHARACTERS, PASSED_ON
from planner.engines.servers.two_pools import joined
from planner.engines.syntax import UNSET, Flags, Syntax, unresolved
from planner.errors import InputError, unknown
from planner.files import decode_stream

_LIMIT = f"{MOST_CHARACTERS // 1024} KiB"
_IS_YAML = re.compile(
    r"""\A(?:\s*+#.*+)*+\s*+(?:---|[{\[]\s*+["{]|- |["']?[\w.-]++["']?:\s)"""
    r"|^(?:services|apiVersion|containers):",
    re.M,
)
_HARMLESS_VARIABLES = re.compile(
    r"KEY|TOKEN$|LOG|USAGE|TRACK|HOST|PORT|_IP$|_ROOT|_DIR|_PATH|TIMEOUT|MULTIPROC|MODELSCOPE"
    r"|ADDITIONAL_ARGS|USE_V1$|SIDE_CHANNEL|P2P_CHECK|MAX_DISPATCH|ALLOW_(LONG_MAX|OVERWRITE_LONGER)"
)
_ALLOW_LONGER = ("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN")
_RETENTION = "VLLM_PREFIX_CACHE_RETENTION_INTERVAL"  # before it was a flag


@dataclass(frozen=True)
class ServerConfig:
    settings: dict[str, Any]
    warnings: tuple[str, ...]


def is_source(text: str) -> bool:
    return mentions_server(text) or any(isfile(_file(t)) for t in (text, text.rpartition("#")[0]))  # noqa: PTH113


def _file(path: str) -> str:
    """The folder that `plan --manifests` wrote stands for the file that has the whole fleet."""
    return str(Path(path, KUBERNETES_FILE)) if path and isdir(path) else path  # noqa: PTH112


def read_server(
    source: str | Path | None,
    given: Mapping[str, Any] | None = None,
    *,
    folder: Path = Path(),
    counts_copies: bool = True,
) -> ServerConfig:
    """`source` is a command line or a path, which counts from `folder`. `given` settings prevail.

    `FILE#NAME` chooses among a file's servers. Without `counts_copies`, the number of pods or
    containers is not read as --replicas.
    """
    given = {name: value for name, value in (given or {}).items() if value is not None}
    if source is None:
        return ServerConfig(given, ())
    given = translate(given)
    path, name = _file(str(folder / source)), ""
    if not isfile(path) and isfile(whole := _file(path.rpartition("#")[0])):  # noqa: PTH113
        path, name = whole, path.rpartition("#")[2]
    if not isfile(path) and mentions_server(str(source)):  # noqa: PTH113
        if len(text := _plain(str(source))) > MOST_CHARACTERS:
            raise InputError(f"The command line is over the limit of {_LIMIT}. Shorten it.")
        return _of_servers(in_script(text, {}, _beside(folder)), text, given, counts_copies)
    # What names no file may be a mistyped command line, with a key in it.
    with _at(path if isfile(path) or " " not in path else "the server's settings"):  # noqa: PTH113
        head, start = _read(Path(path))
        if start:
            reading = settings_of(*start, given)
            return _config(start[0], reading.settings, reading.warnings, given)
        found = _servers(head, Path(path).suffix, _beside(Path(path).parent))
        return _of_file(*found, name, head, given, counts_copies)


def read_pasted(text: str, name: str, model_for: Callable[[str | None], str]) -> ServerConfig:
    """From someone who may not read this machine's files, so nothing that it names is opened.

    `name` chooses among its servers. `model_for` turns the model that it names into one to look up.
    """
    text = _plain(text)
    with _at("The pasted text"):
        if start := None if text.startswith("#!") else logs.last_start([text]):
            given = {"model": model_for(start[1].get("model"))}
            reading = settings_of(*start, given)
            return _config(start[0], reading.settings, reading.warnings, given)
        servers, objects = _servers(text, "", lambda _: None)
        named = (_flags(s, text)[0].get("model") for s in servers if name in ("", s.name))
        given = {"model": model_for(next(named, None))}
        return _of_file(servers, objects, name, text, given, counts_copies=True)


def _of_file(
    servers: list[Server],
    objects: list[Document],
    name: str,
    text: str,
    given: Mapping[str, Any],
    counts_copies: bool,
) -> ServerConfig:
    if name and name not in (names := [each.name for each in servers]):
        raise unknown("server", name, names)
    chosen = [each for each in servers if name in ("", each.name)]
    config = _of_servers(chosen, text, given, counts_copies)
    flagged = [(each, _flags(each, text)[0]) for each in chosen]
    fleet, doubts = around(objects, flagged, servers, config.settings, given, counts_copies)
    return ServerConfig(config.settings | fleet, (*config.warnings, *doubts))


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot read {place}: {error.strerror}. Give the path of a start-up log, script or "
            "manifest, or the command line in quotes: 'vllm serve MODEL …'."
        ) from None
    except RecursionError:
        raise InputError(f"{place}: It is nested too deeply. Give the command alone.") from None
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _read(path: Path) -> tuple[str, tuple[Syntax, Flags] | None]:
    """A file's beginning, and the last start in it if it is a log."""
    if path.stat().st_size > logs.MOST_LOG_CHARACTERS:
        raise logs.too_long()
    with path.open("rb") as file:
        pieces = decode_stream(file, 2 * MOST_CHARACTERS)
        head = ""
        while len(head) <= MOST_CHARACTERS and (piece := next(pieces, None)) is not None:
            head += piece
        if head.startswith("#!") or path.suffix in (".sh", ".yaml", ".yml"):
            return _plain(head), None  # a comment in it may quote a log
        return _plain(head), logs.last_start(chain([head], pieces))


def _plain(text: str) -> str:
    """Without the fences and odd spaces of a web page or a chat, and without our own marks."""
    lines = re.sub(r"(?m)^```\w*$", "", re.sub(r"\r\n?", "\n", text))
    return re.sub(r"[^\S\n\t]", " ", lines).translate({0: None, 1: None})


def _servers(text: str, suffix: str, files: Files) -> tuple[list[Server], list[Document]]:
    """With all of the file's objects, if it is YAML."""
    if len(text) > MOST_CHARACTERS:
        raise InputError(
            f"It holds no start-up lines, and is over {_LIMIT}, the limit for a script or "
            "manifest. Give the log from its beginning, or the server's part alone."
        )
    is_script = text.startswith("#!") or suffix == ".sh"
    if suffix not in (".yaml", ".yml") and (is_script or not _IS_YAML.search(text)):
        return in_script(text, {}, files), []
    if re.search(r"\{\{-? *(\.[A-Z]|include |if |range )", text) and ".Values" in text:
        raise InputError("It is a Helm template. Give its values, or what `helm template` prints.")
    items = (item for each in read_yaml(text) for item in as_list(at(each, "items")) or [each])
    objects = [each for each in items if isinstance(each, dict)]
    return in_documents(objects, files), objects


def _beside(folder: Path) -> Files:
    @cache
    def text(name: str) -> str | None:
        for path in (folder / name.replace(UNSET, ""), folder / name.rpartition("/")[2]):
            if isfile(path):  # noqa: PTH113
                with _at(str(path)):
                    return _plain(read_text(path, MOST_CHARACTERS))
        return None

    return text


def _of_servers(
    servers: list[Server], text: str, given: Mapping[str, Any], counts_copies: bool
) -> ServerConfig:
    if not servers:
        raise InputError(
            "It holds neither the start-up lines of vLLM or SGLang, nor a command that starts "
            "one. Give the log from its beginning, uncompressed, or the command line in quotes."
        )
    servers = [each for each in servers if each.copies != 0] or servers
    pools = defaultdict(list)
    for server in servers:
        flags, warnings = _flags(server, text)
        pools[server.syntax.role(flags)].append((server, flags, warnings))
    if pools.keys() != {"prefill", "decode"}:
        started = [each for pool in pools.values() for each in pool]
        return _config(servers[0].syntax, *_of_one_pool(started, given, counts_copies), given)
    for server, flags, _ in (*pools["prefill"], *pools["decode"]):
        server.syntax.before_pools(flags)
        for name in server.syntax.pool_flags:
            flags.pop(name, None)
    prefill, doubts = _of_one_pool(pools["prefill"], given, counts_copies=True)
    decode, warnings = _of_one_pool(pools["decode"], given, counts_copies)
    if len({each.syntax.engine for each in servers}) > 1:
        raise _several(servers, "their engines")
    found, others = joined(prefill, decode)
    return _config(servers[0].syntax, found, [*warnings, *doubts, *others], given)


def _of_one_pool(
    started: list[tuple[Server, Flags, list[str]]], given: Mapping[str, Any], counts_copies: bool
) -> tuple[dict[str, Any], list[str]]:
    servers, (server, flags, warnings) = [each for each, _, _ in started], started[0]
    kinds = [
        (each.syntax.engine, {k: v for k, v in own.items() if not each.syntax.is_harmless(k)})
        for each, own, _ in started
    ]
    if len({each.group for each in servers}) > 1:
        raise _several(servers, "their pools or profiles")
    if other := next((kind for kind in kinds if kind != kinds[0]), None):
        differences = {flag(key) for key, _ in other[1].items() ^ kinds[0][1].items()}
        raise _several(servers, ", ".join(sorted(differences)[:4]) or "their engines")
    if not (flags.keys() - {"engine_version"}):
        raise InputError("Its server has no arguments that can be read. Give the start-up log.")
    reading = settings_of(server.syntax, flags, given)
    found, warnings = reading.settings, [*server.warnings, *warnings, *reading.warnings]
    nodes = 1 if server.spans_nodes else reading.nodes
    copies = sum(each.copies or 0 for each in servers) // nodes
    sizes = ("tp", "pipeline_parallel_size", "data_parallel_size", "replicas")
    gpus = math.prod(found.get(name, 1) for name in sizes)
    asked = str(server.gpus)[:9]
    spare = int(asked) - gpus // nodes if asked.isdecimal() and "tp" not in given else 0
    if spare > 0 or (spare < 0 and not server.spans_nodes):
        warnings.append(
            f"Each container asks for {asked} GPUs, but its flags use {gpus}, which is what is "
            "replayed. Check --tp."
        )
    if copies > 1 and counts_copies:
        found["replicas"] = copies * found.get("replicas", 1)
    elif copies > 1 and "replicas" not in given:
        found.pop("replicas", None)
        warnings.append(
            f"The file's {copies} replicas are left to the search. --current judges them."
        )
    return found, warnings


def _several(servers: list[Server], what: str) -> InputError:
    names = list(dict.fromkeys(each.name[:60] for each in servers if each.name))
    if len(names) > 1:
        return InputError(
            f"It starts different servers ({', '.join(names[:12])}), which differ in {what}. "
            f"Choose one by adding its name to the path, as in FILE#{names[0]}."
        )
    return InputError(f"It starts different servers, which differ in {what}. Give one alone.")


def _flags(server: Server, text: str) -> tuple[Flags, list[str]]:
    """From its arguments, config file, variables and image. `text` is the whole source."""
    warnings = []
    if set(PASSED_ON) & set(server.words):
        warnings.append("The script passes on its own arguments ($@), which are taken to be none.")
    flags = server.syntax.read([word for word in server.words if word not in PASSED_ON])
    if (path := flags.pop("config", None)) is not None:
        supplied = re.fullmatch(r"<\(echo +(.*)\)", path, re.S)
        if (config := supplied[1] if supplied else server.files(path)) is not None:
            with _at("its --config file"):
                keys = [each for each in read_yaml(config) if isinstance(each, dict)]
                filed = server.syntax.read(as_words(keys[0] if keys else {}))
            flags = flags | filed if server.syntax.config_prevails else filed | flags
        elif UNSET in path:
            raise unresolved(path, "--config")
        else:
            warnings.append(
                "The server's --config file is not at hand, so its settings are left out. Put it "
                "beside this source, or give the start-up log."
            )
    variables = dict(server.environment)
    if _RETENTION in variables:
        flags.setdefault("prefix_cache_retention_interval", variables.pop(_RETENTION))
    if {"1", "true", "True"} & set(map(variables.get, _ALLOW_LONGER)):
        flags["allow_long_max_model_len"] = "True"
    # Some images' entry points take flags from variables of the same names.
    unstated = {word for word, name in server.syntax.used.items() if name not in (*flags, "config")}
    others = [
        name
        for name in variables
        if (name.startswith(("VLLM_", "SGLANG_")) or name.lower() in unstated)
        and not _HARMLESS_VARIABLES.search(name)
        and not re.search(rf"\$[({{]?{re.escape(name)}\b", text)  # it is the source's own
    ]
    if others:
        warnings.append(f"The server's environment sets {listed(others)} not modelled.")
    return flags | ({"engine_version": server.version} if server.version else {}), warnings


def _config(
    syntax: Syntax, found: dict[str, Any], warnings: Sequence[str], given: Mapping[str, Any]
) -> ServerConfig:
    if syntax.engine != Pool.scheduler:
        found["scheduler"] = syntax.engine
    if given.get("scheduler", syntax.engine) != syntax.engine:
        found.pop("engine_version", None)
    return ServerConfig(found | dict(given), tuple(dict.fromkeys(warnings)))
