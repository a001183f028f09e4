import numpy as np
import transformers

from families import Case, usual_header, with_gguf_names, with_paired_rows

SLIDING, FULL = "sliding_attention", "full_attention"
SETTINGS = {"num_hidden_layers": 4, "head_dim": 32, "sliding_window": 24, "final_logit_softcapping": 2.0}
VARIATIONS = {
    "layer_types": [[FULL, SLIDING, FULL, SLIDING]],
    "layer_rope_theta": [[0, 1e4, 0, 1e4]],
    "attention_bias": [True],
    "hidden_activation": ["gelu_pytorch_tanh"],
    "qk_scale_factor": [1.5],
    "output_multiplier": [0.7],
    "rms_norm_eps": [0.05],
    "post_norm_eps": [0.1],
    "tie_word_embeddings": [True],
    "rope_parameters": [{"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}],
}
VISION = {
    "vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
    "out_hidden_size": 64,
    "projector_hidden_size": 16,
}


def build(text_config):
    """transformers has a head only for the model with the vision tower."""
    config = transformers.AutoConfig.for_model("muse_glimmer", text_config=text_config.to_dict(), **VISION)
    return transformers.AutoModelForImageTextToText.from_config(config)


def to_gguf(config, tensors):
    """The pattern is a period, as in the first published files. The converter makes up weights for two norms."""
    config = config["text_config"]
    layers, head_dim = config["num_hidden_layers"], config["head_dim"]
    header = usual_header(config) | {
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": 4,
        "final_logit_softcapping": config["final_logit_softcapping"],
        "logit_scale": config["output_multiplier"],
    }
    text = {name.replace("language_model.", ""): values for name, values in tensors.items() if "vision" not in name}
    for name, values in text.items():
        if name.endswith("layernorm.weight"):
            text[name] = values + 1
        elif ".q_proj." in name or ".k_proj." in name:
            text[name] = with_paired_rows(values, head_dim)
    for index in range(layers):
        text[f"blk.{index}.attn_gate.weight"] = text.pop(f"model.layers.{index}.self_attn.gate_proj.weight")
        text[f"blk.{index}.attn_q_norm.weight"] = np.full(head_dim, config["qk_scale_factor"], np.float32)
        text[f"blk.{index}.attn_k_norm.weight"] = np.ones(head_dim, np.float32)
    return "muse-glimmer", header, with_gguf_names(text, "gemma3", layers)  # the other names are Gemma 3's


CASES = [Case("Muse Glimmer", "muse_glimmer_text", SETTINGS, to_gguf, VARIATIONS, build=build)]
