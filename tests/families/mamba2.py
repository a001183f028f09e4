"""Granite 4 and Nemotron-H."""

import json

import numpy as np

from families import Case, usual_header, with_gguf_names, with_paired_rows
from families.granite_moe import MULTIPLIERS, granite_header, granite_tensors

OLD_NAMES = {"linear_attention": "mamba", "full_attention": "attention"}
LETTERS = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
GRANITE = {
    **MULTIPLIERS,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "intermediate_size": 32,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "shared_intermediate_size": 96,
    "mamba_n_heads": 4,
    "mamba_n_groups": 2,
    "mamba_d_state": 20,
    "mamba_chunk_size": 16,
}
DENSE_GRANITE = GRANITE | {
    "num_hidden_layers": 2,
    "layer_types": ["full_attention"] * 2,
    "position_embedding_type": "rope",
    "intermediate_size": 96,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
}
NEMOTRON = {
    "num_hidden_layers": 4,
    "layers_block_type": ["linear_attention", "full_attention", "linear_attention", "mlp"],
    "head_dim": 32,
    "mamba_num_heads": 4,
    "mamba_head_dim": 48,
    "n_groups": 2,
    "ssm_state_size": 20,
    "chunk_size": 16,
}
NEMOTRON_MOE = NEMOTRON | {
    "layers_block_type": ["linear_attention", "moe", "full_attention", "moe"],
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,
    "moe_shared_expert_intermediate_size": 64,
    "moe_latent_size": 32,
    "routed_scaling_factor": 2.5,
}
NEMOTRON_HARMLESS = (
    *("chunk_size", "use_mamba_kernels", "mamba_ssm_cache_dtype", "residual_in_fp32", "num_logits_to_keep"),
    *("time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual", "hidden_dropout"),  # training
    *("attention_bias", "expand", "mamba_proj_bias", "n_shared_experts", "moe_shared_expert_overlap"),  # never read
    *("num_nextn_predict_layers", "mtp_layers_block_type"),
)


class PublishedCase(Case):
    """Its config.json names the layers as the published ones do, which llama.cpp's converter relies on."""

    def write(self, folder, seed=0, **changes):
        model = super().write(folder, seed, **changes)
        config = json.loads((folder / "config.json").read_text())
        if "layers_block_type" in config:
            config["hybrid_override_pattern"] = "".join(LETTERS[kind] for kind in config.pop("layers_block_type"))
            config["num_hidden_layers"] = len(config["hybrid_override_pattern"])
        else:
            config["layer_types"] = [OLD_NAMES[kind] for kind in config["layer_types"]]
        (folder / "config.json").write_text(json.dumps(config))
        return model


def mamba_header(taps, state_size, groups, heads, width):
    return {
        "ssm.conv_kernel": taps,
        "ssm.state_size": state_size,
        "ssm.group_count": groups,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": width,
    }


def mamba_tensors(tensors, groups):
    conversions = {
        "conv1d.weight": lambda values: values[:, 0],
        "A_log": lambda values: -np.exp(values)[:, None],
        "D": lambda values: values[:, None],
        "norm.weight": lambda values: values.reshape(groups, -1),
    }
    converted = {}
    for name, values in tensors.items():
        convert = conversions.get(name.split(".", 4)[-1])
        converted[name.replace("dt_bias", "dt_proj.bias")] = convert(values) if convert else values
    return converted


def granite_to_gguf(config, tensors):
    """Without Mamba layers, it gets the architecture of a Granite 3."""
    has_experts = config["num_local_experts"] > 0
    is_hybrid = "mamba" in config["layer_types"]
    architecture = "granitehybrid" if is_hybrid else "granitemoe" if has_experts else "granite"
    sizes = (config[f"mamba_{key}"] for key in ("d_conv", "d_state", "n_groups", "n_heads"))
    header = granite_header(config) | mamba_header(*sizes, config["mamba_expand"] * config["hidden_size"])
    kv_heads = config["num_key_value_heads"]
    header["attention.head_count_kv"] = [0 if kind == "mamba" else kv_heads for kind in config["layer_types"]]
    header["expert_shared_feed_forward_length"] = config["shared_intermediate_size"]
    header["rope.scaling.finetuned"] = config["position_embedding_type"] == "rope"
    converted = {}
    for name, values in granite_tensors(config, mamba_tensors(tensors, config["mamba_n_groups"])).items():
        if "shared_mlp" not in name:
            converted[name] = values
            continue
        parts = ("gate", "up") if "input_linear" in name else ("down",)
        for part, piece in zip(parts, np.split(values, len(parts)), strict=True):
            converted[f"blk.{name.split('.')[2]}.ffn_{part}{'_shexp' * has_experts}.weight"] = piece
    return architecture, header, with_gguf_names(converted, "granitehybrid", config["num_hidden_layers"])


def nemotron_to_gguf(config, tensors):
    """One with experts gets a block for multi-token prediction after the model's own."""
    pattern = config["hybrid_override_pattern"]
    has_experts = "E" in pattern
    architecture = "nemotron_h_moe" if has_experts else "nemotron_h"
    mlp_size = config["moe_intermediate_size" if has_experts else "intermediate_size"]
    sizes = (config[key] for key in ("conv_kernel", "ssm_state_size", "n_groups", "mamba_num_heads"))
    header = usual_header(config) | mamba_header(*sizes, config["mamba_num_heads"] * config["mamba_head_dim"])
    header |= {
        "attention.head_count_kv": [config["num_key_value_heads"] * (letter == "*") for letter in pattern],
        "feed_forward_length": [mlp_size * (letter in "-E") for letter in pattern],
        "attention.layer_norm_epsilon": config["layer_norm_epsilon"],
        "rope.dimension_count": config["hidden_size"] // config["num_attention_heads"],
        "rope.scaling.finetuned": False,
    }
    converted = {}
    for name, values in mamba_tensors(tensors, config["n_groups"]).items():
        if "q_proj" in name or "k_proj" in name:
            values = with_paired_rows(values, config["head_dim"])
        if ".experts." in name:
            name = name.replace("backbone", "model").replace("mixer", "mlp")
        converted[name.replace("correction_bias", "correction.bias")] = values
    named = with_gguf_names(converted, architecture, len(pattern))
    if has_experts:
        named[f"blk.{len(pattern)}.nextn.enorm.weight"] = np.ones(config["hidden_size"], np.float32)
        header["attention.head_count_kv"].append(config["num_key_value_heads"])
        header["feed_forward_length"].append(mlp_size)
        header |= {
            "block_count": len(pattern) + 1,
            "nextn_predict_layers": 1,
            "expert_count": config["n_routed_experts"],
            "expert_used_count": config["num_experts_per_tok"],
            "expert_group_count": 1,
            "expert_group_used_count": 1,
            "expert_feed_forward_length": mlp_size,
            "expert_shared_feed_forward_length": config["moe_shared_expert_intermediate_size"],
            "expert_shared_count": 1,
            "expert_weights_norm": config["norm_topk_prob"],
            "expert_weights_scale": config["routed_scaling_factor"],
            "moe_latent_size": config["moe_latent_size"],
        }
    return architecture, header, named


CASES = [
    PublishedCase(
        "Granite 4",
        "granitemoehybrid",
        GRANITE,
        granite_to_gguf,
        variations={
            "layer_types": [["full_attention"] * 3],
            "position_embedding_type": ["rope", "nope"],
            "num_local_experts": [0],
            "mamba_n_groups": [1, 4],
            "mamba_expand": [1, 3],
            "mamba_d_conv": [2],
            "mamba_conv_bias": [False],
            "mamba_proj_bias": [True],
            "time_step_limit": [(0.5, 1.5)],
            "attention_bias": [True],
            "tie_word_embeddings": [True],
            "rms_norm_eps": [0.05],
        },
        harmless=("mamba_chunk_size",),
    ),
    PublishedCase(
        "Nemotron-H",
        "nemotron_h",
        NEMOTRON,
        nemotron_to_gguf,
        variations={
            "n_groups": [1, 4],
            "mamba_head_dim": [8, 80],
            "conv_kernel": [2],
            "use_conv_bias": [False],
            "use_bias": [True],
            "mlp_bias": [True],
            "attention_bias": [True],
            "sliding_window": [8],
            "time_step_limit": [(0.01, 0.1)],
            "layer_norm_epsilon": [0.05],
            "tie_word_embeddings": [True],
        },
        harmless=NEMOTRON_HARMLESS,
    ),
    PublishedCase(
        "Nemotron 3",
        "nemotron_h",
        NEMOTRON_MOE,
        nemotron_to_gguf,
        variations={
            "moe_latent_size": [None],
            "moe_intermediate_size": [20, 33],
            "norm_topk_prob": [False],
            "num_experts_per_tok": [1, 8],
            "mlp_bias": [True],
        },
        harmless=NEMOTRON_HARMLESS,
    ),
]
