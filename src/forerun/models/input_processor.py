"""Turns any prompt into the tokens that a model continues, and what it takes beside them."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from forerun.errors import ForerunError, TooLongError, first_line
from forerun.models.generation_rules import generation_rules
from forerun.models.images import has_images, read_messages
from forerun.models.inputs import Attachment, ModelInput
from forerun.models.model import Model
from forerun.models.sound import read_sound
from forerun.models.tokenizer import Prompt as TextPrompt
from forerun.models.tokenizer_config import read_template_files

Prompt = TextPrompt | os.PathLike[str]
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "added_tokens.json",
    "chat_template.json",
)


class InputProcessor:
    def __init__(self, model: Model) -> None:
        """Raises if the model's generation config cannot be followed."""
        self._model = model
        generation_rules(model)

    def read(self, prompt: Prompt | ModelInput, context: int) -> ModelInput:
        """Raises ForerunError if the model cannot take the prompt, or TooLongError if the context cannot hold it."""
        model_input = prompt if isinstance(prompt, ModelInput) else self._read(prompt, context)
        check_prompt(model_input.tokens, self._model.vocab_size, context)
        return model_input

    def _read(self, prompt: Prompt, context: int) -> ModelInput:
        model = self._model
        traits = self._model.traits
        if isinstance(prompt, os.PathLike):
            if not traits.sound_bins:
                raise ForerunError(f"{model.name} does not take a sound file: give a string, messages or token ids")
            return read_sound(prompt, self._processor, self._decoder_start, model.generation_config)
        if traits.sound_bins:
            raise ForerunError(f"{model.name} takes only sound: use forerun generate --file, or give Engine a Path")
        messages: Any = prompt
        if has_images(prompt):
            if not traits.placeholders:
                raise ForerunError(f"{model.name} does not take images here: choose a vision model, on backend torch")
            if not all(isinstance(message, Mapping) for message in messages):
                raise ForerunError("every message needs a 'role' and a 'content'")
            return read_messages(messages, self._processor)
        if not traits.has_encoder:
            return ModelInput(model.tokenizer.encode(prompt, context))
        tokens = model.tokenizer.encode(prompt, model.context)
        check_prompt(tokens, model.vocab_size, model.context)
        return ModelInput([self._decoder_start], Attachment({"input_ids": [tokens]}, tokens))

    @property
    def _decoder_start(self) -> int:
        start = self._model.generation_config.get("decoder_start_token_id", self._model.traits.decoder_start)
        if not isinstance(start, int):
            raise ForerunError(f"{self._model.name} names no decoder_start_token_id: add it to its config")
        return start

    @cached_property
    def _processor(self) -> Any:
        import transformers

        repository = self._model.repository
        assert repository
        for name in _PROCESSOR_FILES:
            repository.fetch(name, missing_ok=True)
        kind = transformers.AutoFeatureExtractor if self._model.traits.sound_bins else transformers.AutoProcessor
        try:
            processor = kind.from_pretrained(repository.folder, trust_remote_code=False)
        except Exception as error:  # each processor raises its own
            raise ForerunError(f"cannot load the processor of {self._model.name}: {first_line(error)}") from None
        adapter = self._model.adapter
        template = read_template_files(adapter).get("default") if adapter else None
        if template:
            processor.chat_template = template
        return processor


def check_prompt(prompt: Sequence[int], vocab_size: int, context: int) -> None:
    if len(prompt) >= context:
        raise TooLongError(
            f"the prompt has {len(prompt)} tokens and the context holds {context}, answer included: shorten the prompt"
        )
    check_ids("the prompt", prompt, vocab_size)


def check_ids(name: str, tokens: Sequence[int], vocab_size: int) -> None:
    if not tokens:
        return
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < vocab_size:
            raise ForerunError(f"{name} has the token id {token}: this model's ids run from 0 to {vocab_size - 1}")
