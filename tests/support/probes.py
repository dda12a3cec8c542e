"""An sglang plugin for test servers: a tripwire, a memory count, and deliberate faults."""

import json
import os
import socket
import subprocess
from pathlib import Path

import gguf
import torch


def install():
    gguf.GGUFReader = lambda *_, **__: os.abort()  # it takes a minute on a real header
    _record_memory()
    _record_allocator()
    for name in os.environ["PROBES"].split():
        globals()[name]()


def _before(owner, name, change):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments: original(*change(*arguments)))


def bytes_under(*roots):
    """Of every tensor that can be reached from these objects, each storage once."""
    storages, seen, queue = {}, set(), list(roots)
    while queue:
        if id(item := queue.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            storages[item.untyped_storage()._cdata] = item.untyped_storage().nbytes()
        elif isinstance(item, list | tuple | dict):
            queue += item.values() if isinstance(item, dict) else item
        elif type(item).__name__ == "Layer":  # the plan counts its rope table as workspace
            queue += item.attention, item.indexer, item.feed_forward
        elif (
            type(item).__module__.startswith(("glm_server.model", "glm_server.kernels"))
            or type(item).__name__ in ("IndexKeyCache", "_UnscaledKeys")
            or (isinstance(item, torch.nn.Module) and not hasattr(item, "cos_sin_cache"))
        ):
            queue.append(vars(item))
    return sum(storages.values())


def _record_memory():
    from glm_server.engine.model.attention import SparseMlaBackend

    runners = {}  # a draft has a runner of its own

    def record(backend, runner, *rest):
        runners[id(runner)] = runner
        held = {
            "weights": bytes_under(*(each.model for each in runners.values())),
            "cache": bytes_under(*(vars(each.token_to_kv_pool) for each in runners.values())),
            "tokens": runner.token_to_kv_pool.size,
        }
        Path(os.environ["PROBE_FOLDER"], f"held-{os.getpid()}.json").write_text(json.dumps(held))
        return backend, runner, *rest

    _before(SparseMlaBackend, "__init__", record)


def _record_allocator():
    """What torch holds on a card, once the model and then its draft have loaded."""
    from glm_server.model.loading import Loader

    read, loaded = Loader._read, []

    def read_and_record(loader, placements):
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        weights = read(loader, placements)
        loaded.append(torch.cuda.memory_reserved() - before)
        path = Path(os.environ["PROBE_FOLDER"], f"loaded-{os.getpid()}.json")
        path.write_text(json.dumps({"reserved": sum(loaded)}))
        return weights

    Loader._read = read_and_record


def drawn_choices():
    """Lets a test give the model and the oracle the same keys and experts; see `bf16`."""
    from sglang.srt.model_executor.model_runner import ModelRunner

    from glm_server.engine.model.attention import SparseMlaBackend
    from tests.support.forcing import SWITCH, DrawnChoices, force

    force(choices := DrawnChoices(Path(os.environ["PROBE_FOLDER"], SWITCH)))
    forward = ModelRunner.forward

    def at_the_start(backend, runner, *rest):  # graphs are captured before any `forward`
        choices.read_switch(runner.device)
        return backend, runner, *rest

    def at_each_step(runner, *arguments, **options):
        choices.read_switch(runner.device)
        return forward(runner, *arguments, **options)

    _before(SparseMlaBackend, "__init__", at_the_start)
    ModelRunner.forward = at_each_step


def dense_attention():
    from glm_server.kernels import reference

    _before(reference, "select_keys", lambda *arguments: (*arguments[:-1], 512))


def half_split_indexer_rope():
    from glm_server.kernels import reference

    # Interleaved rope on channels in this order is half-split rope.
    order = torch.cat([torch.arange(64).view(2, 32).T.flatten(), torch.arange(64, 128)])

    def keys(cache, slots, values, weight, bias, *rest):
        return cache, slots, values[..., order], weight[order], bias[order], *rest

    _before(reference, "store_index_keys", keys)
    _before(reference, "select_keys", lambda queries, *rest: (queries[..., order], *rest))


def same_slice_on_every_rank():
    from glm_server.planning.placement import _Cutter

    _before(_Cutter, "columns", lambda cutter, name, own: (cutter, name, range(len(own))))


def index_keys_stay_behind():
    from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost

    DSAIndexerPoolHost.load_to_device_per_layer = lambda *_, **__: None


def nan_after_a_token():
    """The logits of a request are NaN once it has been fed the token NAN_TOKEN."""
    from glm_server.model.decoder import VocabularyShard

    embed, token = VocabularyShard.embed, int(os.environ["NAN_TOKEN"])
    VocabularyShard.embed = lambda it, ids: embed(it, ids).where(ids[:, None] != token, torch.nan)


def changes_the_file():
    """In a worker, once it has read the header. CHANGE is a shell command."""
    from glm_server.model.loading import Loader

    _before(Loader, "_read", lambda *it: (subprocess.run(os.environ["CHANGE"], shell=True), it)[1])


def never_admits():
    from sglang.srt.managers.schedule_policy import AddReqResult, PrefillAdder

    add = PrefillAdder.add_one_req
    PrefillAdder.add_one_req = lambda adder, request, *rest, **options: (
        AddReqResult.NO_TOKEN
        if len(request.origin_input_ids) == 77
        else add(adder, request, *rest, **options)
    )


def takes_the_port():
    global _taken
    _taken = socket.create_server(("127.0.0.1", int(os.environ["PORT"])))


def scripted():
    from tests.support.script import install

    install()
