import numpy as np

from families import Case, usual_header, with_gguf_names

DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 40,
}
EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
VARIATIONS = {
    "layer_types": [["full_attention", "linear_attention", "linear_attention"]],
    "linear_conv_kernel_dim": [2, 5],
    "linear_num_key_heads": [1, 4],
    "linear_value_head_dim": [8, 32],
    "tie_word_embeddings": [True],
    "rms_norm_eps": [0.05],
    "rope_parameters": [
        {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
        {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64},
    ],
}
VISION = {
    "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
}


def delta_net_header(config):
    header = usual_header(config) | {
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.group_count": config["linear_num_key_heads"],
        "ssm.time_step_rank": config["linear_num_value_heads"],
        "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        "attention.recurrent_layers": [kind == "linear_attention" for kind in config["layer_types"]],
        "rope.dimension_count": int(config["head_dim"] * config["rope_parameters"]["partial_rotary_factor"]),
        "rope.dimension_sections": [11, 11, 10, 0],
    }
    if "num_experts" in config:
        header["expert_count"] = config["num_experts"]
        header["expert_used_count"] = config["num_experts_per_tok"]
        header["expert_feed_forward_length"] = config["moe_intermediate_size"]
        header["expert_shared_feed_forward_length"] = config["shared_expert_intermediate_size"]
    return header


def delta_net_tensors(config, tensors):
    """Value heads take the key heads in turn, most norms have 1 added, and A_log has become the decay itself."""
    heads = np.arange(config["linear_num_value_heads"]).reshape(config["linear_num_key_heads"], -1).T.ravel()
    columns = np.arange(len(heads) * config["linear_value_head_dim"]).reshape(len(heads), -1)[heads].ravel()
    keys_and_queries = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    channels = np.concatenate([np.arange(keys_and_queries), keys_and_queries + columns])
    conversions = {
        "in_proj_qkv.weight": lambda values: values[channels],
        "conv1d.weight": lambda values: values[channels, 0],
        "in_proj_z.weight": lambda values: values[columns],
        "in_proj_a.weight": lambda values: values[heads],
        "in_proj_b.weight": lambda values: values[heads],
        "dt_bias": lambda values: values[heads],
        "A_log": lambda values: -np.exp(values[heads]),
        "out_proj.weight": lambda values: values[:, columns],
        "norm.weight": lambda values: values,
    }
    converted = {}
    for name, values in tensors.items():
        if "linear_attn." in name:
            values = conversions[name.partition("linear_attn.")[2]](values)
        elif name.endswith("norm.weight"):
            values = values + 1
        converted[name.replace("dt_bias", "dt_proj.bias")] = values[0] if "shared_expert_gate" in name else values
    return converted


def to_gguf(config, tensors):
    """With a block for multi-token prediction after the model's own."""
    architecture = "qwen35moe" if "num_experts" in config else "qwen35"
    layers = config["num_hidden_layers"]
    named = with_gguf_names(delta_net_tensors(config, tensors), architecture, layers)
    named[f"blk.{layers}.nextn.enorm.weight"] = np.ones(config["hidden_size"], np.float32)
    header = delta_net_header(config) | {"block_count": layers + 1, "nextn_predict_layers": 1}
    header["attention.recurrent_layers"].append(False)
    return architecture, header, named


CASES = [
    Case("Qwen3.5", "qwen3_5_text", DELTA_NET, to_gguf, VARIATIONS, outer=("qwen3_5", VISION)),
    Case("Qwen3.5 MoE", "qwen3_5_moe_text", DELTA_NET | EXPERTS, to_gguf, VARIATIONS, outer=("qwen3_5_moe", VISION)),
]
