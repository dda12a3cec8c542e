"""Small random GLM-5 checkpoints in safetensors, laid out as on the Hub, with a NextN block."""

from __future__ import annotations

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from synthetic.quantized import FORMATS
from synthetic.tiny import Tiny, random_model, tiny_config
from synthetic.tokenizer import build_tokenizer

_SHARDS = 3
_NEVER_QUANTIZED = re.compile(r"mlp\.gate\.|weights_proj")


@dataclass
class TinyFolder(Tiny):
    """`metadata` is its config.json, and `tensors` are as stored."""

    values: dict[str, Tensor]  # each module's weights in fp32, by their name in a BF16 checkpoint

    def write(self, path: Path, tensors_per_shard: int = 0) -> Path:
        path.mkdir(parents=True, exist_ok=True)
        (path / "config.json").write_text(json.dumps(self.metadata))
        build_tokenizer().save_pretrained(path)
        # Neighbours go to different shards, so a scale often lies apart from its weight.
        files = itertools.cycle(
            f"model-{n + 1:05}-of-{_SHARDS:05}.safetensors" for n in range(_SHARDS)
        )
        index = dict(zip(sorted(self.tensors), files, strict=False))
        for file in set(index.values()):
            own = {
                name: it.contiguous().clone()
                for name, it in self.tensors.items()
                if index[name] == file
            }
            save_file(own, path / file)
        (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
        return path


def quantized_model(
    formats: Sequence[str] = tuple(FORMATS), experts: Sequence[str] = (), **changes: Any
) -> TinyFolder:
    """Each matrix has the next of `formats`, and each stack of experts the next of `experts`."""
    model = random_model(config := tiny_config(**changes))
    values = dict(_as_published(model.state_dict()))
    values |= _next_n(values, config.num_hidden_layers, config.hidden_size)
    of_matrices, of_stacks = itertools.cycle(formats), itertools.cycle(experts or formats)
    stacks: dict[str, str] = defaultdict(lambda: next(of_stacks))
    tensors = {}
    for name, view in values.items():
        if view.ndim == 1 or _NEVER_QUANTIZED.search(name):
            tensors[name] = view if "bias" in name else view.bfloat16()
            view.copy_(tensors[name])
            continue
        stack, is_expert = re.subn(r"\.experts\.\d+", "", name)
        parts, decoded = FORMATS[stacks[stack] if is_expert else next(of_matrices)](*view.shape)
        view.copy_(decoded)
        tensors |= {name.removesuffix("weight") + suffix: it for suffix, it in parts.items()}
    ends = {"eos_token_id": build_tokenizer().convert_tokens_to_ids(["<|endoftext|>"])}
    return TinyFolder(
        model, config.to_dict() | ends | {"num_nextn_predict_layers": 1}, tensors, values
    )


def _as_published(state: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Views of a state dict, with each expert's matrices apart."""
    for name, value in state.items():
        block, is_stack, kind = name.partition(".experts.")
        if not is_stack:
            yield name, value
            continue
        halves = kind.removesuffix("_proj").split("_")
        for number, matrices in enumerate(value):
            for half, matrix in zip(halves, matrices.chunk(len(halves)), strict=True):
                yield f"{block}.experts.{number}.{half}_proj.weight", matrix


def _next_n(values: dict[str, Tensor], layers: int, hidden: int) -> dict[str, Tensor]:
    """Shaped like the last layer that has an indexer."""
    like = max(name.partition("self_attn")[0] for name in values if ".indexer." in name)
    own = {
        name.removeprefix(like): it.flip(0) for name, it in values.items() if name.startswith(like)
    }
    own |= {f"{it}.weight": torch.rand(hidden) + 1 for it in ("enorm", "hnorm", "shared_head.norm")}
    own["eh_proj.weight"] = torch.empty(hidden, 2 * hidden)
    return {f"model.layers.{layers}.{name}": it for name, it in own.items()}
