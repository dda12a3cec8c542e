"""Puts each stand-in in place when the module that needs it is imported, in every process."""

import importlib
import importlib.util
import sys

# Each module, and the function in tests/simulator/stand_ins that is called with it.
_STAND_INS = {
    "torch": "aten.install",
    "torch._inductor.compile_fx": "aten.refuse_inductor",
    "triton": "triton_jit.install",
    "glm_server.kernels.triton": "own_ops.install",
    "glm_server.diagnostics.selftest.kernel_cases": "self_check.shrink",
    "glm_server.model.disk_reader": "hollow.install",
    "sglang.srt.entrypoints.engine": "forking.install",
    "sglang.kernels.jit.utils": "sglang_kernels.install_jit",
    "sgl_kernel": "sglang_kernels.install_prebuilt",
    "flashinfer.sampling": "sampling.install",
    "flashinfer.comm.pcie_ipc_ar": "pcie_all_reduce.install",
}


class _AfterImport:
    def __init__(self):
        self._finding = set()

    def find_spec(self, name, path, target=None):
        if name not in _STAND_INS or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_install(module):
                execute(module)
                importlib.import_module("torch")  # first, or its stand-in would import in a circle
                own, _, function = _STAND_INS[name].partition(".")
                stand_in = importlib.import_module(f"tests.simulator.stand_ins.{own}")
                getattr(stand_in, function)(module)

            spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, _AfterImport())
