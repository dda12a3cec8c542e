"""flashinfer's PCIe all-reduce, with NCCL's stand-in for its compiled kernels."""

import os
import sys
from types import SimpleNamespace

from torch import distributed

from tests.simulator.cuda.library import note


def install(workspaces):
    from flashinfer.autotuner import autotuner

    workspaces.gen_pcie_ipc_comm_module = lambda: SimpleNamespace(build_and_load=_Kernels)
    # It would open the real runtime by its path.
    own_runtime = os.environ["SGLANG_NCCL_SO_PATH"]
    sys.modules["flashinfer.comm.cuda_ipc"].find_loaded_library = lambda _: own_runtime
    autotuner.delay_kernel = lambda _: None
    # Every tactic is the same here, so a few will do.
    tuning = sys.modules["flashinfer.comm.pcie_ipc_tuning"]
    stock = tuning.candidate_tactics
    tuning.candidate_tactics = lambda *args, **options: stock(*args, **options)[:1]


class _Kernels:
    def pcie_ipc_memop_supported(self):
        return False

    def pcie_ipc_set_memop_enabled(self, _handle, _enabled):
        raise NotImplementedError

    def pcie_ipc_workspace_size(self, ranks, most_values, value_bytes, _blocks):
        return 2 * ranks * most_values * value_bytes

    def pcie_ipc_init(self, pointers, _rank, most_values, _value_bytes, _blocks):
        assert len(pointers) == distributed.get_world_size(), "only the whole world is simulated"
        self._most_values, self._shapes = most_values, set()
        return 1

    def pcie_ipc_dispose(self, _handle):
        pass

    def pcie_ipc_all_reduce(self, _handle, values, out, *_):
        assert values.is_contiguous() and values.numel() <= self._most_values
        if values.shape not in self._shapes:
            self._shapes.add(values.shape)
            note("pcie all-reduce", str(len(values)))
        distributed.all_reduce(out.copy_(values))
