"""What the server needs to turn text into tokens and back, and to end a reply."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# Older files list only eos as a stop token, but GLM ends a turn with any of these.
STOP_TOKENS = ("<|endoftext|>", "<|user|>", "<|observation|>")


class Vocabulary(Protocol):
    @property
    def special_ids(self) -> dict[str, int]:
        """By role: always "eos", and perhaps "padding"."""

    @property
    def chat_template(self) -> str | None: ...

    @property
    def sampling(self) -> dict[str, float]:
        """The defaults that the model's makers recommend, under transformers' names."""

    def stop_ids(self) -> list[int]: ...

    def build_tokenizer(self) -> Tokenizer: ...
