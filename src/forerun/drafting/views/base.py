"""Guesses from a view."""

from abc import abstractmethod
from collections.abc import Sequence

from forerun.backends.native.sketch import Sketch, View
from forerun.drafting.base import Confidence, DraftQuery, DraftRequest, Guesses, Source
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
    def view_for(self, request: DraftRequest) -> View:
        """The same one throughout a step."""

    def guess(self, queries: Sequence[DraftQuery], count: int) -> list[Guesses]:
        self.prepare(queries)
        found = map(self.logits_at, queries)
        return [
            Guesses() if x is None else guesses_from(x, query, count, self.samples)
            for query, x in zip(queries, found, strict=True)
        ]

    def confidence(self, query: DraftQuery, guesses: Guesses) -> Confidence:
        logits = self.logits_at(query)
        assert logits is not None
        return confidence_from(logits, query, guesses)

    def prepare(self, queries: Sequence[DraftQuery]) -> None:
        wanted: dict[View, dict[DraftRequest, list[Branch]]] = {}
        for request, branch in queries:
            if request.cache and self.backlog(request) is not None:
                wanted.setdefault(self.view_for(request), {}).setdefault(request, []).append(branch)
        for branches in wanted.values():
            self._compute(branches)

    def is_prepared(self, query: DraftQuery) -> bool:
        return self.logits_at(query) is not None

    def logits_at(self, query: DraftQuery) -> Floats | None:
        logits = self._sketch(query.request).logits.get(query.branch) if query.request.cache else None
        return self.shortlists.only(query.request, logits) if self.samples and logits is not None else logits

    def finish(self, request: DraftRequest) -> None:
        self.shortlists.finish(request)

    def _sketch(self, request: DraftRequest) -> Sketch:
        assert request.cache
        return self.views.sketch(request.cache, self.view_for(request))

    def _compute(self, branches: dict[DraftRequest, list[Branch]]) -> None:
        sketches, work, plans = [], [], {}
        for request, wanted in branches.items():
            sketch = self._sketch(request)
            rows, new = sketch.missing(request.tokens, wanted)
            # Any more slots might be another request's.
            fits = len(sketch.nodes) + len(new) <= 1 + request.node_limit
            if new and fits and self.views.backend.has_room(rows.cache, len(rows.tokens)):
                sketches.append(sketch)
                work.append(rows)
                plans[request] = new
        results = self.views.extend(sketches, work, self.shortlists.for_pass(plans)) if work else []
        for sketch, new, logits in zip(sketches, plans.values(), results, strict=True):
            sketch.record(new, logits)


def evenly_skipped(layers: int, share: float) -> frozenset[int]:
    """Whole layers, never the first or the last."""
    inner = max(0, layers - 2)
    count = min(inner, round(share * layers))
    return frozenset(2 * (1 + int((place + 0.5) * inner / count)) + half for place in range(count) for half in (0, 1))
