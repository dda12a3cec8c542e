"""Gives sglang the config, tokenizer and generation settings, from our own reading of a model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from sglang.srt.utils.hf_transformers.common import (
    attach_additional_stop_token_ids,
    check_gguf_file,
)
from sglang.srt.utils.patch_tokenizer import patch_tokenizer
from transformers import GenerationConfig, GlmMoeDsaConfig, PreTrainedTokenizerFast

from glm_server.base.errors import Refusal, exit_on_refusal
from glm_server.checkpoint.config import ModelConfig
from glm_server.checkpoint.gguf.config import ARCHITECTURE
from glm_server.checkpoint.gguf.header import read_header
from glm_server.checkpoint.local import open_model
from glm_server.checkpoint.model import Checkpoint
from glm_server.checkpoint.safetensors.folder import CONFIG
from glm_server.serving.settings import engine_settings


@functools.cache
def glm_model(path: str) -> Checkpoint | None:
    """The GLM-5 at `path`, or None for any other model, which sglang reads by itself.

    Safetensors are ours when `path` names their config.json. Given the folder, sglang would look
    into it, and choose a loader of its own for the quantization that it found there.
    """
    if Path(path).name == CONFIG:
        return open_model(Path(path), engine_settings().index_sharing)
    if not check_gguf_file(path):
        return None
    # Only a set's first shard names the architecture. Take a file that names none for ours, since
    # sglang cannot read split GGUFs itself.
    if read_header(Path(path)).metadata.get("general.architecture", ARCHITECTURE) != ARCHITECTURE:
        return None
    return open_model(Path(path), engine_settings().index_sharing)


def get_config(original: Callable[..., Any], model: str, *args: Any, **options: Any) -> Any:
    checkpoint = glm_model(model)
    if checkpoint is None:
        return original(model, *args, **options)
    config = GlmMoeDsaConfig(
        **checkpoint.config.as_transformers(),
        dtype="bfloat16",
        router_fp32=True,
        bos_token_id=None,
        pad_token_id=checkpoint.vocabulary.special_ids.get("padding"),
        eos_token_id=checkpoint.vocabulary.stop_ids(),
    )
    config.update(options.get("model_override_args") or {})
    return config


def with_overrides(config: ModelConfig, overrides: Mapping[str, Any]) -> ModelConfig:
    """Applies --json-model-override-args, and refuses what the decoder cannot change.

    That flag uses transformers' field names. `ModelConfig` has the same ones, except for rope.
    """
    own = {field.name: overrides[field.name] for field in fields(config) if field.name in overrides}
    rope = overrides.get("rope_parameters") or overrides.get("rope_scaling") or {}
    fixed = config.as_transformers() | {"rope_type": "default", "type": "default"}
    for name, value in ({**overrides} | rope).items():
        is_followed = name in own or name in ("rope_parameters", "rope_theta")
        if (
            not is_followed
            and (name in fixed or name.startswith("index"))
            and value != fixed.get(name)
        ):
            cause = f"glm-server's decoder cannot change {name}"
            raise Refusal("--json-model-override-args", cause, "leave it out")
    return replace(config, **{"rope_theta": rope.get("rope_theta", config.rope_theta)} | own)


@exit_on_refusal()
def get_tokenizer(
    original: Callable[..., Any], tokenizer_name: str, *args: Any, **options: Any
) -> Any:
    checkpoint = glm_model(tokenizer_name)
    if checkpoint is None:
        return original(tokenizer_name, *args, **options)
    vocabulary = checkpoint.vocabulary
    backend = vocabulary.build_tokenizer()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=backend.id_to_token(vocabulary.special_ids["eos"]),
        chat_template=vocabulary.chat_template,
        clean_up_tokenization_spaces=False,
    )
    attach_additional_stop_token_ids(tokenizer)
    return patch_tokenizer(tokenizer)


def get_generation_config(
    original: Callable[..., Any], model: str, *args: Any, **options: Any
) -> Any:
    checkpoint = glm_model(model)
    if checkpoint is None:
        return original(model, *args, **options)
    vocabulary = checkpoint.vocabulary
    return GenerationConfig(
        do_sample=True, eos_token_id=vocabulary.stop_ids(), **vocabulary.sampling
    )
