"""Turns text into tokens, so that only the chat template can make a control token."""

from __future__ import annotations

import functools
import json
import re
import secrets
from collections.abc import Callable, Collection, Iterator
from typing import Any

from tokenizers import Tokenizer

from glm_server.api.failures import PromptTooLong

# The tokenizer takes hundreds of bytes for each character, so it is given a piece at a time.
_PIECE, _LONGEST_PIECE = 1 << 15, 1 << 18
# Places where GLM's pre-tokenizer always splits, so that cutting there changes no token.
_SAFE_CUT = re.compile(
    r"[A-Za-z\u4e00-\u9fa5](?=[\t\n -@\[-`{-~\u3001\u3002\uff0c])|[0-9](?=[\t\n -/:-~])|[!-~](?= )"
)


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        whole = json.loads(tokenizer.to_str())
        self._markers = {each["content"]: each["id"] for each in whole["added_tokens"]}
        # Shared by every prompt, or each token would be an object of its own.
        self._ids = list(
            range(max([*whole["model"]["vocab"].values(), *self._markers.values()]) + 1)
        )
        for marker in self._markers:
            whole["model"]["vocab"].pop(marker, None)
        self._plain = Tokenizer.from_str(json.dumps(whole | {"added_tokens": []}))
        self._marker = re.compile(
            "|".join(map(re.escape, sorted(self._markers, key=len, reverse=True)))
        )
        # The start of a marker counts at the end of a text, which the next one could complete.
        starts = {marker[:n] for marker in self._markers for n in range(1, len(marker))}
        self._start = re.compile(rf"(?:{'|'.join(map(re.escape, starts))})\Z")
        self._longest = max(map(len, self._markers))
        # Put inside a client's marker while the template runs. It survives `tojson` and `trim`.
        self._wedge = f"zq{secrets.token_hex(8)}"

    def render(self, template: Callable[..., str], limit: int | None, **fields: Any) -> list[int]:
        """The tokens of `template(**fields)`, in which every string in `fields` stays text."""
        return self.encode(template(**self._wedged(fields)), limit)

    def encode(
        self, text: str, limit: int | None, only: Collection[str] | None = None
    ) -> list[int]:
        """Markers become control tokens: all, or `only` some. Far past `limit`, it gives up."""
        if only is not None:
            text = self._marker.sub(lambda it: it[0] if it[0] in only else self._split(it), text)
        ids: list[int] = []
        for piece, end in self._pieces(text):
            if isinstance(piece, int):
                ids.append(piece)
            else:  # unlike `encode`, this lets other threads run
                (encoded,) = self._plain.encode_batch_fast([piece], add_special_tokens=False)
                ids += map(self._ids.__getitem__, encoded.ids)
            if limit is not None and len(ids) > limit + max(limit // 4, 1 << 16):
                raise PromptTooLong(len(ids) * len(text) // end, limit)
        return ids

    def _split(self, marker: re.Match[str]) -> str:
        return marker[0][0] + self._wedge + marker[0][1:]

    def _wedged(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._wedged(key): self._wedged(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._wedged, value))
        if not isinstance(value, str):
            return value
        value = self._marker.sub(self._split, value)
        end = len(value.rstrip())
        if start := self._start.search(value, max(end - self._longest, 0), end):
            return value[: start.start()] + self._split(start) + value[end:]
        return value

    def _pieces(self, text: str) -> Iterator[tuple[str | int, int]]:
        """Each is plain text or a control token, with how far into `text` it ends."""
        start = 0
        for marker in self._marker.finditer(text):
            yield from self._cut(text[start : marker.start()], start)
            yield self._markers[marker[0]], (start := marker.end())
        yield from self._cut(text[start:], start)

    def _cut(self, wedged: str, offset: int) -> Iterator[tuple[str, int]]:
        text, start = wedged.replace(self._wedge, ""), 0
        while start < len(text):
            cut = _SAFE_CUT.search(text, start + _PIECE, start + _LONGEST_PIECE)
            end = cut.end() if cut else min(start + _LONGEST_PIECE, len(text))
            yield text[start:end], offset + end * len(wedged) // len(text)
            start = end


@functools.cache
def encoder_of(tokenizer: Any) -> PromptEncoder:
    """For one of transformers' tokenizers."""
    return PromptEncoder(tokenizer.backend_tokenizer)
