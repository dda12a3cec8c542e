"""The tokenizer, chat template, stop tokens and sampling defaults of a GGUF."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from glm_server.base.errors import Refusal
from glm_server.checkpoint.metadata import CONVERT_AGAIN, Metadata, Strings
from glm_server.checkpoint.vocabulary import STOP_TOKENS

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from tokenizers.pre_tokenizers import PreTokenizer

# A GGUF names its pre-tokenizer ("glm4") and leaves the pattern to the reader.
_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CONTROL, _ADDED = 3, 4
_SAMPLING_KEYS = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p"}


@dataclass(frozen=True)
class GgufVocabulary:
    file: str
    tokens: Strings
    token_types: tuple[int, ...]
    merges: Strings
    special_ids: dict[str, int]  # by role: eos, eot, eom, bos, padding
    chat_template: str | None
    sampling: dict[str, float]

    def stop_ids(self) -> list[int]:
        stated = [
            self.special_ids[role] for role in ("eos", "eot", "eom") if role in self.special_ids
        ]
        named = [
            index
            for index, token in enumerate(self.tokens)
            if token in STOP_TOKENS and self.token_types[index] == _CONTROL
        ]
        return list(dict.fromkeys(stated + named))

    def build_tokenizer(self) -> Tokenizer:
        from tokenizers import AddedToken, Tokenizer, decoders, models

        tokens = list(self.tokens)
        ids = {token: index for index, token in enumerate(tokens)}
        merges = [merge.partition(" ")[::2] for merge in self.merges]
        try:
            tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
        except Exception as error:  # tokenizers raises nothing narrower
            cause = f"its merges do not fit its vocabulary: {error}"
            raise Refusal(self.file, cause, CONVERT_AGAIN) from None
        tokenizer.pre_tokenizer = pre_tokenizer()
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_tokens(
            [
                AddedToken(token, special=kind == _CONTROL, normalized=False)
                for token, kind in zip(tokens, self.token_types, strict=True)
                if kind in (_CONTROL, _ADDED)
            ]
        )
        return tokenizer


def pre_tokenizer() -> PreTokenizer:
    from tokenizers import Regex, pre_tokenizers

    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_SPLIT_PATTERN), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )


def read_vocabulary(metadata: Metadata) -> GgufVocabulary:
    keys = metadata.under("tokenizer.ggml")
    for key, expected in (("model", "gpt2"), ("pre", "glm4")):
        if keys.text(key) != expected:
            raise keys.invalid(key, f"{expected!r}, GLM-5's tokenizer")
    tokens = keys.strings("tokens")
    if not tokens:
        raise keys.invalid("tokens", "a vocabulary")
    roles = [role for role in ("eot", "eom", "bos", "padding") if f"{role}_token_id" in keys]
    sampling = metadata.under("general.sampling")
    defaults = {
        name: sampling.number(key) for key, name in _SAMPLING_KEYS.items() if key in sampling
    }
    if "top_k" in sampling and (top_k := sampling.integer("top_k", least=-1)) > 0:
        defaults["top_k"] = top_k
    return GgufVocabulary(
        file=metadata.file,
        tokens=tokens,
        token_types=keys.integers("token_type", len(tokens)),
        merges=keys.strings("merges"),
        special_ids={
            role: keys.integer(f"{role}_token_id", least=0, most=len(tokens) - 1)
            for role in ("eos", *roles)
        },
        chat_template=metadata.text("tokenizer.chat_template", "") or None,
        sampling=defaults,
    )
