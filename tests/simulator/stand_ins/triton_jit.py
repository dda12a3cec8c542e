"""Triton binds and specializes each launch as for SM120.

Our kernels are then compiled, and their PTX is executed. sglang's run in Triton's interpreter.
"""

import contextlib
import threading
from dataclasses import replace
from types import SimpleNamespace

import triton.language as tl
from triton.backends.driver import GPUDriver
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from tests.simulator.cuda.launches import launch, on_host, require_reachable
from tests.simulator.cuda.library import note
from tests.simulator.options import KERNELS
from tests.simulator.ptx.kernel import SHARED_BYTES, PtxKernel
from tests.simulator.stand_ins import hollow

_MOST_PROGRAMS = 2**31 - 1, 65535, 65535
_stock_compile = JITFunction._do_compile
_thread = threading.local()


def install(triton):
    CudaDriver.__init__ = _start_driver
    JITFunction._do_compile = _compile
    JITFunction.__call__ = _call_inside_kernel
    if KERNELS != "compiled":
        triton.compile = lambda *_, **__: None  # compiling ahead would be in vain
    # The views are the card's memory already.
    interpreter.GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


@contextlib.contextmanager
def only_checking():
    """Launches are bound and checked, and leave their outputs unwritten. Yields their names."""
    _thread.checked = []
    try:
        yield _thread.checked
    finally:
        _thread.checked = None


def _start_driver(driver):
    GPUDriver.__init__(driver)
    facts = {"max_shared_mem": SHARED_BYTES, "multiprocessor_count": 188, "warpSize": 32}
    driver.utils = SimpleNamespace(get_device_properties=lambda _: facts | {"max_num_regs": 65536})


def _compile(function, key, signature, device, *rest):
    note("compile", f"{function.module}.{function.__name__} {key}")
    if KERNELS == "compiled" and not function.module.startswith(("sglang", "flashinfer")):
        try:
            kernel = PtxKernel(_stock_compile(function, key, signature, device, *rest))
        finally:
            function.device_caches[device][0].pop(key, None)
    else:
        kernel = _InterpretedKernel(function.fn)
    function.device_caches[device][0][key] = launcher = _Launcher(kernel)
    return launcher


class _Launcher:
    """What Triton's JIT needs of a compiled kernel."""

    function = packed_metadata = None

    def __init__(self, kernel):
        self._kernel = kernel

    def launch_metadata(self, *_):
        return None

    def run(self, x, y, z, _stream, _function, _packed, _metadata, _enter, _exit, *arguments):
        name, grid = self._kernel.name, (x, y, z)
        require_reachable(name, arguments)
        if any(size > most for size, most in zip(grid, _MOST_PROGRAMS, strict=True)):
            raise RuntimeError(f"Triton Error [CUDA]: invalid argument ({name} on {grid})")
        if getattr(_thread, "checked", None) is not None:
            _thread.checked.append(name)
        elif x * y * z:
            self._kernel.launch(grid, arguments)


class _InterpretedKernel:
    def __init__(self, function):
        self.name, self._function = function.__name__, interpreter.InterpretedFunction(function)

    def launch(self, grid, arguments):
        if hollow.skips((), arguments):
            return
        executor = interpreter.GridExecutor(
            self._function.rewrite(), self._function.arg_names, grid
        )
        views = on_host(arguments)

        def kernel():
            with _without_ordering_hints():
                executor(*views)

        launch(kernel, self.name)


@contextlib.contextmanager
def _without_ordering_hints():
    """They are inline assembly, which the interpreter refuses."""
    cuda = tl.extra.cuda
    stock = cuda.gdc_wait, cuda.gdc_launch_dependents
    cuda.gdc_wait = cuda.gdc_launch_dependents = lambda: None
    try:
        yield
    finally:
        cuda.gdc_wait, cuda.gdc_launch_dependents = stock


def _call_inside_kernel(function, *args, **kwargs):
    """Only an interpreted kernel calls a jitted helper from Python."""
    if not hasattr(function, "_interpreted"):
        function._interpreted = interpreter.InterpretedFunction(function.fn).rewrite()
    scope = interpreter._patch_lang(function.fn) if function.module.startswith("triton.") else None
    try:
        return function._interpreted(*args, **kwargs)
    finally:
        if scope:
            scope.restore()
