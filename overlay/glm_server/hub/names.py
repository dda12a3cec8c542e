"""`owner/repo:QUANT@revision`, and the quants among a repository's files."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

from glm_server.base.errors import Refusal
from glm_server.checkpoint.gguf.split_files import first_shards, is_gguf_name

SAFETENSORS = "safetensors"  # the "quant" of a repository that holds a safetensors checkpoint
CHECKPOINT_SUFFIXES = (".safetensors", ".json", ".jinja", ".model", ".txt")
_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)/?"
    r"(?::(?P<quant>\w[\w./-]*))?(?:@(?P<revision>\w[\w./-]*))?",
    re.ASCII,
)
_LINK = re.compile(r"(https?://)?(www\.)?(huggingface|hf)\.co/|hf://", re.I)
_PAGE = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"/(?:tree|blob|resolve|raw)/(?P<revision>refs/\w+/\w+|[^/]+)/?(?P<path>.*)"
)
_URI = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[^/]+))?/(?P<path>.+)")
_QUANT = re.compile(r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d|MXFP4|NVFP4|BF16|F16|F32)\w*)$", re.I)


@dataclass(frozen=True)
class HubName:
    repo: str
    quant: str | None = None
    revision: str | None = None
    path: str | None = None  # of a file or folder that a link names, in place of the quant

    def __str__(self) -> str:
        return self.repo + (f":{self.quant}" if self.quant else "")


def hub_name(model: str) -> HubName | None:
    """Parses MODEL. Returns None if it is, or looks like, a local path."""
    if (link := _LINK.match(model.strip())) and not Path(model).exists():
        return _linked(model.strip()[link.end() :], is_uri=link[0].lower() == "hf://")
    match = _NAME.fullmatch(model.strip())
    if match is None or Path(model).exists() or is_gguf_name(model):
        return None
    if not match["quant"] and Path(model).parent.is_dir():
        return None
    return HubName(match["repo"], match["quant"], match["revision"])


def _linked(address: str, *, is_uri: bool) -> HubName:
    """Parses what follows the host in a pasted link. `main` counts as naming no revision."""
    parts = urlsplit(f"/{address.lstrip('/')}")
    place = parts.path.strip("/")
    (shown,) = parse_qs(parts.query).get("show_file_info", [None])[:1]
    if page := _PAGE.fullmatch(place):
        revision = None if page["revision"] == "main" else unquote(page["revision"])
        return HubName(page["repo"], None, revision, shown or unquote(page["path"]) or None)
    if name := _NAME.fullmatch(place):
        return HubName(name["repo"], name["quant"], name["revision"], shown)
    if is_uri and (uri := _URI.fullmatch(place)):
        return HubName(uri["repo"], None, uri["revision"], uri["path"])
    remedy = "give owner/repo:QUANT, or the link to a model's page, folder or file"
    raise Refusal(place, "is not a model on Hugging Face", remedy)


def holds(files: Iterable[str], path: str) -> bool:
    """Whether `path` is one of `files`, or a folder of one."""
    return any(file == path or file.startswith(f"{path}/") for file in files)


def quants_among(paths: Iterable[str]) -> dict[str, str]:
    """Each quant's name, and its first file."""
    models = [
        p for p in paths if is_gguf_name(p) and not re.search("mmproj|imatrix[^-]*$", p, re.I)
    ]
    stems = {
        first: re.sub(r"(-\d{5}-of-\d{5})?\.\w+$", "", first) for first in first_shards(models)
    }
    labels = {first: label_of(stem) for first, stem in stems.items()}
    uses = Counter(label.lower() for label in labels.values())
    return {label if uses[label.lower()] == 1 else stems[f]: f for f, label in labels.items()}


def label_of(stem: str) -> str:
    path = PurePosixPath(stem)
    match = _QUANT.search(path.name) or _QUANT.search(path.parent.name)
    return match[1] if match else path.name
