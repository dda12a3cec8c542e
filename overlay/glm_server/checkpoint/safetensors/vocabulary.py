"""The tokenizer, chat template, stop tokens and sampling defaults in a checkpoint's folder.

They are read as data, so no code in the folder is ever run. A plan reads none of them.
"""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from glm_server.base.errors import Refusal
from glm_server.checkpoint.metadata import Metadata
from glm_server.checkpoint.safetensors.folder import Folder
from glm_server.checkpoint.tensors import DOWNLOAD_AGAIN
from glm_server.checkpoint.vocabulary import STOP_TOKENS

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_TOKENIZER, _TEMPLATE = "tokenizer.json", "chat_template.jinja"


class FolderVocabulary:
    def __init__(self, folder: Folder, config: Metadata, size: int) -> None:
        folder.require(_TOKENIZER)
        self._folder, self._config, self._size = folder, config, size

    @cached_property
    def special_ids(self) -> dict[str, int]:
        padding = self._ids(self._config, "pad_token_id")
        return {"eos": self.stop_ids()[0]} | ({"padding": padding[0]} if padding else {})

    @cached_property
    def chat_template(self) -> str | None:
        if _TEMPLATE in self._folder.sizes:
            return self._folder.text(_TEMPLATE)
        for keys in map(self._optional, ("chat_template.json", "tokenizer_config.json")):
            if keys.values.get("chat_template"):
                return keys.text("chat_template")
        return None

    @cached_property
    def sampling(self) -> dict[str, float]:
        keys = self._generation
        stated = {key for key, value in keys.values.items() if value is not None}
        defaults: dict[str, float]
        defaults = {it: keys.number(it) for it in ("temperature", "top_p", "min_p") if it in stated}
        if "top_k" in stated and (top_k := keys.integer("top_k", least=-1)) > 0:
            defaults["top_k"] = top_k
        return defaults

    def stop_ids(self) -> list[int]:
        stated = [
            it
            for keys in (self._config, self._generation)
            for it in self._ids(keys, "eos_token_id")
        ]
        named = [it for it in map(self._tokenizer.token_to_id, STOP_TOKENS) if it is not None]
        if not (ids := list(dict.fromkeys(stated + named))):
            raise self._config.invalid("eos_token_id", "the tokens that end a reply")
        return ids

    def build_tokenizer(self) -> Tokenizer:
        from tokenizers import Tokenizer

        file, text = self._folder.path_of(_TOKENIZER), self._folder.text(_TOKENIZER)
        try:
            tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # tokenizers raises nothing narrower
            raise Refusal(file, f"malformed ({str(error)[:80]})", DOWNLOAD_AGAIN) from None
        if (count := tokenizer.get_vocab_size()) > self._size:
            cause = f"has {count:,} tokens, and the model only {self._size:,}"
            raise Refusal(file, cause, "use the tokenizer that came with this model")
        # A quantizer may have saved these from its calibration, and they would alter prompts.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return self.build_tokenizer()

    @cached_property
    def _generation(self) -> Metadata:
        return self._optional("generation_config.json")

    def _optional(self, file: str) -> Metadata:
        values = self._folder.json(file) if file in self._folder.sizes else {}
        return Metadata(self._folder.path_of(file), values, remedy=DOWNLOAD_AGAIN)

    def _ids(self, keys: Metadata, key: str) -> list[int]:
        value: Any = keys.values.get(key)
        ids = value if isinstance(value, list) else [] if value is None else [value]
        if not all(type(it) is int and 0 <= it < self._size for it in ids):
            raise keys.invalid(key, f"token ids below {self._size:,}")
        return ids
