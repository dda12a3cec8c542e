"""Runs inside a test's server, as an sglang plugin: tripwires and deliberate faults."""

import os
from types import SimpleNamespace

import gguf
import torch


def install():
    gguf.GGUFReader = lambda *_, **__: os.abort()  # it takes a minute on a real header
    for name in os.environ["PROBES"].split():
        globals()[name]()


def _before(owner, name, change):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments: original(*change(*arguments)))


def dense_attention():
    from glm_server.engine.attention import SparseMlaBackend

    _before(SparseMlaBackend, "select_keys", lambda *arguments: (*arguments[:-1], 512))


def half_split_indexer_rope():
    from glm_server.engine.attention import SparseMlaBackend

    # Interleaved rope on channels in this order is half-split rope.
    order = torch.cat([torch.arange(64).view(2, 32).T.flatten(), torch.arange(64, 128)])

    def keys(backend, layer, batch, values, norm, *rest):
        shuffled = SimpleNamespace(weight=norm.weight[order], bias=norm.bias[order])
        return backend, layer, batch, values[..., order], shuffled, *rest

    _before(SparseMlaBackend, "store_index_keys", keys)
    _before(SparseMlaBackend, "select_keys", lambda b, n, q, *rest: (b, n, q[..., order], *rest))


def same_slice_on_every_rank():
    from glm_server.planning.placement import _Cutter

    def columns(cutter, name):
        return _Cutter(cutter.model, cutter.tp, 0, cutter.block, cutter.module), name

    _before(_Cutter, "columns", columns)
