"""JSON objects whose entries are taken one by one, so that any that nothing took can be refused."""

import json
import math
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from trilith.pi05._errors import CheckpointError
from trilith.pi05._files import existing
from trilith.pi05._options import is_whole

Value = TypeVar("Value")

_KINDS = {str: "text", bool: "true or false", float: "a fraction", list: "a list"}


class Settings:
    """Every message says where the entry stands. An entry that is null counts as absent."""

    def __init__(self, where: str, entries: Any) -> None:
        if not isinstance(entries, Mapping):
            raise CheckpointError(f"{where} is {reprlib.repr(entries)}, but a JSON object is needed")
        self.where = where
        self.left = {name: value for name, value in entries.items() if value is not None}

    @classmethod
    def read(cls, path: Path) -> Self:
        """From a file."""
        content = existing(path).read_bytes()
        try:
            entries = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is not valid JSON: {error}") from error
        return cls(str(path), entries)

    def __contains__(self, name: str) -> bool:
        return name in self.left

    def __iter__(self) -> Iterator[str]:
        return iter(list(self.left))

    def take(self, name: str, kind: type[Value], default: Value | None = None) -> Value:
        """Without a default, the entry must be there."""
        value = self.left.pop(name, default)
        if not isinstance(value, kind):
            raise self.error(name, value, _KINDS[kind])
        return value

    def count(self, name: str, most: int, default: int | None = None, least: int = 1) -> int:
        """A whole number."""
        value = self.left.pop(name, default)
        if not is_whole(value, least, most):
            raise self.error(name, value, f"a whole number from {least} to {most}")
        return int(value)

    def positive(self, name: str) -> float:
        """A finite number above 0."""
        value = self.left.pop(name, None)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.error(name, value, "a number above 0")
        return float(value)

    def texts(self, name: str) -> list[str]:
        """A list of them, which may be absent."""
        values = self.take(name, list, [])
        if not all(isinstance(value, str) for value in values):
            raise self.error(name, values, "a list of names")
        return values

    def section(self, name: str) -> "Settings":
        """An inner object, which may be absent."""
        return Settings(f"{self.where}: {name}", self.left.pop(name, {}))

    def among(self, name: str, *allowed: Value) -> Value:
        """The first is the default."""
        value: Value = self.left.pop(name, allowed[0])
        if value not in allowed:
            supported = " or ".join(dict.fromkeys(map(json.dumps, allowed)))
            raise CheckpointError(f"{self.where}: {name} is {_shown(value)}, but only {supported} is supported")
        return value

    def finish(self, harmless: Iterable[str] = ()) -> None:
        """Refuse what is left."""
        if unknown := sorted(self.left.keys() - set(harmless)):
            raise CheckpointError(
                f"{self.where}: Trilith does not know {', '.join(unknown)}, which may change the actions. "
                "Remove an entry only if you know that it does not"
            )

    def error(self, name: str, value: Any, needed: str) -> CheckpointError:
        """For an entry that is wrong or absent."""
        found = "missing" if value is None else _shown(value)
        return CheckpointError(f"{self.where}: {name} is {found}, but {needed} is needed")


def _shown(value: Any) -> str:
    return json.dumps(value, default=repr)[:80]
