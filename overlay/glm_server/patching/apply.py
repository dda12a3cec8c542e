"""Applies, checks and reverts the patch set in the installed sglang."""

from __future__ import annotations

import os
import shutil
from importlib import metadata
from pathlib import Path

from glm_server.base.errors import Refusal
from glm_server.base.installation import how_to_repair
from glm_server.base.locks import locked_folder
from glm_server.patching.diffs import Hunk, shipped_hunks
from glm_server.patching.pins import PINS, check_pins


def missing_patches() -> list[str]:
    root = _site_packages()
    hunks = shipped_hunks()
    return sorted({h.patch for h in hunks if not _is_applied(h, _read(root / h.file))})


def require_patches() -> None:
    if missing := missing_patches():
        cause = f"lacks the patches {', '.join(missing)}"
        raise Refusal("sglang", cause, "run `glm-server patch apply`")


def set_patched(wanted: bool) -> list[Path]:
    """Apply or revert every patch. Returns the files that changed."""
    root = _site_packages()
    with locked_folder(root):
        texts: dict[Path, str] = {}
        for hunk in shipped_hunks():
            path = root / hunk.file
            text = texts.get(path) or _read(path)
            if _is_applied(hunk, text) != wanted:
                old, new = (
                    (hunk.original, hunk.patched) if wanted else (hunk.patched, hunk.original)
                )
                texts[path] = text.replace(old, new)
        _replace_files(texts)
    return list(texts)


def _site_packages() -> Path:
    check_pins()
    return Path(str(metadata.distribution("sglang").locate_file("")))


def _reinstall(subject: object, cause: str) -> Refusal:
    command = f"pip install --force-reinstall --no-deps sglang=={PINS['sglang']}"
    return Refusal(subject, cause, f"{how_to_repair()}, or run `{command}`")


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except OSError as error:
        raise _reinstall(path, f"cannot be read: {error.strerror}") from None


def _is_applied(hunk: Hunk, text: str) -> bool:
    if text.count(hunk.patched) == 1:
        return True
    if text.count(hunk.original) == 1:
        return False
    raise _reinstall(hunk.file, f"was edited where the patch {hunk.patch} goes")


def _replace_files(texts: dict[Path, str]) -> None:
    # Write new files and rename them into place, because uv hard-links installed files to its
    # cache. If that is interrupted, no file is half written, the server refuses to start, and
    # another run finishes the job.
    staged = {path: path.with_name(f".{path.name}.glm-server") for path in texts}
    try:
        for path, text in texts.items():
            with staged[path].open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(path, staged[path])
        for path in texts:
            staged[path].replace(path)
    except OSError as error:
        for leftover in filter(Path.is_file, staged.values()):
            leftover.unlink()
        remedy = "run `glm-server patch apply` as the environment's owner, on a disk with room"
        raise Refusal(path, f"cannot be replaced: {error.strerror}", remedy) from None
