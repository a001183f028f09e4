"""Draft models with another vocabulary than the target's (Timor et al., 2025)."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from forerun import _core
from forerun.backends.base import PREFILL_ROWS, Rows
from forerun.drafting.base import Confidence, DraftQuery, DraftRequest, Guesses, Source
from forerun.drafting.from_logits import confidence_from, guesses_from
from forerun.drafting.resources import Resources
from forerun.drafting.sources.draft_model import DraftModel
from forerun.drafting.tables import ending
from forerun.drafting.vocabularies import Dictionary
from forerun.drafting.wrapper import Wrapper
from forerun.errors import ForerunError
from forerun.models.model import Model
from forerun.tree import Branch, Floats

# With fewer of the target's frequent tokens in common, text is the better bridge.
_ENOUGH_SHARED = 0.5
_PHRASE_TOKENS = 4
_LOOKBEHIND = 4


def bridged(source: DraftModel, resources: Resources) -> Source:
    target, draft = resources.model, source.model
    if draft.traits.has_encoder or (
        source.bridge == "auto" and not target.traits.placeholders and draft.shares_ids_with(target)
    ):
        return source
    dictionary = Dictionary(target, draft)
    # Text needs a prefix cache, which only a back end of trees has.
    suits_tokens = dictionary.coverage >= _ENOUGH_SHARED or source.backend.shapes != "trees"
    if source.bridge == "tokens" or (source.bridge == "auto" and suits_tokens):
        return SharedTokens(source, dictionary)
    return SharedText(source, target, draft)


@dataclass
class _Translation:
    request: DraftRequest  # a copy whose tokens are the draft model's
    length: int = 0  # of the original, as far as it has been translated


class SharedTokens(Wrapper):
    """TLI: the draft model guesses among the tokens that both have, and reads any other in pieces."""

    def __init__(self, source: DraftModel, dictionary: Dictionary) -> None:
        super().__init__(source)
        self._source, self._dictionary = source, dictionary
        self._translations: dict[DraftRequest, _Translation] = {}

    def guess(self, queries: Sequence[DraftQuery], count: int) -> list[Guesses]:
        self.prepare(queries)
        return [guesses_from(self._logits_at(query), query, count, self.samples) for query in queries]

    def confidence(self, query: DraftQuery, guesses: Guesses) -> Confidence:
        return confidence_from(self._logits_at(query), query, guesses)

    def prepare(self, queries: Sequence[DraftQuery]) -> None:
        self._source.prepare(list(map(self._translate, queries)))

    def is_prepared(self, query: DraftQuery) -> bool:
        return self._source.is_prepared(self._translate(query))

    def backlog(self, request: DraftRequest) -> int | None:
        return self._source.backlog(self._translate(DraftQuery(request, ())).request)

    def finish(self, request: DraftRequest) -> None:
        if translation := self._translations.pop(request, None):
            self._source.finish(translation.request)

    def _logits_at(self, query: DraftQuery) -> Floats:
        """By the target's token ids."""
        logits = np.full(query.request.sampler.vocab_size, -np.inf, np.float32)
        translated = self._translate(query)
        if self._source.is_prepared(translated):
            logits[self._dictionary.target_ids] = self._source.logits_at(translated)[self._dictionary.draft_ids]
        return logits

    def _translate(self, query: DraftQuery) -> DraftQuery:
        (request, branch), spell = query, self._dictionary.spell
        if (translation := self._translations.get(request)) is None:
            own = copy.copy(request)
            start, first = self._dictionary.start, spell(request.tokens[0])
            own.tokens, own.attachment = (
                [] if first and first == tuple(start) else list(start),
                None,
            )
            translation = self._translations[request] = _Translation(own)
        translation.request.tokens += [
            piece for token in request.tokens[translation.length :] for piece in spell(token)
        ]
        translation.request.tokens += [0] * (not translation.request.tokens)  # there were only images
        translation.length = len(request.tokens)
        return DraftQuery(translation.request, tuple(piece for token in branch for piece in spell(token)))


@dataclass
class _Phrases:
    length: int  # of the text that the branches hang from
    read: int = 0  # its length when the draft model last read it
    guesses: dict[Branch, Guesses] = field(default_factory=dict)


class SharedText(Wrapper):
    """SLEM: the draft model writes a few tokens greedily, and their text is cut into the target's tokens."""

    def __init__(self, source: DraftModel, target: Model, draft: Model) -> None:
        super().__init__(source)
        self.samples = False
        self._backend, self._target, self._draft = source.backend, target.tokenizer, draft.tokenizer
        self._phrases: dict[DraftRequest, _Phrases] = {}

    def guess(self, queries: Sequence[DraftQuery], count: int) -> list[Guesses]:
        answers = []
        for request, branch in queries:
            phrases = self._phrases.setdefault(request, _Phrases(len(request.tokens)))
            if phrases.length != len(request.tokens):
                phrases.length, phrases.guesses = len(request.tokens), {}
            if branch not in phrases.guesses:
                tokens, chance = self._phrase(request, branch)
                for place, token in enumerate(tokens):
                    phrases.guesses[*branch, *tokens[:place]] = Guesses([token], [chance])
                phrases.read = len(request.tokens)
            answers.append(phrases.guesses.setdefault(branch, Guesses()))
        return answers

    def backlog(self, request: DraftRequest) -> int | None:
        phrases = self._phrases.get(request)
        return max(0, len(request.tokens) - 1 - (phrases.read if phrases else 0))

    def finish(self, request: DraftRequest) -> None:
        self._phrases.pop(request, None)

    def _phrase(self, request: DraftRequest, branch: Branch) -> tuple[list[int], float]:
        """With the mean chance of its tokens."""
        try:
            prompt = self._draft.encode(self._target.decode([*request.tokens, *branch], keep_special=True))
        except ForerunError:  # there is no text yet
            return [], 0
        written, chance = self._write(prompt, request.owner)
        text = b"".join(map(self._draft.token_bytes, written)).decode(errors="ignore")
        # The new text may join the last tokens, which must stay. Then it is cut by itself.
        behind = self._target.decode(ending(request, branch, _LOOKBEHIND), keep_special=True)
        before, joined, alone = self._target.encode_raw([behind, behind + text, text])
        tokens = joined[len(before) :] if joined[: len(before)] == before else alone
        # The last token may have been cut short.
        tokens = tokens[:-1] or tokens
        return tokens if max(tokens, default=0) < request.sampler.vocab_size else [], chance

    def _write(self, prompt: list[int], owner: str) -> tuple[list[int], float]:
        """The prefix cache keeps what it has read from one phrase to the next."""
        backend, text, chance = self._backend, list(prompt), 1.0
        if len(prompt) + _PHRASE_TOKENS > backend.context or max(prompt) >= backend.vocab_size:
            return [], 0
        cache = backend.open(prompt[:-1], owner)
        try:
            while len(text) < len(prompt) + _PHRASE_TOKENS:
                unread = text[len(cache.tokens) : len(cache.tokens) + PREFILL_ROWS]
                if not backend.has_room(cache, len(unread)):
                    break
                (logits,) = backend.forward([Rows(cache, unread, range(-1, len(unread) - 1), 1)])
                backend.commit(cache, unread)
                if len(cache.tokens) == len(text):
                    tokens, chances = _core.likeliest(logits[0], 1)
                    if not tokens:
                        break
                    text, chance = text + tokens, chance * chances[0]
        finally:
            backend.close(cache)
        return text[len(prompt) :], chance ** (1 / _PHRASE_TOKENS)
