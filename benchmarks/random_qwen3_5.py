"""Writes a GGUF file with the shape of Qwen3.5-0.8B and random weights, to time engines on.

    python benchmarks/random_qwen3_5.py PATH_TO_LLAMA_CPP OUT.gguf

Its tokenizer is llama.cpp's test vocabulary for that family, padded to the model's size. It is written in float16, for
`llama-quantize` to take further.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

VOCABULARY = 248320
WIDTH = 1024
MLP = 3584
LAYERS = 24
HEADS = 8
KV_HEADS = 2
HEAD_DIM = 256
LINEAR_HEADS = 16
LINEAR_DIM = 128
TAPS = 4
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
HEADER = {
    "context_length": 262144,
    "embedding_length": WIDTH,
    "feed_forward_length": MLP,
    "block_count": LAYERS,
    "full_attention_interval": 4,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KV_HEADS,
    "attention.key_length": HEAD_DIM,
    "attention.value_length": HEAD_DIM,
    "rope.dimension_count": HEAD_DIM // 4,
    "ssm.conv_kernel": TAPS,
    "ssm.state_size": LINEAR_DIM,
    "ssm.group_count": LINEAR_HEADS,
    "ssm.time_step_rank": LINEAR_HEADS,
    "ssm.inner_size": LINEAR_HEADS * LINEAR_DIM,
}


def shapes_in_layer(layer: int) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {"attn_norm.weight": (WIDTH,), "post_attention_norm.weight": (WIDTH,)}
    shapes |= {"ffn_gate.weight": (MLP, WIDTH), "ffn_up.weight": (MLP, WIDTH), "ffn_down.weight": (WIDTH, MLP)}
    if layer % 4 == 3:
        return shapes | {
            "attn_q.weight": (2 * HEADS * HEAD_DIM, WIDTH),
            "attn_k.weight": (KV_HEADS * HEAD_DIM, WIDTH),
            "attn_v.weight": (KV_HEADS * HEAD_DIM, WIDTH),
            "attn_output.weight": (WIDTH, HEADS * HEAD_DIM),
            "attn_q_norm.weight": (HEAD_DIM,),
            "attn_k_norm.weight": (HEAD_DIM,),
        }
    inner = LINEAR_HEADS * LINEAR_DIM
    return shapes | {
        "attn_qkv.weight": (3 * inner, WIDTH),
        "attn_gate.weight": (inner, WIDTH),
        "ssm_alpha.weight": (LINEAR_HEADS, WIDTH),
        "ssm_beta.weight": (LINEAR_HEADS, WIDTH),
        "ssm_conv1d.weight": (3 * inner, TAPS),
        "ssm_dt.bias": (LINEAR_HEADS,),
        "ssm_a": (LINEAR_HEADS,),
        "ssm_norm.weight": (LINEAR_DIM,),
        "ssm_out.weight": (WIDTH, inner),
    }


def tensors() -> Iterator[tuple[str, NDArray[Any]]]:
    rng = np.random.default_rng(0)
    shapes = {"token_embd.weight": (VOCABULARY, WIDTH), "output_norm.weight": (WIDTH,)} | {
        f"blk.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in shapes_in_layer(layer).items()
    }
    for name, shape in shapes.items():
        if len(shape) == 1:
            yield name, np.full(shape, -0.1 if name.endswith("ssm_a") else 1, np.float32)
        else:
            values = (rng.random(shape, np.float32) - 0.5) * (12 / shape[1]) ** 0.5
            yield name, values if "conv" in name else values.astype(np.float16)


def write_vocabulary(writer: Any, path: Path) -> None:
    fields = {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}
    tokens = fields["tokenizer.ggml.tokens"]
    padding = [f"Ġword{number}" for number in range(VOCABULARY - len(tokens))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list(tokens + padding)
    writer.add_token_types(fields["tokenizer.ggml.token_type"] + [gguf.TokenType.NORMAL.value] * len(padding))
    writer.add_token_merges(fields["tokenizer.ggml.merges"])
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_add_bos_token(False)
    writer.add_chat_template(TEMPLATE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_cpp", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    writer = gguf.GGUFWriter(arguments.out, "qwen35")
    for key, value in HEADER.items():
        writer.add_uint32(f"qwen35.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e7)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    write_vocabulary(writer, arguments.llama_cpp / "models/ggml-vocab-qwen35.gguf")
    for name, values in tensors():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
