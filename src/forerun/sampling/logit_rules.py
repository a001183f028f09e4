"""Applies a model's forced tokens, bans and biases to the logits along a branch of a draft tree."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.models.generation_rules import GenerationRules, Tokens
from forerun.models.inputs import ModelInput, Opening
from forerun.tree import Branch, Floats


class TokenBias(NamedTuple):
    tokens: NDArray[np.intp]  # each one once
    values: Floats  # minus infinity bans

    @classmethod
    def total(cls, *biases: Iterable[tuple[int, float]]) -> "TokenBias":
        sums: dict[int, float] = defaultdict(float)
        for pairs in biases:
            for token, bias in pairs:
                sums[token] += bias
        return cls(np.array(list(sums), np.intp), np.array(list(sums.values()), np.float32))

    def add_to(self, logits: Floats) -> None:
        with np.errstate(invalid="ignore"):  # a drafter's logit may be infinite
            logits[self.tokens] += self.values


class LogitRules:
    """One request's view of the rules. Each result depends only on the text up to the node."""

    def __init__(self, rules: GenerationRules, model_input: ModelInput, longest: int, has_grammar: bool) -> None:
        """The owner of `model_input.tokens` appends the output to it, until it is `longest` tokens long."""
        self._rules = rules
        self._tokens = model_input.tokens
        self._prompt_length = len(model_input.tokens)
        self._encoder_tokens = model_input.attachment.tokens if model_input.attachment else ()
        self._last_position = longest - 1
        self.penalty_window = rules.penalty_last_n
        self.token_bias: Mapping[int, float] = rules.bias_after.get((), {})
        self.opening: Opening = model_input.opening
        if not self.opening and rules.forced_bos_token_id and self._prompt_length == 1:
            self.opening = [rules.forced_bos_token_id]
        # A grammar may need an n-gram again, as JSON does for its punctuation, and it decides where the text can end.
        self.forces_the_end = bool(rules.forced_eos_token_id) and not has_grammar
        self._ngram_size = 0 if has_grammar else rules.no_repeat_ngram_size
        self._prompt_ngram_size = 0 if has_grammar else rules.encoder_no_repeat_ngram_size

    def only_token_bias_remains(self) -> bool:
        """Whether every later position gets the same biases, which is all that the sampler on a GPU can apply."""
        generated = len(self._tokens) - self._prompt_length
        follows_the_text = self._rules.prefix_lengths or self._ngram_size or self._prompt_ngram_size
        return generated > len(self.opening) and not (follows_the_text or self.forces_the_end)

    def forced(self, logits: Floats, branch: Branch) -> int | None:
        """The token that must come next, whatever the bans and options."""
        position = len(self._tokens) + len(branch)
        if self.forces_the_end and position == self._last_position:
            return min(self._rules.forced_eos_token_id)
        generated = position - self._prompt_length
        if generated < len(self.opening):
            return max(self.opening[generated], key=logits.__getitem__)
        return None

    def apply(self, logits: Floats, branch: Branch) -> None:
        """Changes the logits in place. `token_bias` is left to the caller, who adds the request's own to it."""
        rules = self._rules
        if len(self._tokens) + len(branch) == self._prompt_length + len(self.opening):
            logits[list(rules.begin_suppress_tokens)] = -np.inf
        for length in rules.prefix_lengths:
            ending = self._ending(branch, length)
            if len(ending) == length and ending in rules.bias_after:
                TokenBias.total(rules.bias_after[ending].items()).add_to(logits)
        if self._ngram_size:
            logits[self._would_repeat(branch)] = -np.inf
        if self._prompt_ngram_size:
            logits[self._prompt_ngrams.after(self._ending(branch, self._prompt_ngram_size - 1))] = -np.inf

    def _would_repeat(self, branch: Branch) -> list[int]:
        size = self._ngram_size
        self._text_ngrams.catch_up(self._tokens)
        ending = self._ending(branch, size - 1)
        with_branch = self._ending(branch, size - 1 + len(branch))
        in_branch = [token for prefix, token in _ngrams(with_branch, size) if prefix == ending]
        return self._text_ngrams.after(ending) + in_branch

    @cached_property
    def _text_ngrams(self) -> "_NgramIndex":
        return _NgramIndex(self._ngram_size)

    @cached_property
    def _prompt_ngrams(self) -> "_NgramIndex":
        """Without an encoder, transformers takes the prompt for its input."""
        index = _NgramIndex(self._prompt_ngram_size)
        index.catch_up(self._encoder_tokens or self._tokens[: self._prompt_length])
        return index

    def _ending(self, branch: Branch, length: int) -> Tokens:
        """The last `length` tokens of the text and the branch, or all of them if there are fewer."""
        return (*self._tokens[-length:], *branch)[-length:] if length else ()


def logit_rules_for(
    rules: GenerationRules, model_input: ModelInput, longest: int, has_grammar: bool
) -> LogitRules | None:
    """None for most models, which keeps the sampler on its quick paths."""
    bans = rules.bias_after or rules.begin_suppress_tokens
    ngrams = rules.no_repeat_ngram_size or rules.encoder_no_repeat_ngram_size
    forced = model_input.opening or rules.forced_bos_token_id or rules.forced_eos_token_id
    if bans or ngrams or forced or rules.penalty_last_n:
        return LogitRules(rules, model_input, longest, has_grammar)
    return None


class _NgramIndex:
    """The tokens that have followed each run of `size - 1` tokens in a growing text."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._indexed = 0  # n-grams
        self._followers: dict[Tokens, set[int]] = defaultdict(set)

    def catch_up(self, text: Sequence[int]) -> None:
        for prefix, token in _ngrams(text[self._indexed :], self._size):
            self._followers[prefix].add(token)
            self._indexed += 1

    def after(self, prefix: Tokens) -> list[int]:
        return list(self._followers.get(prefix, ()))


def _ngrams(text: Sequence[int], size: int) -> Iterator[tuple[Tokens, int]]:
    """Each n-gram, as its last token and those before it."""
    for last in range(size - 1, len(text)):
        yield tuple(text[last - size + 1 : last]), text[last]
