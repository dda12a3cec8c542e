"""Downloads one quant. huggingface_hub's own downloader neither resumes a run nor checks hashes."""

from __future__ import annotations

import hashlib
import os
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

from glm_server.base.errors import Refusal
from glm_server.hub.names import HubName
from glm_server.hub.repository import RemoteFile, Repository
from glm_server.hub.store import Record, find_record, locked
from glm_server.planning.sizes import format_bytes

_CONNECTIONS = 6
_ELSEWHERE = "or set GLM_SERVER_MODELS to a folder on another disk"


def download(repository: Repository, quant: str, advance: Callable[[int], None]) -> Record:
    """`advance` gets each count of bytes downloaded or found on disk, from any thread."""
    files = repository.files_of(quant)
    record = Record(repository.id, quant, repository.revision, {f.path: f.digest for f in files})
    try:
        record.folder.mkdir(parents=True, exist_ok=True)
        with locked(repository.id):
            earlier = find_record(HubName(repository.id, quant))
            if earlier:
                _link_unchanged(earlier, record)
            _check_space(record.folder, files)
            # Keep the record of a complete earlier revision until this one is complete, so that
            # there is always one to serve.
            if not (earlier and earlier.is_complete):
                record.save()
            _fetch_all(repository, files, record.folder, advance)
            record.save()
    except OSError as error:
        cause = f"cannot be written: {error.strerror}"
        raise Refusal(
            record.folder, cause, f"check the disk and pull again, {_ELSEWHERE}"
        ) from None
    return record


def _link_unchanged(earlier: Record, record: Record) -> None:
    for path, digest in record.files.items():
        old, new = earlier.folder / path, record.folder / path
        if earlier.files.get(path) == digest and old.is_file() and not new.exists():
            new.parent.mkdir(parents=True, exist_ok=True)
            new.hardlink_to(old)


def _partial(target: Path) -> Path:
    return target.with_name(f"{target.name}.part")


def _check_space(folder: Path, files: list[RemoteFile]) -> None:
    def present(target: Path) -> int:
        return sum(path.stat().st_size for path in (target, _partial(target)) if path.is_file())

    needed = sum(max(file.size - present(folder / file.path), 0) for file in files)
    if needed > (free := shutil.disk_usage(folder).free):
        cause = f"the download needs {format_bytes(needed)}, and {format_bytes(free)} is free"
        raise Refusal(folder, cause, f"free some space, {_ELSEWHERE}")


def _fetch_all(
    repository: Repository, files: list[RemoteFile], folder: Path, advance: Callable[[int], None]
) -> None:
    stopping = threading.Event()

    def advance_or_stop(count: int) -> None:
        if stopping.is_set():
            raise InterruptedError
        advance(count)

    pool = ThreadPoolExecutor(_CONNECTIONS)
    try:
        jobs = [pool.submit(_fetch, repository, f, folder / f.path, advance_or_stop) for f in files]
        for job in wait(jobs, return_when=FIRST_EXCEPTION).done:
            job.result()
    finally:
        stopping.set()
        pool.shutdown(cancel_futures=True)


def _fetch(
    repository: Repository, file: RemoteFile, target: Path, advance: Callable[[int], None]
) -> None:
    if target.is_file():
        if target.stat().st_size != file.size:
            raise Refusal(target, "was changed after its download", "move it away, and pull again")
        advance(file.size)
        return
    is_blob = file.algorithm == "git"
    digest = hashlib.sha1(b"blob %d\0" % file.size) if is_blob else hashlib.sha256()
    target.parent.mkdir(parents=True, exist_ok=True)
    with _partial(target).open("a+b") as partial:
        partial.seek(0)
        while block := partial.read(8 << 20):
            digest.update(block)
            advance(len(block))
        for block in repository.stream(file.path, partial.tell(), file.size):
            partial.write(block)
            digest.update(block)
            advance(len(block))
        partial.flush()
        os.fsync(partial.fileno())
    if digest.hexdigest() != file.digest:
        _partial(target).unlink()
        cause = "its hash differs from the one that the Hub states, so it was discarded"
        raise Refusal(f"{repository.id}/{file.path}", cause, "pull again; the other files are kept")
    _partial(target).rename(target)
