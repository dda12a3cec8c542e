"""Typed access to GGUF metadata, refusing what is missing or malformed."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from glm_server.base.errors import Refusal
from glm_server.checkpoint.header import Strings

CONVERT_AGAIN = "download the model again, or convert it with a current llama.cpp"


@dataclass(frozen=True)
class Metadata:
    file: str
    values: dict[str, Any]
    prefix: str = ""

    def under(self, prefix: str) -> Metadata:
        return Metadata(self.file, self.values, f"{self.prefix}{prefix}.")

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.values

    def get(self, key: str, default: Any = None) -> Any:
        """The value of `key`, which is required unless it has a default."""
        value = self.values.get(self.prefix + key, default)
        if value is None:
            raise Refusal(self.file, f"the key {self.prefix}{key} is missing", CONVERT_AGAIN)
        return value

    def invalid(self, key: str, expected: str) -> Refusal:
        value = self.values.get(self.prefix + key)
        found = f"{len(value)} items" if isinstance(value, tuple | Strings) else repr(value)[:60]
        return Refusal(
            self.file, f"{self.prefix}{key} is {found}; expected {expected}", CONVERT_AGAIN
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
