"""One revision of a repository: its files, and ranges of their bytes."""

from __future__ import annotations

import shlex
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import httpx
from huggingface_hub import HfApi, errors, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from glm_server.base.errors import Refusal, TransientRefusal
from glm_server.checkpoint.gguf.header import Header, parse_header
from glm_server.checkpoint.gguf.parts import CutFile, cut_files
from glm_server.checkpoint.gguf.split_files import join_headers, shard_names
from glm_server.checkpoint.local import Headers
from glm_server.checkpoint.safetensors.folder import CONFIG, Folder, is_checkpoint
from glm_server.checkpoint.safetensors.headers import read_headers
from glm_server.hub.names import (
    CHECKPOINT_SUFFIXES,
    SAFETENSORS,
    HubName,
    holds,
    label_of,
    quants_among,
)

RETRY_SECONDS = (0.2, 1, 3, 10, 30)  # waits between retries; they start over whenever bytes arrive
_TIMEOUT = 60
_LONGEST_RANGE = 8 << 30  # the Hub's CDN refuses a plain GET of a file past 50 GB


@dataclass(frozen=True)
class RemoteFile:
    path: str
    size: int
    algorithm: str  # "sha256", or "git" for a small file's blob id
    digest: str


@dataclass(frozen=True)
class Repository:
    id: str
    revision: str
    files: dict[str, RemoteFile]

    @classmethod
    def open(cls, name: HubName) -> Repository:
        with _explained(name.repo):
            info = HfApi().model_info(
                name.repo, revision=name.revision, files_metadata=True, timeout=_TIMEOUT
            )
        files = {}
        for file in info.siblings or ():
            path = PurePosixPath(file.rfilename)
            if not path.is_absolute() and ".." not in path.parts:
                digest = ("sha256", file.lfs.sha256) if file.lfs else ("git", file.blob_id or "")
                files[file.rfilename] = RemoteFile(file.rfilename, file.size or 0, *digest)
        return cls(name.repo, str(info.sha), files)

    def quants(self) -> dict[str, list[str]]:
        """The files of each quant."""
        quants = {name: shard_names(first) for name, first in quants_among(self.files).items()}
        checkpoint = [p for p in self.files if "/" not in p and p.endswith(CHECKPOINT_SUFFIXES)]
        has_weights = any(path.endswith(".safetensors") for path in self.files)
        if has_weights and is_checkpoint(checkpoint) and (CONFIG in checkpoint or not quants):
            # An index may name shards in a subfolder, but beside others they are another model's.
            is_nested = not any(path.endswith(".safetensors") for path in checkpoint)
            nested = [path for path in self.files if is_nested and path.endswith(".safetensors")]
            quants[SAFETENSORS] = checkpoint + nested
        if not quants and not cut_files(self.files):
            raise Refusal(self.id, "holds no GGUF or safetensors model", "check the name")
        return quants

    def choose(self, wanted: str | None) -> str:
        names = list(self.quants())
        matches = [name for name in names if wanted is None or name.lower() == wanted.lower()]
        for file in () if matches else cut_files(self.files):
            if wanted is None or label_of(Path(file.whole).stem).lower() == wanted.lower():
                raise self._needs_joining(file)
        if len(matches) != 1:
            cause = f"has no quant {wanted}" if wanted else "holds several quants"
            names += [label_of(Path(file.whole).stem) for file in cut_files(self.files)]
            raise Refusal(self.id, cause, f"add one of these after a colon: {', '.join(names)}")
        return matches[0]

    def quant_at(self, path: str) -> str:
        """The quant that the file `path` belongs to, or that the folder `path` holds."""
        quants = self.quants()
        found = [name for name, files in quants.items() if holds(files, path)]
        for file in () if found else cut_files(self.files):
            if holds(file.parts, path):
                raise self._needs_joining(file)
        if len(found) != 1:
            cause = "holds several quants" if found else "is no model's file or folder"
            remedy = f"give {self.id}:QUANT, with one of these: {', '.join(found or quants)}"
            raise Refusal(f"{self.id}/{path}", cause, remedy)
        return found[0]

    def _needs_joining(self, file: CutFile) -> Refusal:
        fetching = shlex.join(["hf", "download", self.id, *file.parts, "--local-dir", "."])
        cause = f"is published in {len(file.parts)} parts, which must be joined"
        remedy = f"run this, and serve that file: {fetching} && {file.joining(Path())}"
        return Refusal(f"{self.id}/{file.whole}", cause, remedy)

    def files_of(self, quant: str) -> list[RemoteFile]:
        paths = self.quants()[quant]
        if missing := [path for path in paths if path not in self.files]:
            remedy = "choose another quant, or wait for its upload to finish"
            raise Refusal(f"{self.id}/{missing[0]}", "this shard is missing", remedy)
        return [self.files[path] for path in paths]

    def read_headers(self, quant: str) -> Headers:
        files = self.files_of(quant)
        with ThreadPoolExecutor(16) as pool:
            if quant == SAFETENSORS:
                sizes = {file.path: file.size for file in files}
                return read_headers(Folder(self.id, sizes, self._read), pool.map)
            return join_headers(list(pool.map(self._gguf_header, files)))

    def _gguf_header(self, file: RemoteFile) -> Header:
        name = f"{self.id}/{file.path}"
        return parse_header(name, file.size, lambda at, count: self._read(file.path, at, count))

    def _read(self, path: str, offset: int, count: int) -> bytes:
        return b"".join(self.stream(path, offset, offset + count))

    def stream(self, path: str, start: int, stop: int) -> Iterator[bytes]:
        """Yields bytes `start` to `stop`.

        It retries after a dropped connection or a busy server.
        """
        waits = iter(RETRY_SECONDS)
        with _explained(f"{self.id}/{path}"):
            while start < stop:
                try:
                    for block in self._request(path, start, min(stop, start + _LONGEST_RANGE)):
                        start, waits = start + len(block), iter(RETRY_SECONDS)
                        yield block
                except httpx.HTTPError as error:
                    if not _is_transient(error) or (wait := next(waits, None)) is None:
                        raise
                    time.sleep(wait)

    def _request(self, path: str, start: int, stop: int) -> Iterator[bytes]:
        url = hf_hub_url(self.id, path, revision=self.revision)
        ranged = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        headers = build_hf_headers(library_name="glm-server") | ranged
        with get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT) as reply:
            hf_raise_for_status(reply)
            position = start if reply.status_code == 206 else 0  # a proxy may ignore the range
            for block in reply.iter_bytes():
                if wanted := block[max(start - position, 0) : stop - position]:
                    yield wanted
                position += len(block)
                if position >= stop:
                    return
        raise httpx.ReadError("the reply ended early")


def _is_transient(error: Exception) -> bool:
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    return isinstance(error, httpx.TransportError)


@contextmanager
def _explained(subject: str) -> Iterator[None]:
    log_in = "set HF_TOKEN, or run `hf auth login`"
    try:
        yield
    except errors.GatedRepoError:
        remedy = f"accept its terms on its Hugging Face page, then {log_in}"
        raise Refusal(subject, "the repository is gated", remedy) from None
    except errors.RepositoryNotFoundError:
        cause = "no such path, and no public repository of this name"
        raise Refusal(subject, cause, f"check the name; for a private one, {log_in}") from None
    except errors.RevisionNotFoundError:
        remedy = "check what follows the @; @main is the newest"
        raise Refusal(subject, "no such revision", remedy) from None
    except errors.OfflineModeIsEnabled:
        raise Refusal(subject, "not downloaded yet", "unset HF_HUB_OFFLINE") from None
    except (httpx.HTTPError, errors.HFValidationError) as error:
        cause = f"the request to the Hub failed: {str(error).strip().partition(chr(10))[0]}"
        if _is_transient(error):
            raise TransientRefusal(
                subject, cause, "check the network, and run this again"
            ) from None
        raise Refusal(subject, cause, f"check the name; if it is right, {log_in}") from None
