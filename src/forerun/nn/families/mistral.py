"""Mistral: Llama with a sliding window in every layer."""

from forerun.nn.families.llama import Llama


class Mistral(Llama):
    model_type = "mistral"
    keys = ("hidden_act",)
    defaults = {"max_position_embeddings": 2**17, "sliding_window": 4096, "num_key_value_heads": 8}
    gguf_architecture = None  # its files are Llama's

    def slides(self, index: int) -> bool:
        return True
