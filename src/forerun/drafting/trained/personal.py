"""Lets each owner have its own weights of a drafter."""

from collections.abc import Mapping, Sequence

from forerun.drafting.base import Ask, Confidence, Guesses, Source, Subject
from forerun.drafting.wrapper import Wrapper
from forerun.tree import Floats


class Personal(Wrapper):
    """An owner without a source of its own gets the common one. Sources are swapped only while no request runs."""

    def __init__(self, source: Source, table: object) -> None:
        """`table` is the source's own in the recipe, from which others like it are built."""
        super().__init__(source)
        self.common, self.by_owner, self.table = source, dict[str, Source](), table
        self.needs_states = source.needs_states

    def start(self) -> None:
        self.common.start()

    def observe_states(self, subject: Subject, position: int, states: Mapping[int, Floats]) -> None:
        self._of(subject).observe_states(subject, position, states)

    def guess(self, asks: Sequence[Ask], count: int) -> list[Guesses]:
        answers = {source: iter(source.guess(own, count)) for source, own in self._divided(asks).items()}
        return [next(answers[self._of(ask.subject)]) for ask in asks]

    def confidence(self, ask: Ask, guesses: Guesses) -> Confidence:
        return self._of(ask.subject).confidence(ask, guesses)

    def prepare(self, asks: Sequence[Ask]) -> None:
        for source, own in self._divided(asks).items():
            source.prepare(own)

    def is_prepared(self, ask: Ask) -> bool:
        return self._of(ask.subject).is_prepared(ask)

    def backlog(self, subject: Subject) -> int | None:
        return self._of(subject).backlog(subject)

    def finish(self, subject: Subject) -> None:
        self._of(subject).finish(subject)

    def _of(self, subject: Subject) -> Source:
        return self.by_owner.get(subject.owner, self.common)

    def _divided(self, asks: Sequence[Ask]) -> dict[Source, list[Ask]]:
        divided: dict[Source, list[Ask]] = {}
        for ask in asks:
            divided.setdefault(self._of(ask.subject), []).append(ask)
        return divided
