"""transformers' model with the weights of a GGUF, as the `gguf` package reads them."""

import gguf

from synthetic.gguf_writer import gguf_tensors
from synthetic.tiny import random_model, tiny_config

_FIELDS = {
    "vocab_size": "vocab_size",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count",
    "q_lora_rank": "attention.q_lora_rank",
    "v_head_dim": "attention.value_length_mla",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "index_topk": "attention.indexer.top_k",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}


def oracle_of(path):
    file = gguf.GGUFReader(path)

    def value(key):
        return file.get_field(f"glm-dsa.{key}").contents()

    layers = value("block_count") - value("nextn_predict_layers")
    config = tiny_config(
        **{name: value(key) for name, key in _FIELDS.items()},
        num_hidden_layers=layers,
        qk_nope_head_dim=value("attention.key_length_mla") - 64,
        indexer_types=["full" if it else "shared" for it in value("attention.indexer.types")][
            :layers
        ],
        rope_parameters={"rope_type": "default", "rope_theta": value("rope.freq_base")},
    )
    model, stored = random_model(config), {it.name: it for it in file.tensors}
    for name, view in gguf_tensors(model.state_dict(), config).items():
        view[...] = gguf.dequantize(stored[name].data, stored[name].tensor_type).reshape(view.shape)
    for layer in model.model.layers:  # transformers fixes these two at another value
        for norm in layer.self_attn.q_a_layernorm, layer.self_attn.kv_a_layernorm:
            norm.variance_epsilon = config.rms_norm_eps
    return model
