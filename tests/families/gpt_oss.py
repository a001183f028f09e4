from families import Case, usual_header, with_gguf_names

SETTINGS = {
    "head_dim": 32,
    "sliding_window": 24,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 64,
    },
}
VARIATIONS = {
    "swiglu_limit": [0.5, 1.5],
    "swiglu_alpha": [1.0, 3.0],
    "layer_types": [["full_attention", "sliding_attention"]],
    "intermediate_size": [40, 64],
    "num_experts_per_tok": [1, 8],
    "attention_bias": [False],
    "tie_word_embeddings": [True],
    "hidden_act": ["gelu"],
    "rope_parameters": [None, {"rope_type": "default", "rope_theta": 500.0}],
}


def to_gguf(config, tensors):
    converted = {}
    for name, values in tensors.items():
        if ".experts." not in name:
            converted[f"{name}.weight" if name.endswith("sinks") else name] = values
            continue
        if name.endswith("_bias"):
            name = name.replace("_bias", ".bias")
        else:
            name, values = f"{name}.weight", values.swapaxes(1, 2)
        if "gate_up" in name:
            converted[name.replace("gate_up", "gate")] = values[:, ::2]
            converted[name.replace("gate_up", "up")] = values[:, 1::2]
        else:
            converted[name] = values
    header = usual_header(config) | {
        "attention.sliding_window": config["sliding_window"],
        "expert_count": config["num_local_experts"],
        "expert_used_count": config["num_experts_per_tok"],
        "expert_feed_forward_length": config["intermediate_size"],
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": config["rope_parameters"]["factor"],
        "rope.scaling.original_context_length": config["rope_parameters"]["original_max_position_embeddings"],
    }
    return "gpt-oss", header, with_gguf_names(converted, "gpt-oss", config["num_hidden_layers"])


CASES = [Case("gpt-oss", "gpt_oss", SETTINGS, to_gguf, VARIATIONS, harmless=("hidden_act",))]
