"""Which implementation of the kernels this process runs."""

from __future__ import annotations

import functools
from typing import Literal

import torch

from glm_server.kernels.ops import Ops, load_ops
from glm_server.serving.settings import engine_settings


def kernels_kind() -> Literal["triton", "torch"]:
    choice = engine_settings().kernels
    on_gpu = choice == "auto" and torch.cuda.is_available()
    return "triton" if on_gpu or choice == "triton" else "torch"


@functools.cache
def ops() -> Ops:
    return load_ops(kernels_kind())
