import numpy as np

from families import Case, usual_header, with_gguf_names, with_paired_rows

MULTIPLIERS = {
    "embedding_multiplier": 6.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 3.0,
}


def granite_header(config):
    return usual_header(config) | {
        "embedding_scale": config["embedding_multiplier"],
        "attention.scale": config["attention_multiplier"],
        "residual_scale": config["residual_multiplier"],
        "logit_scale": config["logits_scaling"],
        "expert_count": config["num_local_experts"],
        "expert_used_count": config["num_experts_per_tok"],
    }


def granite_tensors(config, tensors):
    """With the experts' gate and up projections apart, and the rows of queries and keys in pairs."""
    converted = {}
    for name, values in tensors.items():
        if name.endswith("block_sparse_moe.input_linear.weight"):
            for part, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                converted[f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight"] = half
        elif "q_proj" in name or "k_proj" in name:
            converted[name] = with_paired_rows(values, config["hidden_size"] // config["num_attention_heads"])
        else:
            converted[name] = values
    return converted


def to_gguf(config, tensors):
    named = with_gguf_names(granite_tensors(config, tensors), "granitemoe", config["num_hidden_layers"])
    return "granitemoe", granite_header(config), named


CASES = [
    Case(
        "Granite MoE",
        "granitemoe",
        {**MULTIPLIERS, "num_local_experts": 6, "num_experts_per_tok": 3},
        to_gguf,
        variations={
            "num_experts_per_tok": [1, 6],
            "intermediate_size": [20, 33],
            "attention_bias": [True],
            "tie_word_embeddings": [True],
            "hidden_act": ["gelu_pytorch_tanh"],
        },
    )
]
