"""Which tokens and strings end a request."""

from typing import NamedTuple

from forerun.models.generation_rules import generation_rules
from forerun.models.model import Model
from forerun.sampling.options import Sampling


class Stops(NamedTuple):
    end_tokens: frozenset[int]  # these end it anywhere
    strings: tuple[str, ...] = ()
    # A grammar for tools allows free text too. There, these tokens and the strings count only outside a call.
    tokens_outside_values: frozenset[int] = frozenset()


def choose_stops(model: Model, sampling: Sampling, has_grammar: bool, ignore_end: bool) -> Stops:
    if sampling.json_mode or sampling.json_schema is not None or sampling.regex is not None:
        return Stops(model.end_tokens)  # the whole answer is one value, which a stop could only cut
    model_strings = () if ignore_end else generation_rules(model).stop_strings
    strings = tuple(sampling.stop) + model_strings
    # A special token never reaches the text, so a stop string that names one stands for the token.
    special = model.tokenizer.special_ids
    named = [special[text] for text in strings if special.get(text, model.vocab_size) < model.vocab_size]
    tokens = frozenset([*sampling.stop_token_ids, *named])
    if has_grammar:
        return Stops(model.end_tokens, strings, tokens)
    return Stops(tokens if ignore_end else model.end_tokens | tokens, strings)
