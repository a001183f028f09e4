"""Tiny random models of the families with experts, recurrent layers or several kinds of attention.

Each module here has a list `CASES`, and test_family_cases.py puts every case through the same tests.
"""

import importlib
import json
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import gguf
import numpy as np
import torch
import transformers
from safetensors.numpy import load_file
from tiny import END, VOCABULARY, write_tokenizer
from tiny_gguf import Type, finish, quantised, write_vocabulary

SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,
    "eos_token_id": END,
    "pad_token_id": None,
    "bos_token_id": None,
}
_USUAL_HEADER = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    model_type: str  # of the text model
    settings: dict  # over SHAPE
    # From its config and tensors to a GGUF file's architecture, header and tensors, as llama.cpp's converter does it.
    to_gguf: Callable | None = None
    variations: dict = field(default_factory=dict)  # values for other keys, from which seeded configs are drawn
    harmless: tuple = ()  # keys of transformers' config class that cannot change the logits of a text
    outer: tuple | None = None  # the type of the multimodal model around it, and that model's other settings
    for_converter: dict = field(default_factory=dict)  # settings that llama.cpp's converter needs
    build: Callable = transformers.AutoModelForCausalLM.from_config

    def config(self, **changes):
        return transformers.AutoConfig.for_model(self.model_type, **SHAPE | self.settings | changes)

    def write(self, folder, seed=0, **changes):
        """Returns transformers' model."""
        torch.manual_seed(seed)
        return save_stirred(self.build(self.config(**changes)), folder)

    def write_outer(self, folder):
        torch.manual_seed(0)
        model_type, settings = self.outer
        config = transformers.AutoConfig.for_model(model_type, text_config=self.config().to_dict(), **settings)
        return save_stirred(transformers.AutoModelForImageTextToText.from_config(config), folder)

    def write_gguf(self, folder, path, kinds=(Type.F32,)):
        """Large matrices take `kinds` in turn."""
        config = json.loads((folder / "config.json").read_text())
        architecture, header, tensors = self.to_gguf(config, load_file(folder / "model.safetensors"))
        writer = gguf.GGUFWriter(path, architecture)
        for key, value in header.items():
            writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
        write_vocabulary(writer)
        rng = np.random.default_rng(0)
        for index, (name, values) in enumerate(sorted(tensors.items())):
            kind = kinds[index % len(kinds)]
            is_small = values.ndim == 1 or re.search(r"\.bias$|conv|gate_inp|norm", name)
            if is_small or values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
                kind = Type.F32
            rows = quantised(np.ascontiguousarray(values).reshape(-1, values.shape[-1]), kind, rng)
            writer.add_tensor(name, rows.reshape(*values.shape[:-1], -1), raw_dtype=kind)
        finish(writer)
        return path


def save_stirred(model, folder):
    """Weights that start as constants get noise, so that leaving one out changes the logits."""
    with torch.no_grad():
        for weights in model.state_dict().values():
            if weights.is_floating_point() and (weights.ndim == 1 or weights.min() == weights.max()):
                weights += 0.2 * torch.randn_like(weights)
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model.eval()


def usual_header(config):
    header = {key: config[setting] for key, setting in _USUAL_HEADER.items() if config.get(setting)}
    if theta := (config.get("rope_parameters") or {}).get("rope_theta"):
        header["rope.freq_base"] = float(theta)
    return header


def with_gguf_names(tensors, architecture, layers):
    """Separate experts are stacked first. A name that the gguf package does not know stays as it is."""
    stacks = {}
    for name in sorted(tensors, key=lambda name: (len(name), name)):
        stacks.setdefault(re.sub(r"(?<=experts\.)\d+\.", "", name), []).append(name)
    (number,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, layers)
    return {
        names.get_name(name, (".weight", ".bias")) or name: (
            tensors[name] if name in tensors else np.stack([tensors[member] for member in members])
        )
        for name, members in stacks.items()
    }


def with_paired_rows(matrix, head_dim):
    """Queries or keys, for RoPE on neighbouring pairs in place of the halves of a head."""
    return matrix.reshape(-1, 2, head_dim // 2, *matrix.shape[1:]).swapaxes(1, 2).reshape(matrix.shape)


def all_cases():
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {case.name: case for module in modules for case in module.CASES}
