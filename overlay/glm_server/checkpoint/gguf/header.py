"""Parses the header of one GGUF file.

`gguf.GGUFReader` needs most of a minute for GLM-5's vocabulary; this needs a fraction of a second.
"""

from __future__ import annotations

import itertools
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from glm_server.base.errors import Refusal
from glm_server.checkpoint.metadata import Strings
from glm_server.checkpoint.quant_types import (
    FIRST_IK_LLAMA_ID,
    QUANT_TYPES_BY_ID,
    UNSERVED_MAINLINE_TYPES,
    QuantType,
    round_up,
)
from glm_server.checkpoint.stamps import Stamp, stamp_of
from glm_server.checkpoint.tensors import DOWNLOAD_AGAIN, MAX_HEADER_BYTES, TensorInfo

MAX_STRING_BYTES = 64 << 20
MAX_ARRAY_ITEMS = 2 << 20  # of all arrays together
MAX_KEYS = MAX_TENSORS = 65_536
MAX_DIMENSIONS = MAX_NESTING = 4
MAX_ALIGNMENT = 1 << 20

_SCALARS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))  # type id: struct code
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Header:
    file: str
    metadata: dict[str, Any]
    tensors: tuple[TensorInfo, ...]


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            size, stamp = os.fstat(file.fileno()).st_size, stamp_of(file.fileno())
            return parse_header(
                str(path), size, lambda at, n: os.pread(file.fileno(), n, at), stamp
            )
    except OSError as error:
        raise Refusal(
            path, f"cannot be read: {error.strerror}", "check the path and its permissions"
        ) from None


def parse_header(
    file: str, size: int, read: Callable[[int, int], bytes], stamp: Stamp | None = None
) -> Header:
    """Parse a file of `size` bytes, of which `read(offset, count)` returns a range."""
    cursor = _Cursor(file, size, read)
    _check_signature(cursor)
    tensor_count = cursor.count("tensor count", MAX_TENSORS)
    metadata: dict[str, Any] = {}
    for _ in range(cursor.count("metadata key count", MAX_KEYS)):
        key = cursor.string()
        if key in metadata:
            raise cursor.corrupt(f"the key {key[:80]!r} appears twice")
        metadata[key] = cursor.value(cursor.scalar("I"))
    entries = [_tensor_entry(cursor) for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or not 0 < alignment <= MAX_ALIGNMENT:
        raise cursor.corrupt(f"general.alignment is not a number from 1 to {MAX_ALIGNMENT:,}")
    start = round_up(cursor.position, alignment)
    tensors = tuple(
        TensorInfo(name, shape, quant, file, start + offset, stamp)
        for name, shape, quant, offset in entries
    )
    _check_extents(cursor, tensors, alignment)
    return Header(file, metadata, tensors)


class _Cursor:
    def __init__(self, file: str, size: int, read: Callable[[int, int], bytes]) -> None:
        self.file, self.size, self._read = file, size, read
        self.data = bytearray()
        self.position = 0
        self._array_items = 0

    def corrupt(self, cause: str) -> Refusal:
        return Refusal(self.file, f"corrupt GGUF: {cause}", DOWNLOAD_AGAIN)

    def fetch_to(self, end: int) -> None:
        if end > MAX_HEADER_BYTES:
            raise self.corrupt(f"the header is past the limit of {MAX_HEADER_BYTES:,} bytes")
        while (have := len(self.data)) < end:
            # Doubling keeps a remote file to a few requests.
            want = min(self.size, max(end, 2 * have, 1 << 16)) - have
            more = self._read(have, want) if end <= self.size else b""
            if not more:
                cause = f"truncated: the file ends inside its header, at {self.size:,} bytes"
                raise Refusal(self.file, cause, DOWNLOAD_AGAIN)
            self.data += more

    def take(self, count: int) -> bytearray:
        start, self.position = self.position, self.position + count
        self.fetch_to(self.position)
        return self.data[start : self.position]

    def scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        value: int = self.scalar(code)
        if value > limit:
            raise self.corrupt(f"{what} {value:,} is past the limit of {limit:,}")
        return value

    def string(self) -> str:
        return self.take(self.count("string length", MAX_STRING_BYTES)).decode(errors="replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _SCALARS:
            return self.scalar(_SCALARS[kind])
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            return self._array(depth + 1)
        raise self.corrupt(f"unknown value type {kind}")

    def _array(self, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise self.corrupt(f"arrays nest past the limit of {MAX_NESTING}")
        kind = self.scalar("I")
        count = self.count("array length", MAX_KEYS if kind == _ARRAY else MAX_ARRAY_ITEMS)
        # A nested array costs far more to parse than a number, so it counts for more.
        self._array_items += count * (32 if kind == _ARRAY else 1)
        if self._array_items > MAX_ARRAY_ITEMS:
            raise self.corrupt(f"its arrays are past the limit of {MAX_ARRAY_ITEMS:,} items")
        if kind in _SCALARS:
            layout = f"<{count}{_SCALARS[kind]}"
            return struct.unpack(layout, self.take(struct.calcsize(layout)))
        if kind == _STRING:
            return self._strings(count)
        return tuple(self.value(kind, depth) for _ in range(count))

    def _strings(self, count: int) -> Strings:
        data, position, length_at = self.data, self.position, _LENGTH.unpack_from
        for _ in range(count):
            if position + 8 > len(data):
                self.fetch_to(position + 8)
            position += 8 + length_at(data, position)[0]
        return Strings(bytes(self.take(position - self.position)), count)


def _check_signature(cursor: _Cursor) -> None:
    cursor.fetch_to(min(cursor.size, 256))
    start = bytes(cursor.data[:256])
    if not start.startswith(b"GGUF"):
        raise Refusal(cursor.file, *_what_it_is_instead(start))
    cursor.take(4)
    version = cursor.scalar("I")
    if version not in (2, 3):
        found = "big-endian" if version in (2 << 24, 3 << 24) else f"version {version}"
        raise Refusal(
            cursor.file,
            f"a {found} GGUF; only little-endian versions 2 and 3 can be read",
            "download a current build of this model",
        )


def _what_it_is_instead(start: bytes) -> tuple[str, str]:
    if not start:
        return "the file is empty", DOWNLOAD_AGAIN
    if start.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the model", "run `git lfs pull` in that repository"
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        return (
            "a web page, not the model",
            "download the file itself (on Hugging Face, a /resolve/ link, not /blob/)",
        )
    return f"not a GGUF file: it starts with {start[:8]!r}", f"check the path, or {DOWNLOAD_AGAIN}"


def _tensor_entry(cursor: _Cursor) -> tuple[str, tuple[int, ...], QuantType, int]:
    name = cursor.take(cursor.count("tensor name length", 256)).decode(errors="replace")
    rank = cursor.count("dimension count", MAX_DIMENSIONS, "I")
    *dimensions, type_id, offset = struct.unpack(f"<{rank}QIQ", cursor.take(8 * rank + 12))
    quant = QUANT_TYPES_BY_ID.get(type_id)
    if quant is None:
        kind = f"{type_id}, which has no dequantization here"
        if type_id in UNSERVED_MAINLINE_TYPES:
            kind = f"{UNSERVED_MAINLINE_TYPES[type_id]}, which llama.cpp has and glm-server lacks"
        elif FIRST_IK_LLAMA_ID <= type_id < 512:
            kind = f"{type_id}, which only ik_llama.cpp can read"
        remedy = "use a quant without that type, such as UD-IQ2_XXS or UD-Q4_K_XL"
        raise Refusal(cursor.file, f"tensor {name} has type {kind}", remedy)
    if not dimensions or 0 in dimensions or dimensions[0] % quant.block_weights:
        raise cursor.corrupt(
            f"tensor {name} has the shape {dimensions}, not whole {quant.name} blocks"
        )
    return name, tuple(reversed(dimensions)), quant, offset


def _check_extents(cursor: _Cursor, tensors: tuple[TensorInfo, ...], alignment: int) -> None:
    ordered = sorted(tensors, key=lambda tensor: tensor.offset)
    for first, second in itertools.pairwise(ordered):
        if first.offset + first.bytes > second.offset:
            raise cursor.corrupt(f"tensors {first.name} and {second.name} overlap")
    for tensor in ordered:
        if tensor.offset % alignment:
            raise cursor.corrupt(f"tensor {tensor.name} is not aligned to {alignment} bytes")
    if ordered and (end := ordered[-1].offset + ordered[-1].bytes) > cursor.size:
        raise Refusal(
            cursor.file,
            f"truncated: it has {cursor.size:,} bytes and its tensors need {end:,}",
            f"resume the download, or {DOWNLOAD_AGAIN}",
        )
