"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases and a clamped SwiGLU."""

from collections.abc import Mapping
from typing import Any

from forerun.errors import check_number
from forerun.nn.experts import MoE, count_and_top_k, router
from forerun.nn.families.llama import Llama
from forerun.nn.layers import Attention
from forerun.nn.ops import Experts, Gating, Routing
from forerun.nn.settings import Settings
from forerun.nn.weights import Part, Weight

_USUAL_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Llama):
    model_type = "gpt_oss"
    keys = ("attention_bias", "num_local_experts", "num_experts", "num_experts_per_tok", "swiglu_alpha", "swiglu_limit")
    defaults = {
        "vocab_size": 201088,
        "head_dim": 64,
        "num_key_value_heads": 8,
        "sliding_window": 128,
        "max_position_embeddings": 2**17,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "attention_bias": True,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    }
    gguf_architecture = "gpt-oss"
    gguf_keys = {
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "intermediate_size",
    }
    gguf_tensors = {"self_attn.sinks": "attn_sinks.weight"}
    gguf_interleaves_rope = False

    def __init__(self, config: Mapping[str, Any]) -> None:
        config = dict(config)
        quantization = config.get("quantization_config")
        self.is_mxfp4 = isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4"
        if self.is_mxfp4:
            del config["quantization_config"]
        if config.get("rope_parameters") is None:
            config["rope_parameters"] = _USUAL_ROPE
        if "num_experts" in config:  # transformers takes either name
            config["num_local_experts"] = config["num_experts"]
        super().__init__(config)

    @classmethod
    def settings_from_gguf(cls, settings: Settings, header: Mapping[str, Any]) -> None:
        settings["rope_parameters"] = {"rope_type": "default"}  # unless the header has a scaling
        if settings["rope_scaling"]:
            settings["rope_scaling"]["truncate"] = False  # as the model was trained; a header has no key for it

    def slides(self, index: int) -> bool:
        period = self.settings.size("sliding_window_pattern", 2)  # only a GGUF header can set it
        return (index + 1) % period != 0

    def attention(self, name: str, index: int, inputs: int | None = None) -> Attention:
        attention = super().attention(name, index, inputs)
        attention.sinks = Weight(f"{name}.sinks", (self.heads,))
        return attention

    def feed_forward(self, layer: str, index: int) -> MoE:
        name = f"{layer}.mlp.experts"
        count, top_k = count_and_top_k(self.settings, "num_local_experts")
        inner, width = self.mlp_size, self.hidden_size
        gates = range(0, 2 * inner, 2)  # the gate and up projections take turns in one tensor
        ups = range(1, 2 * inner, 2)
        gate, gate_bias = self._projection(
            f"{name}.gate_proj", f"{name}.gate_up_proj", (count, 2 * inner, width), gates
        )
        up, up_bias = self._projection(f"{name}.up_proj", f"{name}.gate_up_proj", (count, 2 * inner, width), ups)
        down, down_bias = self._projection(
            f"{name}.down_proj", f"{name}.down_proj", (count, width, inner), range(width)
        )
        gating = Gating(
            "silu",
            limit=check_number("swiglu_limit", self.settings["swiglu_limit"], 1e-6, 1e30),
            slope=check_number("swiglu_alpha", self.settings["swiglu_alpha"], 1e-3, 1e3),
            value_offset=1,
        )
        return MoE(
            router=router(f"{layer}.mlp.router", width, count, bias=True),
            experts=Experts(gate, up, down, Routing(top_k), gating, gate_bias, up_bias, down_bias),
        )

    def _projection(self, name: str, stored: str, shape: tuple[int, int, int], kept: range) -> tuple[Weight, Weight]:
        """The experts' matrices and biases, for some outputs of a stored projection of this shape."""
        count, outputs, inputs = shape
        in_floats = Part(stored, (count, inputs, outputs), columns=kept, transposed=True)
        in_mxfp4 = Part(f"{stored}_blocks", shape, rows=kept)
        matrices = Weight(
            f"{name}.weight",
            (count, len(kept), inputs),
            keeps_type=self.is_mxfp4,
            declared_format="mxfp4" if self.is_mxfp4 else None,
            parts=(in_mxfp4, in_floats) if self.is_mxfp4 else (in_floats,),
        )
        biases = Part(f"{stored}_bias", (count, outputs), columns=kept)
        return matrices, Weight(f"{name}.bias", (count, len(kept)), parts=(biases,))
