"""A GGUF header's sampling keys, under the names of a generation config."""

from collections.abc import Mapping
from typing import Any

_PREFIX = "general.sampling."
_RENAMED = {"temp": "temperature", "penalty_repeat": "repetition_penalty", "sequence": "sampler_sequence"}
_USUAL_SEQUENCE = "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature"  # llama.cpp's default


def as_generation_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Only translates. Values are checked where they are used, so a draft model's cannot stop a load."""
    stated = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    config = {_RENAMED.get(name, name): value for name, value in stated.items()}
    suppressed = metadata.get("tokenizer.ggml.suppress_tokens")
    if suppressed is not None:
        config["suppress_tokens"] = suppressed

    temperature = config.get("temperature")
    if isinstance(temperature, float) and temperature < 0:  # greedy in llama.cpp
        config["temperature"] = 0
    sequence = config.get("sampler_sequence") or _USUAL_SEQUENCE
    if sequence == _USUAL_SEQUENCE:
        config.pop("sampler_sequence", None)
    if config.get("penalty_last_n") == 0 or "penalties" not in str(sequence).split(";"):
        config.pop("repetition_penalty", None)
    return config
