"""Granite 3: Llama with multipliers on the embeddings, scores, residuals and logits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from forerun.errors import check_number
from forerun.nn.families.hybrid import LINEAR, has_tensor, layers_with
from forerun.nn.families.llama import Llama
from forerun.nn.layers import Attention, Embedding, Head, Residual, Sublayer
from forerun.nn.rope import FULL
from forerun.nn.settings import Settings

_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")


class Granite(Llama):
    model_type = "granite"
    keys: ClassVar[tuple[str, ...]] = (*Llama.keys, *_MULTIPLIERS)
    gguf_architecture = "granite"
    # llama.cpp's three architectures for Granite share these keys, and a Granite 4 may come as any of them.
    gguf_keys = {
        "embedding_scale": "embedding_multiplier",
        "attention.scale": "attention_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_shared_feed_forward_length": "shared_intermediate_size",
        "ssm.conv_kernel": "mamba_d_conv",
        "ssm.state_size": "mamba_d_state",
        "ssm.group_count": "mamba_n_groups",
        "ssm.time_step_rank": "mamba_n_heads",
        "ssm.inner_size": "mamba_width",
    }

    @classmethod
    def settings_from_gguf(cls, settings: Settings, header: Mapping[str, Any]) -> None:
        for key in _MULTIPLIERS:
            if settings.get(key) == 0:  # to llama.cpp, off
                del settings[key]
        settings.setdefault("attention_multiplier", settings["head_dim"] ** -0.5)
        attends = layers_with(settings, "num_key_value_heads")
        has_rope = header.get("rope.scaling.finetuned", True)  # llama.cpp's switch for it
        is_granite_4 = not all(attends) or not has_rope or settings.get("shared_intermediate_size")
        if is_granite_4 or cls.model_type == "granitemoehybrid":
            has_experts = settings.setdefault("num_local_experts", 0)
            settings.setdefault("shared_intermediate_size", 0 if has_experts else settings.get("intermediate_size"))
            settings.update(
                model_type="granitemoehybrid",
                layer_types=[FULL if is_attention else LINEAR for is_attention in attends],
                position_embedding_type="rope" if has_rope else None,
                attention_bias=has_tensor(settings, "attn_output.bias"),
                mamba_conv_bias=has_tensor(settings, "ssm_conv1d.bias"),
            )

    def embedding(self) -> Embedding:
        embedding = super().embedding()
        embedding.scale = self._multiplier("embedding_multiplier")
        return embedding

    def head(self) -> Head:
        head = super().head()
        head.scale = 1 / self._multiplier("logits_scaling")
        return head

    def layer(self, name: str, index: int) -> list[Sublayer]:
        scale = self._multiplier("residual_multiplier")
        return [
            Residual(self.norm(f"{name}.input_layernorm"), self.mixer(name, index), scale=scale),
            Residual(self.norm(f"{name}.post_attention_layernorm"), self.feed_forward(name, index), scale=scale),
        ]

    def mixer(self, layer: str, index: int) -> Sublayer:
        return self.attention(f"{layer}.self_attn", index)

    def attention(self, name: str, index: int, inputs: int | None = None) -> Attention:
        attention = super().attention(name, index, inputs)
        attention.scoring = replace(attention.scoring, scale=self._multiplier("attention_multiplier"))
        return attention

    def _multiplier(self, key: str) -> float:
        return check_number(key, self.settings.get(key, 1), 1e-6, 1e6)
