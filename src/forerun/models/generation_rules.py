"""The keys of a generation config that belong to the model, as its end tokens do, and so hold on every path.

The keys that an option can override are in `sampling/defaults.py`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from forerun.errors import ForerunError, check_integer, check_number
from forerun.models.model import Model

Tokens = tuple[int, ...]
Item = TypeVar("Item")

# Keys that change the answer in a way that Forerun lacks, each with the value that turns it off.
UNSUPPORTED: dict[str, Any] = {
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
    "token_healing": False,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
    "return_timestamps": False,  # Whisper's
    "no_speech_threshold": None,  # likewise
}
_LARGEST_BIAS = 1e30  # well inside float32, so that a sum of biases is too


@dataclass(frozen=True)
class GenerationRules:
    """The names are transformers', but for llama.cpp's `penalty_last_n`."""

    # What a sequence's last token gets, by the tokens that must precede it. Minus infinity bans it.
    # This gathers suppress_tokens, bad_words_ids and sequence_bias.
    bias_after: Mapping[Tokens, Mapping[int, float]]
    begin_suppress_tokens: Tokens
    forced_bos_token_id: Tokens
    forced_eos_token_id: Tokens
    no_repeat_ngram_size: int
    encoder_no_repeat_ngram_size: int
    min_length: int  # with the prompt
    penalty_last_n: int | None  # how far back the repetition penalty looks, if not over the whole text
    stop_strings: tuple[str, ...]

    @cached_property
    def prefix_lengths(self) -> list[int]:
        return sorted({len(prefix) for prefix in self.bias_after if prefix})


_rules: WeakKeyDictionary[Model, GenerationRules] = WeakKeyDictionary()


def generation_rules(model: Model) -> GenerationRules:
    """Only a model that answers is asked for these, so a draft model's config is never refused."""
    if model not in _rules:
        try:
            _rules[model] = parse_rules(model.generation_config, model.vocab_size, model.end_tokens)
        except ForerunError as error:
            raise ForerunError(
                f"the generation config of {model.name} cannot be followed ({error}): "
                "correct or remove that key in a copy of the model"
            ) from None
    return _rules[model]


def parse_rules(config: Mapping[str, Any], vocab_size: int, end_tokens: frozenset[int]) -> GenerationRules:
    for key, off in UNSUPPORTED.items():
        if config.get(key) not in (None, off):
            raise ForerunError(f"Forerun lacks {key}")

    def count(key: str, least: int = 0) -> int:
        return 0 if config.get(key) is None else check_integer(key, config[key], least)

    def known_tokens(key: str) -> Tokens:
        # transformers and llama.cpp pass over ids that the model lacks.
        return tuple(token for token in _tokens(key, config.get(key), least=-(2**31)) if 0 <= token < vocab_size)

    def forced_tokens(key: str) -> Tokens:
        return _each(config.get(key), lambda token: check_integer(key, token, 0, vocab_size - 1))

    biases = dict(_each(config.get("sequence_bias"), _sequence_and_bias))
    for word in _each(config.get("bad_words_ids"), lambda word: _tokens("bad_words_ids", word)):
        if len(word) > 1 or end_tokens.isdisjoint(word):  # as in transformers, a bad word never bans the end
            biases[word] = -math.inf
    biases |= {(token,): -math.inf for token in known_tokens("suppress_tokens")}
    bias_after: dict[Tokens, dict[int, float]] = {}
    for sequence, bias in biases.items():
        if sequence and sequence[-1] < vocab_size:
            bias_after.setdefault(sequence[:-1], {})[sequence[-1]] = bias

    window = count("penalty_last_n", least=-1)
    return GenerationRules(
        bias_after=bias_after,
        begin_suppress_tokens=known_tokens("begin_suppress_tokens"),
        forced_bos_token_id=forced_tokens("forced_bos_token_id"),
        forced_eos_token_id=forced_tokens("forced_eos_token_id"),
        no_repeat_ngram_size=count("no_repeat_ngram_size"),
        encoder_no_repeat_ngram_size=count("encoder_no_repeat_ngram_size"),
        min_length=count("min_length") if config.get("min_new_tokens") is None else 0,
        penalty_last_n=window if window > 0 else None,
        stop_strings=_each(config.get("stop_strings"), _stop_string),
    )


def _each(value: Any, parse: Callable[[Any], Item]) -> tuple[Item, ...]:
    """A key holds a list, or one item."""
    if value is None:
        return ()
    return tuple(map(parse, value if isinstance(value, list) else [value]))


def _tokens(key: str, value: Any, least: int = 0) -> Tokens:
    return _each(value, lambda token: check_integer(f"a token in {key}", token, least))


def _sequence_and_bias(pair: Any) -> tuple[Tokens, float]:
    if not isinstance(pair, list) or len(pair) != 2:
        raise ForerunError(f"sequence_bias must list pairs of token ids and a bias, not {pair!r:.60}")
    sequence, bias = pair
    if bias != -math.inf:
        bias = check_number("a bias in sequence_bias", bias, -_LARGEST_BIAS, _LARGEST_BIAS)
    return _tokens("sequence_bias", sequence), bias


def _stop_string(text: Any) -> str:
    if not isinstance(text, str) or not text:
        raise ForerunError(f"stop_strings must list strings that are not empty, not {text!r:.60}")
    return text
