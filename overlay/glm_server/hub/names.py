"""`owner/repo:QUANT@revision`, and the quants among a repository's files."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from glm_server.checkpoint.shards import first_shards, is_gguf_name

SAFETENSORS = "safetensors"  # stands for the quant of a repository that holds a checkpoint
_NAME = re.compile(
    r"(?:(?:https://)?(?:huggingface|hf)\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)/?"
    r"(?::(?P<quant>\w[\w./-]*))?(?:@(?P<revision>\w[\w./-]*))?",
    re.ASCII,
)
_QUANT = re.compile(r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d|MXFP4|NVFP4|BF16|F16|F32)\w*)$", re.I)


@dataclass(frozen=True)
class HubName:
    repo: str
    quant: str | None = None
    revision: str | None = None

    def __str__(self) -> str:
        return self.repo + (f":{self.quant}" if self.quant else "")


def hub_name(model: str) -> HubName | None:
    """None for what is, or looks like, a local path."""
    match = _NAME.fullmatch(model.strip())
    if match is None or Path(model).exists() or is_gguf_name(model):
        return None
    if not match["quant"] and Path(model).parent.is_dir():
        return None
    return HubName(match["repo"], match["quant"], match["revision"])


def quants_among(paths: Iterable[str]) -> dict[str, str]:
    """Each quant's name, and its first file."""
    models = [
        p for p in paths if is_gguf_name(p) and not re.search("mmproj|imatrix[^-]*$", p, re.I)
    ]
    stems = {
        first: re.sub(r"(-\d{5}-of-\d{5})?\.\w+$", "", first) for first in first_shards(models)
    }
    labels = {first: _label(stem) for first, stem in stems.items()}
    uses = Counter(label.lower() for label in labels.values())
    return {label if uses[label.lower()] == 1 else stems[f]: f for f, label in labels.items()}


def _label(stem: str) -> str:
    path = PurePosixPath(stem)
    match = _QUANT.search(path.name) or _QUANT.search(path.parent.name)
    return match[1] if match else path.name
