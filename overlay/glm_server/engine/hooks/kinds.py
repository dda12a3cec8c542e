"""The two ways to hook a function of sglang's. Both raise an error if their target is gone."""

from __future__ import annotations

import importlib
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType


@dataclass(frozen=True)
class Around:
    """Wraps `target`, in every module that imported it.

    `function` is called as `function(original, *args, **options)`. For a method, `args` starts with
    the instance.
    """

    target: str
    function: Callable[..., Any]

    def install(self) -> None:
        HookRegistry.register(self.target, self.function, HookType.AROUND)
        HookRegistry.apply_hooks()
        if self.target not in HookRegistry._patched:
            raise RuntimeError(f"sglang could not hook {self.target}")


@dataclass(frozen=True)
class Instead:
    """Replaces `target` with `function`, in that one module only.

    Use it where `Around` has nothing to wrap, since on a CPU sglang leaves some names None or
    undefined, or where other modules must keep the original. With `is_given_original`, `function`
    is called as for `Around`.
    """

    target: str
    function: Callable[..., Any]
    is_given_original: bool = False

    def install(self) -> None:
        path, _, name = self.target.rpartition(".")
        module, function = importlib.import_module(path), self.function
        if not re.search(rf"\b{name}\b", inspect.getsource(module)):
            raise RuntimeError(f"sglang no longer uses {self.target}")
        if self.is_given_original:
            function = partial(function, getattr(module, name))
        setattr(module, name, function)
