"""`glm-server inspect`."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from typing import Any

from glm_server.checkpoint import full_size
from glm_server.checkpoint.config import ModelConfig
from glm_server.checkpoint.gguf.config import ARCHITECTURE
from glm_server.checkpoint.gguf.index_sharing import SHARING_CONTEXT
from glm_server.checkpoint.gguf.split_files import GgufSet
from glm_server.checkpoint.local import Headers, foreign_architecture, servable
from glm_server.checkpoint.model import Checkpoint
from glm_server.checkpoint.safetensors.config import MODEL_TYPE
from glm_server.cli import options
from glm_server.hub.source import locate
from glm_server.planning.sizes import format_bytes
from glm_server.planning.splits import possible_splits


def inspect(
    model: options.Model,
    index_sharing: options.IndexSharing = "auto",
    as_json: options.AsJson = False,
) -> None:
    """Say what MODEL is, from its headers alone."""
    headers = locate(model).read_headers()
    is_gguf = isinstance(headers, GgufSet)
    metadata = headers.metadata if isinstance(headers, GgufSet) else {}
    name = str(metadata.get("general.name", ""))
    foreign = foreign_architecture(headers)
    facts: dict[str, Any] = {
        "name": name,
        "format": "gguf" if is_gguf else "safetensors",
        "architecture": foreign or (ARCHITECTURE if is_gguf else MODEL_TYPE),
        "servable": not foreign,
        "files": list(headers.files),
        "tensor_count": len(headers.tensors),
        "tensor_bytes": sum(tensor.bytes for tensor in headers.tensors.values()),
        "types": _types_by_role(headers),
        "config": None,
    }
    size = f"{facts['tensor_bytes'] / 1e9:,.2f} GB ({format_bytes(facts['tensor_bytes'])})"
    lines = {
        "Name": name or "not stated",
        "Architecture": facts["architecture"]
        + (", which glm-server cannot serve" if foreign else ""),
        "Size": f"{size} in {len(headers.tensors):,} tensors",
        "Shards": f"{len(headers.files):,}, from {headers.files[0]}",
    }
    if not foreign:
        checked = servable(headers, index_sharing)
        config, splits = checked.config, possible_splits(checked)
        facts |= {
            "config": config.as_transformers(),
            "release": _release(name, config),
            "index_sharing_rule": checked.sharing.rule,
            "tp_sizes": splits,
            "formats": _bytes_by_format(checked),
        }
        lines |= {"Release": facts["release"], **_shape(config)}
        lines |= {
            "Formats": ", ".join(f"{it} {format_bytes(n)}" for it, n in facts["formats"].items()),
            "Index sharing": str(checked.sharing),
            "Splits": f"--tp {', '.join(map(str, splits))}",
        }
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    for label, text in lines.items():
        print(f"{label:<15}{text}")
    print("\nTypes, with the number of tensors")
    width = max(map(len, facts["types"]), default=0)
    for role, counts in facts["types"].items():
        print(f"  {role:<{width}}  {', '.join(f'{kind} {n}' for kind, n in counts.items())}")


def _types_by_role(headers: Headers) -> dict[str, dict[str, int]]:
    roles: dict[str, Counter[str]] = defaultdict(Counter)
    for name, tensor in headers.tensors.items():
        role = re.sub(r"^blk\.\d+\.|^model\.(layers\.\d+\.)?|\.\d+(?=\.)|\.weight$", "", name)
        roles[role][tensor.type if isinstance(tensor.type, str) else tensor.type.name] += 1
    return {role: dict(roles[role].most_common()) for role in sorted(roles)}


def _bytes_by_format(model: Checkpoint) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for tensor in model.tensors.values():
        sizes[tensor.type.name] += tensor.bytes
    return dict(sizes.most_common())


def _release(name: str, config: ModelConfig) -> str:
    if stated := re.search(r"glm[-_ ]?(5(\.\d)?)", name, re.I):
        return f"GLM-{stated[1]}"
    if (config.num_hidden_layers, config.hidden_size) != (full_size.LAYERS, full_size.HIDDEN):
        return "none: not the size of GLM-5"
    return "GLM-5.2 or 5.3" if config.max_position_embeddings >= SHARING_CONTEXT else "GLM-5 or 5.1"


def _shape(config: ModelConfig) -> dict[str, str]:
    return {
        "Layers": (
            f"{config.num_hidden_layers} ({config.first_k_dense_replace} dense) and "
            f"{config.num_nextn_predict_layers} NextN, of width {config.hidden_size}"
        ),
        "Experts": (
            f"{config.num_experts_per_tok} of {config.n_routed_experts}, and "
            f"{config.n_shared_experts} shared, of width {config.moe_intermediate_size}"
        ),
        "Attention": (
            f"{config.num_attention_heads} heads of {config.qk_nope_head_dim} + "
            f"{config.qk_rope_head_dim} rope, values of {config.v_head_dim}, a latent of "
            f"{config.kv_lora_rank}; the top {config.index_topk:,} keys"
        ),
        "Context": f"{config.max_position_embeddings:,} tokens",
    }
