"""Prepares a folder that checks and times the model on a GPU machine with no network or sglang."""

from __future__ import annotations

import argparse
import shutil
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks.kit import peers
from glm_server.base.errors import Refusal, exit_on_refusal
from glm_server.bench.kernels.peers import SPARSE_MLA
from glm_server.checkpoint.local import open_model
from glm_server.diagnostics.kernel_report.architectures import ARCHITECTURES
from glm_server.kernels import reference
from glm_server.model.loading import Loader
from glm_server.model.standalone.scoring import next_token_logprobs
from glm_server.planning.sizes import format_bytes
from synthetic.tiny import WIDE_TOP_K, mixed_model, prompt

_MOST_BYTES = 50 << 20
_DECODED = 24  # the last tokens of each prompt, which run as decode steps
_PACKAGES = "glm_server", "gguf"
_LEFT_OUT = shutil.ignore_patterns(
    "__pycache__", "demo", "engine", "serving", "api", "machine", "hub", "cli", "doctor"
)


def _package(name: str) -> Path:
    spec = find_spec(name)
    assert spec and spec.origin
    return Path(spec.origin).parent


def _add_model(folder: Path) -> None:
    """A model with tensors of many types, and what transformers makes of the same weights."""
    types = "Q8_0", "IQ2_XXS", "Q4_K", "IQ3_XXS", "Q5_K", "IQ4_XS", "Q6_K", "IQ1_M", "Q2_K"
    tiny = mixed_model(types, index_topk=WIDE_TOP_K)
    tiny.write(folder / "tiny.gguf")
    # A near-tie in a top-k can fall the other way in transformers, so find prompts with none.
    for seed in range(10):
        prompts = [prompt(length, seed) for length in (5, 70, 200, 400, 700)]
        expected = torch.cat([tiny.logprobs(ids) for ids in prompts])
        found, choices = _run_in_fp32(folder / "tiny.gguf", prompts)
        if (found - expected).abs().max() < 1e-3:
            stored = {"prompts": prompts, "decoded": _DECODED, "logprobs": expected}
            torch.save({"version": 2, **stored, "choices": choices}, folder / "expected.pt")
            return
    raise Refusal("the decoder", "differs from transformers in fp32", "run `just test`")


def _run_in_fp32(file: Path, prompts: list[list[int]]) -> tuple[Tensor, dict[str, list[Any]]]:
    """The logprobs, and what each call of the two ops that choose returned."""
    choices: dict[str, list[Any]] = {"select_keys": [], "route": []}

    def recorded(name: str, *arguments: Any) -> Any:
        choices[name].append(getattr(reference, name)(*arguments))
        return choices[name][-1]

    ops: Any = SimpleNamespace(**vars(reference) | {it: partial(recorded, it) for it in choices})
    decoder = Loader(open_model(file), ops, torch.device("cpu"), torch.float32, 1024).decoder()
    rows = next_token_logprobs(decoder, prompts, _DECODED)
    return torch.cat([torch.tensor(row) for row in rows]), choices


def build(folder: Path) -> None:
    for name in _PACKAGES:
        shutil.copytree(_package(name), folder / name, ignore=_LEFT_OUT)
    for name in "run.py", "stages.py":
        shutil.copy(Path(__file__).with_name(name), folder)
    _add_model(folder)


def _add_peers(folder: Path, capability: int) -> None:
    folder.mkdir()
    peers.add_llama_cpp(folder / "llama.cpp.tar.xz", capability)
    peers.add_gguf_kernels(folder / "gguf_kernels.so", capability)
    shutil.copy(_package("sglang") / SPARSE_MLA, folder / "sparse_mla.py")


def main() -> None:
    parser = argparse.ArgumentParser("just gpu-kit", description=__doc__)
    parser.add_argument("--peers", action="store_true", help="add llama.cpp and sglang's kernels")
    parser.add_argument("--arch", choices=ARCHITECTURES, default="sm_90", help="of the peers")
    parser.add_argument("--out", type=Path, default=Path("dist/gpu-kit"))
    options = parser.parse_args()
    out: Path = options.out
    if out.exists() and not (out / "stages.py").exists() and (out.is_file() or any(out.iterdir())):
        raise Refusal(out, "exists, and is not a kit", "give --out a new folder")
    if options.peers and not (shutil.which("cmake") and shutil.which("c++")):
        raise Refusal("llama.cpp", "needs cmake and a C++ compiler", "apt install cmake g++")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "kit")
        build(folder)
        if options.peers:
            _add_peers(folder / "peers", ARCHITECTURES[options.arch].capability)
        size = sum(path.lstat().st_size for path in folder.rglob("*"))
        for part in *_PACKAGES, "peers":  # results that were written beside them stay
            shutil.rmtree(out / part, ignore_errors=True)
        shutil.copytree(folder, out, dirs_exist_ok=True)
    over = f", which is over the {format_bytes(_MOST_BYTES)} aimed at" * (size > _MOST_BYTES)
    print(f"{out} holds {format_bytes(size)}{over}. Copy it, and there run: python3 run.py")


if __name__ == "__main__":
    with exit_on_refusal():
        main()
