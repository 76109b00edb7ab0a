"""The syntax of a cfg: sections of keys, each with its line number."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fyolo.errors import ModelError
from fyolo.files import read_text

MAX_CFG_BYTES = 1 << 20


_ALIASES = {"network": "net", "conv": "convolutional", "max": "maxpool"}


class Entry(NamedTuple):
    line: int
    value: str


@dataclass
class Section:
    """Reading a key adds it to `used_keys`, so that the importer can check all the others."""

    path: Path
    line: int
    name: str
    entries: dict[str, list[Entry]] = field(default_factory=dict)
    used_keys: set[str] = field(default_factory=set)

    def make_error(self, reason: str, key: str = "") -> ModelError:
        """Return an error at the line of `key`, or of the section header if `key` is absent."""
        line = self.entries[key][0].line if key in self.entries else self.line
        return ModelError(f"{self.path}:{line}: [{self.name}] {reason}")

    def get_text(self, key: str, default: str | None = None) -> str:
        self.used_keys.add(key)
        if key not in self.entries:
            if default is None:
                raise self.make_error(f"is missing {key}. Add a line {key}=...")
            return default
        first, *others = self.entries[key]
        for other in others:
            if other.value != first.value:
                raise self.make_error(
                    f"sets {key} here, and to a different value on line {other.line}. Remove one.", key
                )
        return first.value

    def get_numbers[Number: (int, float)](
        self, key: str, number_type: Callable[[str], Number], default: str | None = None
    ) -> list[Number]:
        text = self.get_text(key, default)
        try:
            numbers = [number_type(part) for part in text.removesuffix(",").split(",")]
            if all(map(math.isfinite, numbers)):
                return numbers
        except ValueError, OverflowError:
            pass
        raise self.make_error(
            f"{key} is {text[:60]!r}. Expected {'integers' if number_type is int else 'numbers'}.", key
        )

    def get_number[Number: (int, float)](
        self, key: str, number_type: Callable[[str], Number], default: Number | None = None
    ) -> Number:
        first, *others = self.get_numbers(key, number_type, None if default is None else str(default))
        if others:
            raise self.make_error(
                f"{key} is {self.get_text(key)[:60]!r}. Expected one number, with a point for decimals.", key
            )
        return first

    def get_integer(self, key: str, default: int | None = None) -> int:
        return self.get_number(key, int, default)

    def iter_unread_keys(self) -> Iterator[str]:
        return (key for key in self.entries if key not in self.used_keys)


def read_cfg(path: Path) -> list[Section]:
    sections: list[Section] = []
    for line_number, raw in enumerate(read_text(path, ModelError, MAX_CFG_BYTES).split("\n"), 1):
        line = raw.partition("#")[0].partition(";")[0].strip().lower()
        key, equals, value = map(str.strip, line.partition("="))
        if line.startswith("[") and line.endswith("]"):
            name = line[1:-1].strip()
            sections.append(Section(path, line_number, _ALIASES.get(name, name)))
        elif sections and key and equals:
            sections[-1].entries.setdefault(key, []).append(Entry(line_number, value))
        elif line:
            expected = "[section] or key=value" if sections else "[net]"
            raise ModelError(f"{path}:{line_number}: expected {expected}, not {raw[:60]!r}. Start a comment with #.")
    if not sections or sections[0].name != "net":
        raise ModelError(f"{path}: does not start with a [net] section. Is it a Darknet cfg?")
    return sections
