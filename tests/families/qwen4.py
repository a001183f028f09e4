import re

import numpy as np
import transformers
from tiny import END

from families import Case, with_gguf_names
from families.qwen3_5 import DELTA_NET, EXPERTS, VISION, delta_net_header, delta_net_tensors

DENSE = DELTA_NET | {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
    "hc_lowrank": 32,
    # With few heads some groups score exactly 0, and transformers breaks such ties in no fixed order.
    "indexer_n_heads": 14,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 40,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
}
MOE = (DENSE | EXPERTS) | {
    "output_gate_type": "sigmoid",
    "ple_layer_ids": [3],
    "heads_per_ngram": 2,
    "ple_embed_dim": 128,
    "ngram_vocab_size_base": 50,
    "split_ngram_parts": 3,
}
DENSE_VARIATIONS = {
    "hc_count": [2, 3],
    "hc_lowrank": [5],
    "indexer_budget": [24, 36],
    "indexer_compress_ratio": [1, 3],
    "output_gate_type": ["sigmoid", None],
    "num_key_value_heads": [1],
    "tie_word_embeddings": [True],
    "rms_norm_eps": [0.05],
    "rope_parameters": [
        {"rope_type": "default", "rope_theta": 500.0},
        {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64},
    ],
}
MOE_VARIATIONS = DENSE_VARIATIONS | {
    "ple_layer_ids": [[], [1, 3]],
    "ngram_size": [2, 5],
    "ple_conv_kernel_size": [2],
    "ple_embed_dim": [None, 24],
    "eos_token_id": [[69, END]],  # the first is in the test's text
    "norm_topk_prob": [False],
}
# The checkpoint holds the hash and the table that these lead to.
HARMLESS = ("seed", "ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by", "split_ngram_parts")
RENAMED = {
    r"model\.hyper_connection_mixer\.\w*_(\w+)": r"output_hc_\1",
    r"model\.layers\.(\d+)\.attn_hyper_connection\.\w*(norm|down|up|inject)\w*": r"blk.\1.hc_attn_\2",
    r"model\.layers\.(\d+)\.mlp_hyper_connection\.\w*(norm|down|up|inject)\w*": r"blk.\1.hc_ffn_\2",
    r"model\.layers\.(\d+)\.ple\.(\w+?)(_proj)?\b": r"blk.\1.ple_\2",
    r"model\.layers\.(\d+)\.self_attn\.indexer\.(\w)_layernorm": r"blk.\1.indexer.\2_norm",
}


def with_another_hash(config):
    """The stored multipliers count, and not those that the config leads to. These also fit a header's int32."""
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, values in model.named_buffers():
        if name.endswith("layer_multipliers"):
            values %= 2**31
    return model


def to_gguf(config, tensors):
    tensors = delta_net_tensors(config, tensors)
    (layer,) = (number - 1 for number in config["ple_layer_ids"])

    def take(name):
        return tensors.pop(f"model.layers.{layer}.ple.ple_embedding.{name}")

    table = np.concatenate([take(f"ngram_embedding.shard_{n}.weight") for n in range(config["split_ngram_parts"])])
    header = delta_net_header(config) | {
        "hyper_connection.count": config["hc_count"],
        "hyper_connection.low_rank": config["hc_lowrank"],
        "attention.indexer.head_count": config["indexer_n_heads"],
        "attention.indexer.key_length": config["indexer_head_dim"],
        "attention.indexer.top_k": config["indexer_budget"],
        "attention.compress_ratios": [
            0 if kind == "linear_attention" else config["indexer_compress_ratio"] for kind in config["layer_types"]
        ],
        "ple.layers": [layer],
        "ple.ngram_size": config["ngram_size"],
        "ple.heads_per_ngram": config["heads_per_ngram"],
        "ple.conv_kernel": config["ple_conv_kernel_size"],
        "ple.eos_token_id": config["eos_token_id"],
        "ple.image_token_id": END + 1,
        "embedding_length_per_layer_input": table.shape[1],
        "ple.layer_multipliers": take("layer_multipliers").tolist(),
        "ple.head_offsets": take("ngram_heads_offsets").tolist(),
        "ple.head_vocab_sizes": take("ngram_heads_vocab_sizes").tolist(),
    }
    named = {"per_layer_token_embd.weight": table}
    for name, values in tensors.items():
        if "index_qk_proj" in name:
            block = f"blk.{name.split('.')[2]}.indexer"
            halves = np.split(values, [-config["indexer_head_dim"]])
            named[f"{block}.q_proj.weight"], named[f"{block}.k_proj.weight"] = halves
            continue
        if ".ple.norm_" in name:
            values = values + 1
        for pattern, replacement in RENAMED.items():
            name = re.sub(pattern, replacement, name)
        named[name] = values[:, 0] if "ple_conv1d" in name else values
    return "qwen4exp", header, with_gguf_names(named, "qwen35moe", config["num_hidden_layers"])


CASES = [
    Case("Qwen4", "qwen4_text", DENSE, None, DENSE_VARIATIONS, outer=("qwen4", VISION)),
    Case(
        "Qwen4 MoE",
        "qwen4_exp_text",  # the same network as qwen4_moe_text, under the name that the converter knows
        MOE,
        to_gguf,
        MOE_VARIATIONS,
        harmless=HARMLESS,
        outer=("qwen4_moe", VISION),
        build=with_another_hash,
    ),
]
