import numpy as np

from families import Case, usual_header, with_gguf_names

LFM2 = {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "intermediate_size": 130,
    "block_multiple_of": 32,
}
EXPERTS = {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "num_dense_layers": 1,
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
LFM3 = {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "sliding_attention"],
    "head_dim": 32,
    "sliding_window": 24,
}
VARIATIONS = {"conv_L_cache": [1, 2, 5], "conv_bias": [True], "norm_eps": [0.05], "tie_word_embeddings": [False]}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LFM3_GGUF_NAMES = {
    "self_attn.gate_proj": "attn_gate",
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
}


def lfm_header(config):
    kv_heads = [0 if kind == "conv" else config["num_key_value_heads"] for kind in config["layer_types"]]
    return usual_header(config) | {
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": config["norm_eps"],
        "shortconv.l_cache": config["conv_L_cache"],
    }


def lfm_tensors(config, tensors, architecture):
    renamed = {
        name.replace("expert_bias", "expert_bias.bias"): values.squeeze(1) if "conv.conv" in name else values
        for name, values in tensors.items()
    }
    return with_gguf_names(renamed, architecture, config["num_hidden_layers"])


def lfm2_to_gguf(config, tensors):
    named = lfm_tensors(config, tensors, "lfm2")
    return "lfm2", lfm_header(config) | {"feed_forward_length": len(named["blk.0.ffn_up.weight"])}, named


def lfm2_moe_to_gguf(config, tensors):
    header = lfm_header(config) | {
        "expert_count": config["num_experts"],
        "expert_used_count": config["num_experts_per_tok"],
        "expert_feed_forward_length": config["moe_intermediate_size"],
        "leading_dense_block_count": config["num_dense_layers"],
        "expert_gating_func": 2,
    }
    tensors = {name.removeprefix("model.") if ".experts." in name else name: each for name, each in tensors.items()}
    return "lfm2moe", header, lfm_tensors(config, tensors, "lfm2moe")


def lfm3_to_gguf(config, tensors):
    """The pairs that RoPE leaves still have their frequencies divided by a huge factor."""
    full, sliding = (config["rope_parameters"][kind] for kind in ("full_attention", "sliding_attention"))
    header = lfm_header(config) | {
        "rope.freq_base": full["rope_theta"],
        "rope.freq_base_swa": sliding["rope_theta"],
        "rope.dimension_count": config["head_dim"],
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config["layer_types"]],
    }
    pairs = np.arange(config["head_dim"] // 2)
    factors = np.where(pairs < len(pairs) * full["partial_rotary_factor"], 1, 1e30).astype(np.float32)
    named = {"rope_freqs.weight": factors}
    for name, values in lfm_tensors(config, tensors, "lfm2").items():
        if name.startswith("model.layers."):  # LFM2 has no such tensor
            _, _, layer, module = name.removesuffix(".weight").split(".", 3)
            name = f"blk.{layer}.{LFM3_GGUF_NAMES[module]}.weight"
        named[name.replace("token_embd_norm", "output_norm")] = values
    return "lfm3", header, named


CASES = [
    Case(
        "LFM2",
        "lfm2",
        LFM2,
        lfm2_to_gguf,
        variations=VARIATIONS
        | {
            "layer_types": [None],
            "full_attn_idxs": [[2]],
            "block_auto_adjust_ff_dim": [False],
            "block_ffn_dim_multiplier": [1.3],
            "rope_parameters": [YARN],
        },
        outer=("lfm2_vl", {"vision_config": VISION, "projector_hidden_size": 16}),
    ),
    Case(
        "LFM2 MoE",
        "lfm2_moe",
        EXPERTS,
        lfm2_moe_to_gguf,
        variations=VARIATIONS
        | {
            "num_dense_layers": [0, 2],
            "use_expert_bias": [False],
            "norm_topk_prob": [False],
            "routed_scaling_factor": [2.5],
        },
    ),
    Case(
        "LFM3",
        "lfm3",
        LFM3,
        lfm3_to_gguf,
        variations=VARIATIONS
        | {
            "layer_types": [None],
            "use_sandwich_norm": [False],
            "use_attention_gate": [False],
            "attention_bias": [True],
            "rope_parameters": [{"full_attention": YARN, "sliding_attention": {"rope_theta": 50.0}}],
        },
        outer=("lfm3_vl", {"vision_config": VISION | {"num_key_value_heads": 2}, "projector_hidden_size": 16}),
    ),
]
