"""Tiny models written as GGUF by the gguf library."""

import json

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file
from tiny import END, TEMPLATE, byte_tokenizer, reference

Type = gguf.GGMLQuantizationType
_ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}
# The library cannot make these. Random bytes do, with scales at these offsets that give weights of about 0.1.
_RANDOM_SCALES = {
    Type.Q4_K: {0: 4e-4, 2: 3e-3},
    Type.Q5_K: {0: 2e-4, 2: 3e-3},
    Type.Q6_K: {208: 7e-5},
    Type.Q3_K: {108: 2e-3},
    Type.Q2_K: {80: 7e-3, 82: 1e-2},
    Type.IQ4_NL: {0: 1.5e-3},
    Type.IQ4_XS: {0: 7e-5},
    Type.IQ3_S: {0: 7e-4},
    Type.IQ3_XXS: {0: 7e-4},
    Type.IQ2_S: {0: 2e-3},
    Type.IQ2_XS: {0: 2e-3},
    Type.IQ2_XXS: {0: 2e-3},
    Type.IQ1_S: {0: 1e-2},
    Type.IQ1_M: {},
    Type.NVFP4: {},
}
QUANTISED_TYPES = (
    *(Type.Q8_0, Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q2_K, Type.Q3_K, Type.Q4_K, Type.Q5_K, Type.Q6_K),
    *(Type.MXFP4, Type.IQ4_NL, Type.IQ4_XS, Type.IQ3_S, Type.IQ3_XXS),
    *(Type.IQ2_S, Type.IQ2_XS, Type.IQ2_XXS, Type.IQ1_S, Type.IQ1_M, Type.NVFP4),
)


def quantised(values, kind, rng):
    if kind not in _RANDOM_SCALES:
        return gguf.quantize(values, kind)
    weights_in_a_block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (values.size // weights_in_a_block, block_bytes), np.uint8)
    if kind == Type.IQ1_M:  # its scale is in pieces, and these have the sign and the exponent
        blocks[:, 55] = blocks[:, 55] & 15 | 0x20
        blocks[:, 53] &= 0x3F
    if kind == Type.NVFP4:  # its four scales are 8-bit floats
        blocks[:, :4] = 8 + blocks[:, :4] % 16
    for offset, scale in _RANDOM_SCALES[kind].items():
        blocks[:, offset : offset + 2] = (scale * rng.uniform(0.5, 1.5, (len(blocks), 1))).astype("<f2").view(np.uint8)
    return blocks.reshape(len(values), -1)


def write_gguf(folder, path, kinds=(Type.F32,), dequantised=None, tensors_in_a_file=0, **metadata):
    """Matrices take `kinds` in turn. The values that they then stand for go to the folder `dequantised`."""
    model, config = reference(folder), json.loads((folder / "config.json").read_text())
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_in_a_file)
    head_dim = model.model.layers[0].self_attn.head_dim
    _write_shape(writer, config, head_dim, model.model.rotary_emb)
    write_vocabulary(writer)
    for key, value in metadata.items():
        writer.kv_data[0].pop(key, None)
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    (number,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, rng = gguf.get_tensor_name_map(number, config["num_hidden_layers"]), np.random.default_rng(0)
    tensors, matrices = load_file(folder / "model.safetensors"), 0
    for key, values in sorted(tensors.items()):
        name = "output.weight" if key == "lm_head.weight" else names.get_name(key, try_suffixes=(".weight", ".bias"))
        order = np.arange(len(values))
        if architecture in ("llama", "smollm3", "granite") and name.split(".")[-2] in ("attn_q", "attn_k"):
            order = order.reshape(-1, 2, head_dim // 2).swapaxes(1, 2).reshape(-1)
        if values.ndim == 1:
            writer.add_tensor(name, values[order] + np.float32("gemma" in architecture and "norm" in name))
            continue
        kind, matrices = kinds[matrices % len(kinds)], matrices + 1
        data = quantised(values, kind, rng)
        writer.add_tensor(name, data[order], raw_dtype=kind)
        tensors[key] = gguf.dequantize(data, kind).astype(np.float32)
    finish(writer)
    if dequantised:
        save_file(tensors, dequantised / "model.safetensors", {"format": "pt"})
    return path


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write_shape(writer, config, head_dim, rotary):
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_dim)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(head_dim * rope.get("partial_rotary_factor", 1)))
    for key in ("sliding_window", "attn_logit_softcapping", "final_logit_softcapping"):
        if config.get(key):
            getattr(writer, f"add_{key}")(config[key])
    if config["model_type"] == "granite":
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "longrope":
        writer.add_rope_scaling_attn_factors(rotary.attention_scaling)
        writer.add_tensor("rope_factors_short.weight", np.float32(rope["short_factor"]))
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** (-np.arange(0, head_dim, 2) / head_dim)
        writer.add_tensor("rope_freqs.weight", np.float32(plain / rotary.inv_freq.numpy()))


def write_vocabulary(writer):
    ids = byte_tokenizer().get_vocab()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([1] * 256 + [3, 3])
    writer.add_eos_token_id(END)
    writer.add_chat_template(TEMPLATE)
