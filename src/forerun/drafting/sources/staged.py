"""Speculation within the drafter (Spector and Ré, 2023): a cheap source guesses what the draft model will say."""

from collections.abc import Sequence

from forerun.drafting.base import Ask, Confidence, Guesses, Source, Subject
from forerun.drafting.wrapper import Wrapper
from forerun.errors import check_integer


class Staged(Wrapper):
    """Gives the guesses of `source` unchanged, in fewer of its passes."""

    def __init__(self, source: Source, helper: Source, length: int = 4) -> None:
        super().__init__(source)
        self.parts = (source, helper)
        self._source, self._helper = source, helper
        self._length = check_integer("length", length, 1, 32)

    def guess(self, asks: Sequence[Ask], count: int) -> list[Guesses]:
        self.prepare(asks)
        return self._source.guess(asks, count)

    def confidence(self, ask: Ask, guesses: Guesses) -> Confidence:
        return self._source.confidence(ask, guesses)

    def prepare(self, asks: Sequence[Ask]) -> None:
        tips = [ask for ask in asks if not self.is_prepared(ask)]
        wanted = list(tips)
        for _ in range(self._length):
            tips = [ask for ask in tips if len(ask.branch) + 1 < ask.subject.depth_limit]
            answers = zip(tips, self._helper.guess(tips, 1), strict=True)
            tips = [Ask(ask.subject, (*ask.branch, guesses.tokens[0])) for ask, guesses in answers if guesses.tokens]
            wanted += tips
        self._source.prepare(wanted)

    def is_prepared(self, ask: Ask) -> bool:
        return self._source.is_prepared(ask)

    def backlog(self, subject: Subject) -> int | None:
        return self._source.backlog(subject)
