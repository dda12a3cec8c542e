"""A GLM-5 safetensors checkpoint, checked as a whole and described as a GGUF would be."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from glm_server.base.errors import Refusal
from glm_server.checkpoint.model import Checkpoint, IndexSharing
from glm_server.checkpoint.quant_types import QUANT_TYPES
from glm_server.checkpoint.safetensors.folder import CONFIG
from glm_server.checkpoint.safetensors.headers import SafetensorsSet
from glm_server.checkpoint.safetensors.modules import WEIGHT_PARTS, Described, describe
from glm_server.checkpoint.safetensors.names import BIASES, layer_of, name_in_file, translate
from glm_server.checkpoint.safetensors.unsupported import kind_of, unsupported
from glm_server.checkpoint.safetensors.vocabulary import FolderVocabulary
from glm_server.checkpoint.tensor_table import (
    FOR_QUANTIZED_ACTIVATIONS,
    TensorCheck,
    unknown_tensor,
)
from glm_server.checkpoint.tensors import DOWNLOAD_AGAIN, StoredTensor, TensorInfo

_UNUSED = {
    **dict.fromkeys(("input_scale", "input_global_scale"), FOR_QUANTIZED_ACTIVATIONS),
    **dict.fromkeys(("k_scale", "v_scale"), "our fp8 cache has a scale for each token instead"),
    "weight_shape": "they only repeat a shape",
    "inv_freq": "the rope's angles follow from the config",
}
Modules = dict[str, dict[str, StoredTensor]]  # each module's tensors, by their suffix


def check_safetensors(headers: SafetensorsSet) -> Checkpoint:
    folder, config, skipped = headers.folder, headers.config, {}
    modules: Modules = defaultdict(dict)
    for name, tensor in headers.tensors.items():
        module, _, suffix = name.rpartition(".")
        if suffix in _UNUSED:
            skipped[name] = _UNUSED[suffix]
        else:
            modules[module][suffix] = tensor
    draft = {
        it: modules.pop(it) for it in list(modules) if layer_of(it) == config.num_hidden_layers
    }
    if draft:  # some quantizers keep the block, and drop the key
        config = replace(config, num_nextn_predict_layers=config.num_nextn_predict_layers or 1)
    tensors, fault = _tensors(modules, config.n_routed_experts), None
    try:
        tensors |= _tensors(draft, config.n_routed_experts)
    except Refusal as refusal:
        fault = Refusal(refusal.subject, f"in the NextN block, {refusal.cause}", "leave out --mtp")
    if config.tie_word_embeddings and "output.weight" in tensors:
        del tensors["output.weight"]
        tensors.pop("output.scale", None)
        skipped["lm_head.weight"] = "the head is tied to the embedding"
    check = TensorCheck(folder.name, tensors, config, "download the model again", name_in_file)
    return Checkpoint(
        path=folder.path_of(CONFIG),
        files=headers.files,
        config=config,
        sharing=IndexSharing(config.indexer_types, CONFIG),
        tensors=tensors,
        skipped=check.skipped() | skipped,
        vocabulary=FolderVocabulary(folder, headers.stated, config.vocab_size),
        nextn_fault=fault or check.nextn_fault(),
    )


def _tensors(modules: Modules, experts: int) -> dict[str, TensorInfo]:
    # First, or the parts of another format that look like ours would be reported as incomplete.
    for suffix, tensor in {
        it: own for parts in modules.values() for it, own in parts.items()
    }.items():
        if kind := kind_of(suffix):
            raise unsupported(tensor.file, kind)
    found: dict[str, dict[int | None, Described]] = defaultdict(dict)
    for module, parts in modules.items():
        for name, expert, described in _described(module, parts):
            found[name][expert] = described
    return {it.name: it for name, stack in found.items() for it in _stacked(name, stack, experts)}


def _described(
    module: str, parts: Mapping[str, StoredTensor]
) -> Iterator[tuple[str, int | None, Described]]:
    """Its weights and any bias, each with a GGUF's name for it and its expert's number."""
    block, role, expert = translate(module) or ("", "", None)
    for suffix, tensor in parts.items():
        if bias := BIASES.get((role, suffix)):
            yield block + bias, None, describe(module, {"weight": tensor})
        elif not role or suffix not in WEIGHT_PARTS:
            raise unknown_tensor(tensor.file, f"{module}.{suffix}")
    if weights := {suffix: it for suffix, it in parts.items() if suffix in WEIGHT_PARTS}:
        yield f"{block}{role}.weight", expert, describe(module, weights)


def _stacked(
    name: str, stack: Mapping[int | None, Described], experts: int
) -> Iterator[TensorInfo]:
    """One tensor for all of a layer's experts, and for NVFP4 another with their global scales."""
    numbers = [None] if None in stack else range(max(experts, len(stack)))
    quant, shape, first = next(iter(stack.values()))
    for number in numbers:
        if (other := stack.get(number)) is None or other[:2] != (quant, shape):
            own = name_in_file(name).replace(".N.", f".{number}.")
            if other is None:
                raise Refusal(first.codes.file, f"the tensor {own} is missing", DOWNLOAD_AGAIN)
            cause = (
                f"{own} is {other[0].name} {other[1]}, where another expert is {quant.name} {shape}"
            )
            raise Refusal(
                other[2].codes.file, cause, "use a checkpoint whose experts in a layer are alike"
            )
    matrices = tuple(stack[number][2] for number in numbers)
    shape = shape if None in stack else (len(matrices), *shape)
    weights = TensorInfo(name, shape, quant, first.codes.file, first.codes.offset, None, matrices)
    yield weights
    if quant.name == "NVFP4":
        name = f"{name.removesuffix('.weight')}.scale"
        yield replace(weights, name=name, shape=(len(matrices),), type=QUANT_TYPES["F32"])
