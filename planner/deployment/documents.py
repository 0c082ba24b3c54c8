"""YAML that people write by hand: scenarios, manifests and servers' own config files."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml

from planner.errors import InputError
from planner.files import decode

MOST_VALUES = 500_000  # with every alias written out
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """Keeps values as typed, where YAML 1.1 makes 52 of `064`, 1.1 of `1.10` and true of `on`."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, form) for tag, form in forms if tag in (f"{_TAG}null", f"{_TAG}merge")]
        for first, forms in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.tag == f"{_TAG}merge":
                continue
            if key.value in seen:  # PyYAML would keep only the last
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats {key.value!r}")
            key.tag = f"{_TAG}str"
            seen.add(key.value)
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        @cache
        def size(part: Any) -> int:
            inner = part.value if isinstance(part, yaml.Node) else part
            return 1 if isinstance(inner, str) else 1 + sum(map(size, inner))

        if size(node) > MOST_VALUES:
            raise yaml.YAMLError(f"its aliases make over {MOST_VALUES:,} values")
        return super().construct_document(node)


def read_text(path: Path, most_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read it: {error.strerror}. Check the path.") from error
    if len(data) > most_bytes:
        raise InputError(f"It is over the limit of {most_bytes // 1024:,} KiB. Shorten it.")
    return decode(data)


def read_yaml(text: str) -> list[Any]:
    """Each document that is not empty. An error quotes no line, since one may hold a secret."""
    try:
        return [each for each in yaml.load_all(text, _Loader) if each is not None]
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InputError(f"Not valid YAML: {line}{error.problem}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"Not valid YAML: {' '.join(str(error).split())}.") from None
    except (ValueError, LookupError, AttributeError):  # how PyYAML fails on `!!bool maybe`
        raise InputError("Not valid YAML: a value does not suit its !! tag. Remove it.") from None
