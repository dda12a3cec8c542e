"""What `bench model` is asked to time. No torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

BATCHES, CONTEXTS, PROMPT = (1, 4, 32, 128), (8192, 131_072), 8192


@dataclass(frozen=True)
class Case:
    """`batch` requests that each decode a token after `context`; with none, a prompt that long."""

    batch: int
    context: int

    @property
    def tokens(self) -> int:
        return self.batch or self.context

    def __str__(self) -> str:
        return f"decode {self.batch} at {self.context}" if self.batch else f"prefill {self.context}"


@dataclass(frozen=True)
class BenchSettings:
    mix: str = "IQ2_XXS"
    tp: int = 8
    layers: int | None = None
    batches: Sequence[int] = BATCHES
    contexts: Sequence[int] = CONTEXTS
    prompt: int = PROMPT
    llama_cpp: Path | None = None
    scratch: Path | None = None
    out: Path | None = None
    toy: bool = False
    shards: int = 1
    expert_ram: int = 0
    expert_slots: int | None = None  # by default 60% of the experts, for about as many hits

    @property
    def cases(self) -> list[Case]:
        decodes = [Case(batch, context) for context in self.contexts for batch in self.batches]
        return [*decodes, Case(0, self.prompt)]
