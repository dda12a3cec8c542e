"""Which implementation of the kernels this process runs."""

from __future__ import annotations

import functools
import os
from typing import Literal

import torch

from glm_server.errors import Refusal
from glm_server.kernels.ops import Ops, load_ops
from glm_server.settings import KERNELS_VARIABLE


def kernels_kind() -> Literal["triton", "torch"]:
    choice = os.environ.get(KERNELS_VARIABLE, "auto")
    if choice not in ("auto", "triton", "torch"):
        raise Refusal(KERNELS_VARIABLE, f"is {choice!r}", "set it to auto, triton or torch")
    on_gpu = choice == "auto" and torch.cuda.is_available()
    return "triton" if on_gpu or choice == "triton" else "torch"


@functools.cache
def ops() -> Ops:
    return load_ops(kernels_kind())
