"""The outcome of one check."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "warn", "fail", "skip"]
    detail: str
    remedy: str | None = None

    def __str__(self) -> str:
        status = self.status.upper() if self.remedy else self.status
        fix = f"\n{'':<6}fix: {self.remedy}" if self.remedy else ""
        return f"{status:<6}{self.name:<15} {self.detail}{fix}"
