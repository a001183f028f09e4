"""Guesses from a view."""

from abc import abstractmethod
from collections.abc import Sequence

from forerun.backends.native.sketch import Sketch, View
from forerun.drafting.base import Ask, Confidence, Guesses, Source, Subject
from forerun.drafting.from_logits import Shortlists, confidence_from, guesses_from
from forerun.drafting.resources import Resources
from forerun.tree import Branch, Floats

VOCABULARY = 16384


class ViewSource(Source):
    """It never falls behind, since it reads the target's cache. Requests with the same view share its passes."""

    name = "skip-view"

    def __init__(self, resources: Resources, vocabulary: int, sample: bool) -> None:
        self.views, self.samples = resources.views(), sample
        self.shortlists = Shortlists(resources.model.tokenizer, self.views.vocab_size, vocabulary)
        self.cost_hint = self.views.cost_hint(View())

    @abstractmethod
    def view_for(self, subject: Subject) -> View:
        """The same one throughout a step."""

    def guess(self, asks: Sequence[Ask], count: int) -> list[Guesses]:
        self.prepare(asks)
        found = map(self.logits_at, asks)
        return [
            Guesses() if x is None else guesses_from(x, ask, count, self.samples)
            for ask, x in zip(asks, found, strict=True)
        ]

    def confidence(self, ask: Ask, guesses: Guesses) -> Confidence:
        logits = self.logits_at(ask)
        assert logits is not None
        return confidence_from(logits, ask, guesses)

    def prepare(self, asks: Sequence[Ask]) -> None:
        wanted: dict[View, dict[Subject, list[Branch]]] = {}
        for subject, branch in asks:
            if subject.cache and self.backlog(subject) is not None:
                wanted.setdefault(self.view_for(subject), {}).setdefault(subject, []).append(branch)
        for branches in wanted.values():
            self._compute(branches)

    def is_prepared(self, ask: Ask) -> bool:
        return self.logits_at(ask) is not None

    def logits_at(self, ask: Ask) -> Floats | None:
        logits = self._sketch(ask.subject).logits.get(ask.branch) if ask.subject.cache else None
        return self.shortlists.only(ask.subject, logits) if self.samples and logits is not None else logits

    def finish(self, subject: Subject) -> None:
        self.shortlists.finish(subject)

    def _sketch(self, subject: Subject) -> Sketch:
        assert subject.cache
        return self.views.sketch(subject.cache, self.view_for(subject))

    def _compute(self, branches: dict[Subject, list[Branch]]) -> None:
        sketches, work, plans = [], [], {}
        for subject, wanted in branches.items():
            sketch = self._sketch(subject)
            rows, new = sketch.missing(subject.tokens, wanted)
            # Any more slots might be another request's.
            fits = len(sketch.nodes) + len(new) <= 1 + subject.node_limit
            if new and fits and self.views.backend.has_room(rows.cache, len(rows.tokens)):
                sketches.append(sketch)
                work.append(rows)
                plans[subject] = new
        results = self.views.extend(sketches, work, self.shortlists.for_pass(plans)) if work else []
        for sketch, new, logits in zip(sketches, plans.values(), results, strict=True):
            sketch.record(new, logits)


def evenly_skipped(layers: int, share: float) -> frozenset[int]:
    """Whole layers, never the first or the last."""
    inner = max(0, layers - 2)
    count = min(inner, round(share * layers))
    return frozenset(2 * (1 + int((place + 0.5) * inner / count)) + half for place in range(count) for half in (0, 1))
