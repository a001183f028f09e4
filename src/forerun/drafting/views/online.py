"""SWIFT (Xia et al., 2024): looks for the sublayers to skip while it generates."""

from functools import partial

from forerun.backends.base import View
from forerun.drafting.base import DraftRequest, Step
from forerun.drafting.owners import PerOwner
from forerun.drafting.resources import Resources
from forerun.drafting.views.base import VOCABULARY, ViewSource, evenly_skipped
from forerun.drafting.views.search import SkipSearch
from forerun.errors import check_integer, check_number

_WINDOW = 32  # the last tokens of an answer, on which a trial is scored
_BAYESIAN_EVERY = 25  # trials; the others take a random set
_GOOD_ENOUGH = 0.95  # a score that ends the search


class OnlineSearch(ViewSource):
    """Each step tries one set, in one pass, on the last tokens of an answer. Its score is the share that it gets right.

    The search ends after `trials`, or `patience` of them without a gain, or at a very good set.
    """

    def __init__(
        self,
        resources: Resources,
        skip: float = 0.45,
        trials: int = 1000,
        patience: int = 300,
        vocabulary: int = VOCABULARY,
        sample: bool = False,
    ) -> None:
        super().__init__(resources, vocabulary, sample)
        self._trials = check_integer("trials", trials, 0, 2000)
        self._patience = check_integer("patience", patience, 1)
        first = View(evenly_skipped(self.views.layers, check_number("skip", skip, 0, 1)))
        self.cost_hint = self.views.cost_hint(first)
        self._searches = PerOwner(partial(_SearchProgress, first, self.views.layers))
        self._chosen: dict[DraftRequest, View] = {}

    def view_for(self, request: DraftRequest) -> View:
        return self._chosen.setdefault(request, self._searches[request.owner].view)

    def observe(self, step: Step) -> None:
        self._chosen.clear()
        long_enough = (each for each in step.outcomes if each.length - each.subject.prompt_length > _WINDOW)
        request = next((outcome.subject for outcome in long_enough), None)
        if request is None or request.cache is None:
            return
        progress = self._searches[request.owner]
        text = request.tokens[: len(request.cache.tokens) + 1]
        if (
            progress.trials >= self._trials
            or progress.trials_without_gain >= self._patience
            or progress.score > _GOOD_ENOUGH
        ):
            return
        with self.views.cache_of(text[: -_WINDOW - 1], _WINDOW, request.owner) as fork:
            if fork:
                view = progress.next_trial()
                logits = self.views.try_out([(fork, text[-_WINDOW - 1 : -1])], view, self.shortlists.of(request))
                progress.record(view, float((logits.argmax(axis=1) == text[-_WINDOW:]).mean()))

    def finish(self, request: DraftRequest) -> None:
        super().finish(request)
        self._chosen.pop(request, None)


class _SearchProgress:
    def __init__(self, view: View, layers: int) -> None:
        self.view = view
        self.score = -1.0
        self.trials = 0
        self.trials_without_gain = 0
        self._search = SkipSearch(range(2, 2 * layers - 2), len(view.skipped))

    def next_trial(self) -> View:
        if not self.trials:
            return self.view
        if self.trials % _BAYESIAN_EVERY == 0:
            return View(self._search.most_promising())
        return View(self._search.at_random())

    def record(self, view: View, score: float) -> None:
        self._search.scores[view.skipped] = score
        self.trials += 1
        self.trials_without_gain += 1
        if score > self.score:
            self.view = view
            self.score = score
            self.trials_without_gain = 0
