import numpy as np
import transformers

from families import Case, usual_header, with_gguf_names

SLIDING, FULL = "sliding_attention", "full_attention"
DENSE = {
    "layer_types": [SLIDING, FULL],
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 24,
    "pad_token_id": 0,  # the multimodal models need one
    "final_logit_softcapping": 3.0,
}
VALUES_FROM_KEYS = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
E2B = {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 512,
}
EXPERTS = {
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 32,
}
VARIATIONS = {
    "attention_k_eq_v": [False, True],
    "attention_bias": [True],
    "global_head_dim": [16, 24],
    "hidden_activation": ["silu"],
    "final_logit_softcapping": [None],
    "tie_word_embeddings": [False],
    "rms_norm_eps": [0.05],
    "rope_parameters": [
        {
            FULL: {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.5, "factor": 2.0},
            SLIDING: {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0},
        },
    ],
}
E2B_VARIATIONS = {"num_kv_shared_layers": [0, 3], "use_double_wide_mlp": [False], "hidden_size_per_layer_input": [0, 6]}
TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWERS = {
    "vision_config": TOWER | {"intermediate_size": 16, "num_key_value_heads": 2, "position_embedding_size": 4},
    "audio_config": TOWER | {"output_proj_dims": 16},
}
EMBEDDERS = {
    "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16},
    "audio_config": {},
}
RENAMED = {
    "layer_scalar": "layer_scalar.weight",
    "experts.gate_up_proj": "experts.gate_up_proj.weight",
    "experts.down_proj": "experts.down_proj.weight",
}
SCALES = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}


def header_of(config):
    layers = range(config["num_hidden_layers"])
    changes = {int(number): values for number, values in config["per_layer_config"].items()}
    by_layer = [config | changes.get(index, {}) for index in layers]
    first_shared = len(layers) - config["num_kv_shared_layers"]
    header = usual_header(config) | {
        "attention.key_length": by_layer[-1]["head_dim"],
        "attention.key_length_swa": config["head_dim"],
        "attention.value_length_swa": config["head_dim"],
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": [kind == SLIDING for kind in config["layer_types"]],
        "attention.shared_kv_layers": config["num_kv_shared_layers"],
        "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input", 0),
        "final_logit_softcapping": config["final_logit_softcapping"],
        "rope.freq_base": config["rope_parameters"][FULL]["rope_theta"],
        "rope.freq_base_swa": config["rope_parameters"][SLIDING]["rope_theta"],
        "rope.dimension_count": by_layer[-1]["head_dim"],
        "rope.dimension_count_swa": config["head_dim"],
    }
    if config["attention_k_eq_v"]:
        header["attention.head_count_kv"] = [layer["num_key_value_heads"] for layer in by_layer]
    if config["use_double_wide_mlp"]:
        header["feed_forward_length"] = [config["intermediate_size"] * (1 + (i >= first_shared)) for i in layers]
    if config.get("enable_moe_block"):
        header["expert_count"] = config["num_experts"]
        header["expert_used_count"] = config["top_k_experts"]
        header["expert_feed_forward_length"] = config["moe_intermediate_size"]
    return header


def to_gguf(config, tensors):
    """As in the first published files, the layers that share KV have weights for it, which nothing reads."""
    header, layers = header_of(config), config["num_hidden_layers"]
    for index in range(layers):
        layer = f"model.layers.{index}"
        for old, new in RENAMED.items():
            if f"{layer}.{old}" in tensors:
                tensors[f"{layer}.{new}"] = tensors.pop(f"{layer}.{old}")
        for old, new in SCALES.items():
            if f"{layer}.{old}" in tensors:
                tensors[f"blk.{index}.{new}"] = tensors.pop(f"{layer}.{old}")
    named = with_gguf_names(tensors, "gemma4", layers)
    for index in range(layers - config["num_kv_shared_layers"], layers):
        named |= {
            f"blk.{index}.attn_{part}.weight": named[f"blk.0.attn_{part}.weight"] for part in ("k", "v", "k_norm")
        }
    pairs = header["attention.key_length"] // 2
    turning = pairs * config["rope_parameters"][FULL]["partial_rotary_factor"]
    named["rope_freqs.weight"] = np.where(np.arange(pairs) < turning, 1, 1e30).astype(np.float32)
    return "gemma4", header, named


def unified(text_config):
    """llama.cpp's converter knows the 12B model only with its embedders for images and sound."""
    outer = EMBEDDERS | {"tie_word_embeddings": text_config.tie_word_embeddings}
    config = transformers.AutoConfig.for_model("gemma4_unified", text_config=text_config.to_dict(), **outer)
    return transformers.AutoModelForImageTextToText.from_config(config)


def unified_to_gguf(config, tensors):
    text = {name.replace("language_model.", ""): values for name, values in tensors.items() if "language_model" in name}
    return to_gguf(config["text_config"], text)


CASES = [
    Case("Gemma 4 E2B", "gemma4_text", DENSE | E2B, to_gguf, VARIATIONS | E2B_VARIATIONS, outer=("gemma4", TOWERS)),
    Case("Gemma 4 26B", "gemma4_text", DENSE | VALUES_FROM_KEYS | EXPERTS, to_gguf, VARIATIONS),
    Case(
        "Gemma 4 12B",
        "gemma4_unified_text",
        DENSE | VALUES_FROM_KEYS,
        unified_to_gguf,
        VARIATIONS,
        for_converter={"moe_intermediate_size": None},
        build=unified,
    ),
]
