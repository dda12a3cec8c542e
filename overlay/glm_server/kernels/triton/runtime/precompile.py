"""Compiles recorded launches exactly as Triton would on the card, on every core."""

from __future__ import annotations

import importlib
import multiprocessing
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from glm_server.kernels.triton.runtime.launch import KernelLaunch

Result = TypeVar("Result")
_MOST_WORKERS = 32


@dataclass(frozen=True)
class Variant:
    """One compiled form of a kernel. Unlike a launch it holds no tensors, so it can be pickled."""

    name: str
    capability: int
    module: str
    function: str
    source: tuple[Any, ...]  # ASTSource's signature, constants and attributes
    options: dict[str, Any]
    tile_tokens: int | None

    def compile(self) -> Any:
        kernel = getattr(importlib.import_module(self.module), self.function)
        target = GPUTarget("cuda", self.capability, 32)
        return triton.compile(ASTSource(kernel, *self.source), target=target, options=self.options)


def variants_of(launches: Iterable[KernelLaunch], capability: int) -> list[Variant]:
    """Triton's own code specializes the arguments: their alignment decides how wide loads are."""
    backend = make_backend(GPUTarget("cuda", capability, 32))
    # A real launch adds these, and they are part of the disk cache's key.
    added = {
        "debug": triton.knobs.runtime.debug,
        "instrumentation_mode": triton.knobs.compilation.instrumentation_mode,
    }
    variants = {}
    for launch in launches:
        kernel, keywords = launch.kernel, launch.options | added
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, keywords, *bind(*launch.args, **keywords))
        tile = launch.options.get("TILE")
        variants[f"{launch.name}{source}{options}"] = Variant(
            launch.name,
            capability,
            kernel.module,
            kernel.__name__,
            tuple(source),
            options.__dict__,
            tile.tokens if tile else None,
        )
    return list(variants.values())


def in_parallel(work: Callable[[Variant], Result], variants: list[Variant]) -> list[Result]:
    """Results also land in Triton's disk cache, where a later launch finds them."""
    workers = min(len(os.sched_getaffinity(0)), len(variants), _MOST_WORKERS)
    if workers <= 1:
        return [work(variant) for variant in variants]
    context = multiprocessing.get_context("forkserver")  # a fork would inherit CUDA's threads
    context.set_forkserver_preload(["glm_server.kernels.triton", "gguf"])
    with ProcessPoolExecutor(workers, context) as pool:
        return list(pool.map(work, variants))


def compile_ahead(launches: Iterable[KernelLaunch], capability: int) -> None:
    in_parallel(_compile, variants_of(launches, capability))


def _compile(variant: Variant) -> None:
    variant.compile()
