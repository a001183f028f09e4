import numpy as np

from families import Case, usual_header, with_gguf_names

SETTINGS = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
VARIATIONS = {
    "q_lora_rank": [None, 20],
    "kv_lora_rank": [12, 40],
    "qk_nope_head_dim": [6],
    "qk_rope_head_dim": [2, 16],
    "rope_interleave": [False],
    "mlp_layer_types": [["sparse", "dense"], ["sparse", "sparse"]],
    "n_shared_experts": [2],
    "norm_topk_prob": [False],
    "routed_scaling_factor": [0.5],
    "rms_norm_eps": [0.05],
    "tie_word_embeddings": [True],
    "rope_parameters": [{"rope_type": "default", "rope_theta": 500.0}],
}


def to_gguf(config, tensors):
    """With a block for multi-token prediction after the model's own."""
    layers, plain, rotated = config["num_hidden_layers"], config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    converted = {}
    for name, values in tensors.items():
        if "kv_b_proj" in name:
            by_head = values.reshape(config["num_attention_heads"], -1, config["kv_lora_rank"])
            converted[name.replace("kv_b", "k_b")] = by_head[:, :plain].swapaxes(1, 2)
            converted[name.replace("kv_b", "v_b")] = by_head[:, plain:]
        else:
            converted[name.replace("correction_bias", "correction.bias")] = values
    named = with_gguf_names(converted, "deepseek2", layers)
    named[f"blk.{layers}.nextn.enorm.weight"] = np.ones(config["hidden_size"], np.float32)
    header = usual_header(config) | {
        "block_count": layers + 1,
        "nextn_predict_layers": 1,
        "leading_dense_block_count": 1,
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": config["q_lora_rank"],
        "attention.kv_lora_rank": config["kv_lora_rank"],
        "attention.key_length": config["kv_lora_rank"] + rotated,
        "attention.value_length": config["kv_lora_rank"],
        "attention.key_length_mla": plain + rotated,
        "attention.value_length_mla": config["v_head_dim"],
        "rope.dimension_count": rotated,
        "expert_count": config["n_routed_experts"],
        "expert_used_count": config["num_experts_per_tok"],
        "expert_shared_count": config["n_shared_experts"],
        "expert_feed_forward_length": config["moe_intermediate_size"],
        "expert_group_count": 1,
        "expert_group_used_count": 1,
        "expert_weights_scale": config["routed_scaling_factor"],
        "expert_weights_norm": config["norm_topk_prob"],
    }
    return "deepseek2", header, named


CASES = [
    Case("GLM-4.7-Flash", "glm4_moe_lite", SETTINGS, to_gguf, VARIATIONS, for_converter={"first_k_dense_replace": 1})
]
