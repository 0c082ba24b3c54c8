"""Typed access to a config.json, whose values may be anything."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from planner.errors import InputError
from planner.files import decode

_LARGEST_FILE = 20_000_000  # beyond this it is surely the weights


@dataclass(frozen=True)
class Fields:
    """One JSON object. Getters take a field's known spellings, and treat null as absent."""

    values: dict[str, Any]
    origin: str
    asked: set[str] = field(default_factory=set, compare=False)  # the keys that were looked for

    @classmethod
    def read(cls, path: Path, origin: str) -> "Fields":
        try:
            with path.open("rb") as file:
                values = json.loads(decode(file.read(_LARGEST_FILE)))
        except OSError as error:
            raise InputError(f"Cannot read {origin}: {error.strerror}. Check the path.") from error
        except (ValueError, RecursionError) as error:
            problem = f"{origin} is not valid JSON: {error}"
            raise InputError(f"{problem}. Give the model's config.json.") from error
        if not isinstance(values, dict):
            raise InputError(f"{origin} holds no JSON object. Give the model's config.json.")
        return cls(values, origin)

    def __bool__(self) -> bool:
        return bool(self.values)

    def first(self, *keys: str) -> str | None:
        self.asked.update(keys)
        return next((key for key in keys if self.values.get(key) is not None), None)

    def count(
        self, *keys: str, default: int | None = None, low: int = 1, high: int = 10_000_000
    ) -> int:
        """A positive whole number. Zero is allowed where it is also the default."""
        key = self.first(*keys)
        if key is None:
            if default is None:
                raise InputError(
                    f"{self.origin} has no {keys[0]}. Give the config.json of a decoder-only "
                    "transformer in Hugging Face format."
                )
            return default
        value, low = self.values[key], 0 if default == 0 else low
        if type(value) is not int or not low <= value <= high:
            raise self.wrong(key, f"a whole number from {low} to {high:,}")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._typed((key,), bool, default, "true or false"))

    def text(self, *keys: str) -> str:
        return str(self._typed(keys, str, "", "a string"))

    def section(self, *keys: str) -> "Fields":
        return Fields(self._typed(keys, dict, {}, "an object"), self.origin)

    def items(self, *keys: str, of: type = str) -> list[Any]:
        expected = f"a list of {of.__name__} values"
        found = list(self._typed(keys, list, [], expected))
        if any(type(item) is not of for item in found):
            raise self.wrong(str(self.first(*keys)), expected)
        return found

    def places(self, key: str, layers: int, *wanted: str | int) -> list[int]:
        """The layers that a list marks with a wanted value. It may go on to layers for drafting."""
        marks = self.items(key, of=type(wanted[0]))
        if not layers <= len(marks) <= layers + self.count("num_nextn_predict_layers", default=0):
            raise self.wrong(key, f"a list with one entry for each of {layers} layers")
        return [place for place, mark in enumerate(marks[:layers]) if mark in wanted]

    def wrong(self, key: str, expected: str) -> InputError:
        shown = json.dumps(self.values.get(key))
        shown = shown if len(shown) <= 40 else shown[:37] + "..."
        return InputError(f"{self.origin}: {key} is {shown}; it must be {expected}.")

    def _typed(self, keys: tuple[str, ...], kind: type, default: object, expected: str) -> Any:
        key = self.first(*keys)
        if key is None:
            return default
        if not isinstance(self.values[key], kind):
            raise self.wrong(key, expected)
        return self.values[key]
