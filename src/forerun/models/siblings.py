"""The usual draft model for each family."""

import os
import re

# The start of a model's own name, its sibling for a base model, and the suffix that makes that a chat model.
_SIBLINGS = (
    (r"smollm2-(360m|1\.7b)", "HuggingFaceTB/SmolLM2-135M", "-Instruct"),
    (r"qwen2\.5-coder-(3|7|14|32)b", "Qwen/Qwen2.5-Coder-0.5B", "-Instruct"),
    (r"qwen2\.5-(3|7|14|32|72)b", "Qwen/Qwen2.5-0.5B", "-Instruct"),
    (r"qwen2-(7|72)b", "Qwen/Qwen2-0.5B", "-Instruct"),
    (r"qwen3-(4|8|14|32)b", "Qwen/Qwen3-0.6B", ""),
    (r"(meta-)?llama-3(\.[1-3])?-(3|8|70)b", "meta-llama/Llama-3.2-1B", "-Instruct"),
    # These have no small model of their own, so the drafts cross from another vocabulary.
    (r"smollm3-3b", "HuggingFaceTB/SmolLM2-135M-Instruct", ""),
    (r"mistral-(7b|nemo|small)|phi-3(\.5)?-(mini|medium)", "HuggingFaceTB/SmolLM2-135M", "-Instruct"),
    (r"gpt2(-medium|-large|-xl)?$", "distilbert/distilgpt2", ""),
    (r"flan-t5-(base|large|xl|xxl)$", "google/flan-t5-small", ""),
    (r"whisper-(small|medium|large|large-v2)$", "openai/whisper-tiny", ""),
    (r"gemma-2-(9|27)b", "google/gemma-2-2b", "-it"),
    (r"gemma-3-(4|12|27)b", "google/gemma-3-270m", "-it"),
)


def small_sibling(name: str) -> str | None:
    """A model on disk gets none: it is not expected to start a download."""
    if os.path.lexists(os.path.expanduser(name)):  # noqa: PTH111
        return None
    short_name = name.lower().partition("@")[0].split("/")[:2][-1]  # without its owner, revision or file
    for pattern, sibling, chat_suffix in _SIBLINGS:
        if re.match(pattern, short_name):
            return sibling + chat_suffix if chat_suffix.lower() in short_name else sibling
    return None
