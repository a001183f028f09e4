"""A sound file as Whisper's input."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from forerun.errors import ForerunError, first_line
from forerun.models.inputs import Attachment, ModelInput, Opening


def read_sound(path: os.PathLike[str], extractor: Any, start: int, config: Mapping[str, Any]) -> ModelInput:
    features = extractor(_samples(path, extractor), sampling_rate=extractor.sampling_rate, return_tensors="np")
    try:
        opening = _opening(config)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ForerunError(
            f"the model's generation config has a wrong language, task or forced_decoder_ids ({first_line(error)}): "
            "correct it in a copy of generation_config.json"
        ) from None
    return ModelInput([start], Attachment({"input_features": features["input_features"]}), opening)


def _opening(config: Mapping[str, Any]) -> Opening:
    """The language, which the model detects unless its config names one, the task, and the mark for no timestamps."""
    language = config.get("language")
    task = config.get("task")
    choices: dict[int, list[int]] = {}  # by position
    if config.get("is_multilingual", True) and config.get("lang_to_id") and config.get("task_to_id"):
        languages = config["lang_to_id"]
        choices[1] = [languages[_language_token(language)]] if language else list(languages.values())
        choices[2] = [config["task_to_id"][task or "transcribe"]]
    if not language and not task:  # older configs give the tokens themselves
        choices |= {at: [token] for at, token in config.get("forced_decoder_ids") or () if token is not None}
    opening = [choices[position] for position in sorted(choices)]
    no_timestamps = config.get("no_timestamps_token_id")
    if no_timestamps is not None and [no_timestamps] not in opening:
        opening.append([no_timestamps])
    return opening


def _language_token(language: str) -> str:
    """From a name, a code or the token itself."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    name = language.lower().strip("<|>")
    return f"<|{TO_LANGUAGE_CODE.get(name, name)}|>"


def _samples(path: os.PathLike[str], extractor: Any) -> Any:
    import soundfile
    import soxr

    name = os.fspath(path)
    longest = extractor.chunk_length
    try:
        with open(path, "rb") as file, soundfile.SoundFile(file) as sound:  # noqa: PTH123
            rate = sound.samplerate
            samples = sound.read(min(sound.frames, longest * rate + 1), dtype="float32", always_2d=True).mean(axis=1)
    except OSError as error:
        raise ForerunError(f"cannot read {name}: {error.strerror or first_line(error)}") from None
    except soundfile.SoundFileError:
        raise ForerunError(
            f"{name} is not a sound file that can be read: convert it to WAV, FLAC, Ogg or MP3"
        ) from None
    if len(samples) > longest * rate:
        raise ForerunError(f"{name} is longer than the {longest} seconds that the model hears at once: cut it up")
    if not len(samples) or not np.isfinite(samples).all():
        raise ForerunError(f"{name} is empty or damaged: record it again")
    return samples if rate == extractor.sampling_rate else soxr.resample(samples, rate, extractor.sampling_rate)
