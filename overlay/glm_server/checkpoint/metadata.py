"""Typed access to a GGUF's metadata or a config.json, refusing what is missing or malformed."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from glm_server.base.errors import Refusal

CONVERT_AGAIN = "download the model again, or convert it with a current llama.cpp"
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Strings:
    """An array of strings, decoded only when iterated."""

    data: bytes
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[str]:
        data, position = self.data, 0
        for _ in range(self.count):
            start = position + 8
            position = start + _LENGTH.unpack_from(data, position)[0]
            yield data[start:position].decode(errors="replace")


@dataclass(frozen=True)
class Metadata:
    file: str
    values: dict[str, Any]
    prefix: str = ""
    remedy: str = CONVERT_AGAIN

    def under(self, prefix: str) -> Metadata:
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.values

    def get(self, key: str, default: Any = None) -> Any:
        """The value of `key`, which is required unless it has a default."""
        value = self.values.get(self.prefix + key, default)
        if value is None:
            raise Refusal(self.file, f"the key {self.prefix}{key} is missing", self.remedy)
        return value

    def invalid(self, key: str, expected: str) -> Refusal:
        value = self.values.get(self.prefix + key)
        found = (
            f"{len(value)} items" if isinstance(value, tuple | list | Strings) else repr(value)[:60]
        )
        return Refusal(
            self.file, f"{self.prefix}{key} is {found}; expected {expected}", self.remedy
        )

    def integer(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = 1 << 24
    ) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            whole_range = f"a whole number from {least:,} to {most:,}"
            raise self.invalid(key, str(least) if least == most else whole_range)
        return value

    def number(self, key: str) -> float:
        value = self.get(key)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise self.invalid(key, "a finite number, not negative")
        # Undoes float32 storage: 9.99999974e-06 was 1e-05.
        return float(f"{value:.7g}")

    def flag(self, key: str) -> bool:
        value = self.get(key, False)
        if value not in (True, False):
            raise self.invalid(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.invalid(key, "a string")
        return value

    def strings(self, key: str) -> Strings:
        value = self.get(key)
        if not isinstance(value, Strings):
            raise self.invalid(key, "an array of strings")
        return value

    def integers(self, key: str, length: int) -> tuple[int, ...]:
        value = self.get(key)
        if not (isinstance(value, tuple) and len(value) == length and isinstance(value[0], int)):
            raise self.invalid(key, f"an array of {length} whole numbers")
        return value
