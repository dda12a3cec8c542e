"""Reads a JSON list of prompts, as token ids, and prints each one's next-token logprobs.

echo '[[1, 2, 3]]' | python -m glm_server.model MODEL
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import torch

from glm_server.base.errors import Refusal, exit_on_refusal
from glm_server.checkpoint.config import ModelConfig
from glm_server.checkpoint.local import open_model
from glm_server.kernels.ops import load_ops
from glm_server.model.loading import Loader
from glm_server.model.standalone.scoring import next_token_logprobs

_EXAMPLE = "give a JSON list of lists of token ids, such as [[1, 2, 3]]"


def _read_prompts(config: ModelConfig) -> list[list[int]]:
    try:
        prompts = json.loads(sys.stdin.buffer.read())
    except (ValueError, RecursionError) as error:
        raise Refusal("standard input", f"is not JSON: {error}", _EXAMPLE) from None
    if not isinstance(prompts, list) or not all(isinstance(each, list) for each in prompts):
        raise Refusal("standard input", "is not a list of prompts", _EXAMPLE)
    for number, prompt in enumerate(prompts, 1):
        if not 0 < len(prompt) <= (most := config.max_position_embeddings):
            raise Refusal(f"prompt {number}", f"has {len(prompt)} tokens", f"give 1 to {most}")
        for token in prompt:
            if type(token) is not int or not 0 <= token < config.vocab_size:
                remedy = f"give whole numbers from 0 to {config.vocab_size - 1}"
                raise Refusal(f"prompt {number}", f"{token!r:.40} is not a token id", remedy)
    return prompts


def main() -> None:
    parser = argparse.ArgumentParser("python -m glm_server.model", description=__doc__)
    parser.add_argument("model", type=Path, metavar="MODEL", help="a GGUF file, or a folder")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--kernels", choices=("auto", "triton", "torch"), default="auto")
    parser.add_argument("--device", choices=("auto", "cuda", "cpu"), default="auto")
    options = parser.parse_args()
    on_gpu = options.device != "cpu" and torch.cuda.is_available()
    if options.device == "cuda" and not on_gpu:
        raise Refusal("--device cuda", "there is no CUDA device", "use --device cpu")
    triton = options.kernels == "triton" or (options.kernels == "auto" and on_gpu)
    if triton and not on_gpu:
        raise Refusal("--kernels triton", "the Triton kernels run only on a GPU", "leave it out")
    if triton and options.dtype == "float32":
        raise Refusal(
            "--dtype float32", "the compiled kernels take bfloat16", "add --kernels torch"
        )

    checkpoint = open_model(options.model)
    prompts = _read_prompts(checkpoint.config)
    ops, device = (
        load_ops("triton" if triton else "torch"),
        torch.device("cuda" if on_gpu else "cpu"),
    )
    longest = max(map(len, prompts), default=0)
    decoder = Loader(checkpoint, ops, device, getattr(torch, options.dtype), longest).decoder()
    print(json.dumps(next_token_logprobs(decoder, prompts) if prompts else []))


if __name__ == "__main__":
    with exit_on_refusal():
        main()
