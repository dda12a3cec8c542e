"""A probe that makes a CPU server replay its steps, as it does from CUDA graphs."""

import copy
import functools
import json
import os
from pathlib import Path
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

CAPTURED_SIZES = (1, 2, 4, 8)
_READS_VALUES = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}


def _note(name, facts):
    Path(os.environ["PROBE_FOLDER"], name).write_text(json.dumps(facts))


class _NoHostReads(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert getattr(func, "__name__", "") not in _READS_VALUES, f"{func} in a graph"
        return func(*args, **kwargs or {})


class Graph(TorchDispatchMode):
    """As a CUDA graph: it replays kernels on the very tensors of its capture, and no Python."""

    capturing = None

    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        is_plain_index = func is torch.ops.aten.index.Tensor and all(
            i is None or i.dtype != torch.bool for i in args[1]
        )
        assert not tags or is_plain_index, f"{func} needs the host"
        return self.record(func, args, kwargs or {})

    def record(self, func, args, kwargs):
        result = func(*args, **kwargs)
        if not getattr(func, "is_view", False):
            self.kernels.append((func, args, kwargs, result))
        return result

    def capture(self, run):
        Graph.capturing = self
        with _NoHostReads(), self:
            result = run()
        Graph.capturing = None
        return result

    def replay(self):
        for func, args, kwargs, result in self.kernels:
            for old, new in zip(
                tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True
            ):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)
                elif isinstance(new, torch.ScriptObject):  # a collective, which gloo only starts
                    new.wait()


def _as_one_kernel(op):
    # tests/kernels shows that the Triton form of each op never waits for the host.
    def recorded(*args):
        if Graph.capturing is None:
            return op(*args)
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return Graph.capturing.record(op, args, {})

    return recorded


def decode_graphs():
    """Runs steps as sglang's graph runners do: captured on padding, then replayed."""
    from glm_server.engine.adapter import ServedDecoder, ServedDraft
    from glm_server.kernels import reference
    from glm_server.kernels.ops import Ops

    for name in (name for name in vars(Ops) if not name.startswith("_")):
        setattr(reference, name, _as_one_kernel(getattr(reference, name)))
    ServedDecoder.forward = _replayed(ServedDecoder.forward, "replays")
    ServedDraft.forward = _replayed(ServedDraft.forward, "draft-replays")


def _inputs(batch):
    """What a runner keeps in static buffers, as (owner, field)."""
    names = ("input_ids", "positions", "out_cache_loc", "req_pool_indices", "seq_lens")
    is_draft = batch.spec_info is not None and not batch.forward_mode.is_target_verify()
    return [(batch, name) for name in names] + [(batch.spec_info, "hidden_states")] * is_draft


def _replayed(eager, note):
    from sglang.srt.model_executor.forward_context import get_attn_backend
    from sglang.srt.model_executor.runner_utils import capture_mode

    graphs, replays = {}, []

    def capture(model, batch, size):
        static = copy.copy(batch)
        static.spec_info = copy.copy(batch.spec_info)
        static.batch_size, static.seq_lens_cpu = size, torch.ones(size, dtype=torch.int64)
        for owner, name in _inputs(static):
            value = getattr(owner, name)
            rows = size * len(value) // batch.batch_size
            setattr(owner, name, value.new_zeros(rows, *value.shape[1:]))

        def run():
            get_attn_backend().init_forward_metadata_in_graph(static)
            # sglang's own part is left out: the CPU forms of its ops read values.
            with mock.patch.object(
                model.logits_processor, "forward", lambda _, hidden, *__: hidden
            ):
                return eager(model, static.input_ids, static.positions, static)

        get_attn_backend().init_forward_metadata_out_graph(static, in_capture=True)
        capture_mode.is_capture_mode, graph = True, Graph()
        output = graph.capture(run)
        capture_mode.is_capture_mode = False
        return graph, static, output

    @functools.wraps(eager)
    def forward(model, input_ids, positions, batch, **rest):
        mode = batch.forward_mode
        if not (mode.is_decode() or mode.is_target_verify() or mode.is_draft_extend_v2()):
            return eager(model, input_ids, positions, batch, **rest)
        size = min(size for size in CAPTURED_SIZES if size >= batch.batch_size)
        if (mode, size) not in graphs:
            graphs[mode, size] = capture(model, batch, size)
        graph, static, output = graphs[mode, size]
        for buffer, field in zip(_inputs(static), _inputs(batch), strict=True):
            getattr(*buffer).zero_()[: len(getattr(*field))] = getattr(*field)
        get_attn_backend().init_forward_metadata_out_graph(static)
        graph.replay()
        replays.append([mode.name, batch.batch_size, size])
        _note(note, replays)
        hidden = output[: len(input_ids)].clone()
        return model.logits_processor(input_ids, hidden, model.lm_head, batch)

    return forward
