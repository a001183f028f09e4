import re

import numpy as np
from tiny import VOCABULARY

from families import Case, usual_header

SLIDING, FULL = "hybrid_sliding", "hybrid"
LAYERS = {
    "vocab_size": VOCABULARY + 30,
    "unpadded_vocab_size": VOCABULARY,
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, FULL, SLIDING],
    "n_layers_per_attn_res_block": 2,
    "head_dim": 16,
    "swa_num_attention_heads": 2,
    "swa_num_key_value_heads": 1,
    "swa_head_dim": 32,
    "sliding_window_size": 21,
    "d_rel": 8,
    "rel_extent": 37,
    "log_scaling_n_floor": 10,
    "qk_l2_clip_threshold": 2.0,
    "rel_l2_clip_threshold": 2.5,
    "intermediate_size": 32,
    "n_routed_experts": 4,
    "num_experts_per_tok": 3,
    "route_scale": 1.5,
    "mlp_gate_softcap": 2.0,
    "mlp_up_softcap": 3.0,
    "final_logit_softcapping": 5.0,
}
LOOP = {
    "initializer_range": 0.1,  # with more, its eight visits magnify rounding errors
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING],
    "n_layers_per_attn_res_block": 1,
    "loop_layer_index_start": 1,
    "loop_layer_index_end": 3,
    "loop_num_passes": 3,
    "loop_gate_rank": 8,
}
VARIATIONS = {
    "layer_types": [[FULL, FULL, SLIDING]],
    "n_layers_per_attn_res_block": [1, 6],
    "conv_kernel_size": [2, 5],
    "sliding_window_size": [2, 64],
    "log_scaling_alpha": [0.0, 1.0],
    "rms_norm_eps": [0.05],
    "tie_word_embeddings": [True],
}
LOOP_VARIATIONS = {
    "layer_types": [[FULL, FULL, SLIDING, FULL]],
    "loop_layer_index_start": [2],
    "loop_layer_index_end": [4],
    "loop_num_passes": [1, 2],
    "rms_norm_eps": [0.05],
}
TOWER = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "projection_hidden_dim": 16}
VISION = {"vision_config": TOWER | {"text_hidden_size": 64}}

HEADER = {
    "vocab_size": "vocab_size",
    "vocab_size_unpadded": "unpadded_vocab_size",
    "feed_forward_length": "moe_intermediate_size",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_count": "n_routed_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_weights_scale": "route_scale",
    "activation.situ_beta": "mlp_gate_softcap",
    "activation.situ_linear_beta": "mlp_up_softcap",
    "attention.value_length": "head_dim",
    "attention.key_length_swa": "swa_head_dim",
    "attention.value_length_swa": "swa_head_dim",
    "attention.sliding_window": "sliding_window_size",
    "attention.relative_length": "d_rel",
    "attention.relative_extent": "rel_extent",
    "attention.relative_clip": "rel_l2_clip_threshold",
    "attention.qk_clip": "qk_l2_clip_threshold",
    "attention.log_scale_floor": "log_scaling_n_floor",
    "attention.log_scale_alpha": "log_scaling_alpha",
    "attn_res.block_size": "n_layers_per_attn_res_block",
    "shortconv.l_cache": "conv_kernel_size",
    "final_logit_softcapping": "final_logit_softcapping",
}
# Applied in turn to a published name.
RENAMES = {
    r"^model\.(llm\.)?": "",
    r"(\.weight|\.scale|\.proj|\.static_w|_weight)$": "",
    r"^layers": "blk",
    r"^embed": "token_embd",
    r"^unembed": "output",
    r"^norm": "output_norm",
    r"attn_res\.output_query": "output_res_query",
    r"attn_res\.attn_queries\.(\d+)": lambda found: f"blk.{int(found[1]) + 1}.attn_res_query",
    r"attn_res\.mlp_queries\.(\d+)": r"blk.\1.ffn_res_query",
    r"middle_cycle_cross_pass_(kv_)?queries": r"loop_\1res_query",
    r"controllers\.(\w+)\.": r"loop_\1_",
    r"(\w)_input_norm": r"attn_\1_inp_norm",
    r"attn\.w([qkv])_d.": r"attn_\1",
    r"attn\.wr_du": "attn_rel",
    r"attn\.wo_ud": "attn_output",
    r"attn\.gate_attn": "attn_gate",
    r"attn\.attn_sink": "attn_sink",
    r"attn\.(\w+)_l2_clip": r"attn_\1_clip",
    r"attn\.rel_logits_proj": "attn_rel_bias",
    r"attn\.(\w)_sconv": r"attn_\1_conv",
    r"\.weight_proj": "_proj",
    r"\.mlp_(?=norm|sconv)": ".ffn_",
    r"_sconv": "_post_conv",
    r"mlp\.experts\.w13": "ffn_gate_up_exps",
    r"mlp\.experts\.w2": "ffn_down_exps",
    r"mlp\.gate\.bias": "exp_probs_b.bias",
    r"mlp\.gate": "ffn_gate_inp",
    r"(?<!\.bias)$": ".weight",
}


def header_of(config, layers):
    slides = [config["layer_types"][layer] == SLIDING for layer in layers]
    header = usual_header(config) | {key: config[setting] for key, setting in HEADER.items()}
    for key, setting in ("head_count", "num_attention_heads"), ("head_count_kv", "num_key_value_heads"):
        header[f"attention.{key}"] = [config[f"swa_{setting}" if each else setting] for each in slides]
    return header | {"block_count": len(slides), "attention.sliding_window_pattern": slides, "rope.dimension_count": 0}


def converted(tensors):
    named = {}
    for name, values in tensors.items():
        if name.endswith("w13_weight"):
            values = np.concatenate([values[:, 0::2], values[:, 1::2]], axis=1)
        elif name.endswith("static_w"):
            values = values[::-1].T
        elif name.endswith("sconv.weight"):
            values = values[:, 0]
        elif name.endswith(".proj"):
            values = values.T
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        named[name] = values
    return named


def to_gguf(config, tensors):
    return "inkling2", header_of(config, range(config["num_hidden_layers"])), converted(tensors)


def to_looped_gguf(config, tensors):
    """Each looped layer has its own four message queries."""
    _, header, tensors = to_gguf(config, tensors)
    start, end = config["loop_layer_index_start"], config["loop_layer_index_end"]
    header |= {"loop.start": start, "loop.end": end, "loop.count": config["loop_num_passes"]}
    header |= {"loop.gate_rank": config["loop_gate_rank"], "loop.varying": False}
    outer = tensors.pop("loop_res_query.weight").reshape(end - start, 2, -1)
    inner = tensors.pop("loop_kv_res_query.weight").reshape(end - start, 2, -1)
    named = {}
    for name, values in tensors.items():
        name = name.replace("loop_attn", "loop_q").replace("loop_mlp", "loop_ffn")
        named[re.sub(r"_(?=(down|gain|forget)\.)", "_ctrl_", name)] = values
    for layer, (query, mlp), (key, value) in zip(range(start, end), outer, inner, strict=True):
        named[f"blk.{layer}.loop_msg_query.weight"] = np.stack([query, key, value, mlp])
    return "inkling2_loop", header, named


def to_unsloth_gguf(config, tensors):
    """Its header counts a layer in each pass, and the experts of most layers have scales."""
    start, end, passes = config["loop_layer_index_start"], config["loop_layer_index_end"], config["loop_num_passes"]
    header = header_of(config, [*range(config["num_hidden_layers"]), *[*range(start, end)] * (passes - 1)])
    header |= {"loop.core_start": start, "loop.core_end": end, "num_loops": passes}
    named = converted(tensors)
    rng = np.random.default_rng(0)
    for name in [name for name in named if re.match(r"blk\.[0-2]\.ffn_\w+_exps", name)]:
        scales = named[name.replace("weight", "scale")] = rng.uniform(0.01, 0.1, len(named[name])).astype(np.float32)
        named[name] = named[name] / scales[:, None, None]
    return "inkling2", header | {"loop.gate_rank": config["loop_gate_rank"]}, named


def case(name, model_type, settings, to_gguf, variations):
    harmless = ("hidden_act",)  # its experts never read it
    return Case(name, f"{model_type}_text", settings, to_gguf, variations, harmless, outer=(model_type, VISION))


CASES = [
    case("Inkling 2", "inkling2", LAYERS, to_gguf, VARIATIONS),
    case("Inkling 2 Loop", "inkling2_loop", LAYERS | LOOP, to_looped_gguf, LOOP_VARIATIONS),
]
