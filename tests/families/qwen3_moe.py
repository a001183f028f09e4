from families import Case, usual_header, with_gguf_names


def to_gguf(config, tensors):
    header = usual_header(config) | {
        "expert_count": config.get("num_local_experts") or config["num_experts"],
        "expert_used_count": config["num_experts_per_tok"],
        "expert_feed_forward_length": config["moe_intermediate_size"],
    }
    return "qwen3moe", header, with_gguf_names(tensors, "qwen3moe", config["num_hidden_layers"])


CASES = [
    Case(
        "Qwen3 MoE",
        "qwen3_moe",
        {
            "num_experts": 12,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "head_dim": 24,
            "norm_topk_prob": True,
        },
        to_gguf,
        variations={
            "norm_topk_prob": [False],
            "decoder_sparse_step": [2],
            "mlp_only_layers": [[0]],
            "moe_intermediate_size": [20],
            "use_sliding_window": [True],
            "sliding_window": [7],
            "attention_bias": [True],
        },
    )
]
