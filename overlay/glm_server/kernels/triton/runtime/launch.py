"""The one way that a kernel is launched, so that launches can be recorded and compiled offline."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from glm_server.base.environment import LAUNCH_OVERLAP_VARIABLE, is_on


@dataclass(frozen=True)
class Target:
    """What a choice of tiles depends on."""

    name: str
    capability: int  # 120 for SM120
    multiprocessors: int

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def prefetches(self) -> bool:
        return self.capability >= 90

    @property
    def overlaps_launches(self) -> bool:
        return self.capability >= 90 and _OVERLAP_IS_ON


_OVERLAP_IS_ON = is_on(LAUNCH_OVERLAP_VARIABLE, default=True)
_FOR_META_TENSORS = Target("meta", 120, 188)  # nothing is launched, so any card will do
_TYPES = {
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
}


@dataclass(frozen=True)
class KernelLaunch:
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def name(self) -> str:
        """The kernel, and all that tells one compiled variant of it from another."""
        constants = [
            f"{value}" if hasattr(value, "__dataclass_fields__") else f"{key.lower()}={value}"
            for key, value in self.options.items()
            if key.isupper() and key != "OVERLAP" and value is not None
        ]
        types = [
            _TYPES[arg.dtype] if isinstance(arg, torch.Tensor) else "-"
            for arg in self.args
            if arg is None or isinstance(arg, torch.Tensor)
        ]
        kernel = self.kernel.__name__.removesuffix("_kernel")
        return " ".join([kernel, *constants, f"({','.join(types)})"])


_recording: ContextVar[tuple[Target, list[KernelLaunch]] | None] = ContextVar(
    "recording", default=None
)


@contextmanager
def recording(target: Target) -> Iterator[list[KernelLaunch]]:
    """Collect the launches that `target` would get, and run none. Meta tensors will do."""
    launches: list[KernelLaunch] = []
    token = _recording.set((target, launches))
    try:
        yield launches
    finally:
        _recording.reset(token)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    if 0 in grid:
        return
    if "OVERLAP" in kernel.arg_names:
        overlaps = target_of(args[0].device).overlaps_launches
        options |= {"OVERLAP": overlaps, "launch_pdl": overlaps}
    if active := _recording.get():
        active[1].append(KernelLaunch(kernel, grid, tuple(map(_without_storage, args)), options))
    elif not args[0].is_meta:
        kernel[grid](*args, **options)


def _without_storage(argument: Any) -> Any:
    """A tensor's type and alignment without its memory, which a record must not keep alive."""
    if not isinstance(argument, torch.Tensor) or argument.is_meta:
        return argument
    return torch.empty(16, dtype=argument.dtype, device="meta")[argument.data_ptr() % 16 > 0 :]


def target_of(device: torch.device) -> Target:
    if active := _recording.get():
        return active[0]
    if device.type == "meta":
        return _FOR_META_TENSORS
    if device.type != "cuda":
        raise RuntimeError(f"the Triton kernels run only on a GPU, not on {device}")
    return _card(device)


@functools.cache
def _card(device: torch.device) -> Target:
    card = torch.cuda.get_device_properties(device)
    return Target(card.name, card.major * 10 + card.minor, card.multi_processor_count)


def require_bf16(activations: torch.Tensor) -> None:
    if activations.dtype != torch.bfloat16:
        raise ValueError(f"the Triton kernels take bf16 activations, not {activations.dtype}")


def contiguous_rows(values: torch.Tensor) -> torch.Tensor:
    """`values`, copied only if its last axis is strided."""
    return values if values.stride(-1) == 1 else values.contiguous()
