"""One view for every request."""

import logging
import math
from collections.abc import Sequence

from forerun.backends.base import View
from forerun.drafting.base import DraftRequest
from forerun.drafting.resources import Resources
from forerun.drafting.views.base import VOCABULARY, ViewSource, evenly_skipped
from forerun.errors import ForerunError, UnavailableError, check_integer, check_number

_STEP_SECONDS = 3e-4  # in Python, however small the view
_SKIPPING_ACCEPTANCE = 0.2  # few models guess well without some of their layers
_LENGTHS_TRIED = 256  # evenly spaced over the context

log = logging.getLogger("forerun")


class FixedView(ViewSource):
    """`skip` and `exit` are shares of the layers. `attention` and `mlp` name more layers whose halves are skipped.

    It does not serve a text at whose length a step is expected to cost more than `most_cost` of the target's pass.
    """

    def __init__(
        self,
        resources: Resources,
        skip: float = 0,
        attention: Sequence[int] = (),
        mlp: Sequence[int] = (),
        exit: float = 1,
        window: int = 0,
        coarse_weights: bool = False,
        coarse_cache: bool = False,
        most_cost: float = math.inf,
        vocabulary: int = VOCABULARY,
        sample: bool = False,
    ) -> None:
        super().__init__(resources, vocabulary, sample)
        layers = self.views.layers
        skipped = set(evenly_skipped(layers, check_number("skip", skip, 0, 1)))
        for half, named in enumerate((attention, mlp)):
            if not isinstance(named, list | tuple):
                raise ForerunError(f"attention and mlp must be lists of layers, not {named!r:.60}")
            skipped.update(2 * check_integer("a layer", layer, 0, layers - 1) + half for layer in named)
        exit_layer = max(1, round(check_number("exit", exit, 0, 1) * layers)) % layers  # 0 means all the layers
        self._view = View(
            skipped=frozenset(skipped),
            exit=exit_layer,
            window=check_integer("window", window, 0),
            quantised_weights=coarse_weights,
            quantised_kv=coarse_cache,
        )
        self.name = _source_name(self._view)
        self.cost_hint = self.views.cost_hint(self._view)
        self._lengths = self._affordable_lengths(resources, check_number("most_cost", most_cost, 0, math.inf))
        # A quantised copy of the weights must earn its memory on any text.
        if not self._lengths or (coarse_weights and self._lengths.start > 0):
            raise UnavailableError(f"this view would cost more than {most_cost:g} of a pass: raise most_cost")
        self._is_optional = most_cost < math.inf
        if skipped or exit_layer:
            self.prior_acceptance = _SKIPPING_ACCEPTANCE
        self.views.reserve(self._view)

    def start(self) -> None:
        """Loads what the view needs. If that raises ForerunError, a view with a `most_cost` serves no text instead."""
        try:
            self.views.load(self._view)
        except ForerunError as error:
            if not self._is_optional:
                raise
            log.info("Drafting without a 4-bit copy: %s", str(error))
            self._lengths = range(0)
            self.views.extra_bytes = 0

    def view_for(self, request: DraftRequest) -> View:
        return self._view

    def backlog(self, request: DraftRequest) -> int | None:
        return 0 if len(request.tokens) in self._lengths else None

    def _affordable_lengths(self, resources: Resources, most_cost: float) -> range:
        """The view's share of a pass only rises or only falls as the text grows, so these lengths are one range."""
        most_share = most_cost - _STEP_SECONDS / resources.target_cost_hint().reading
        context = resources.model.context
        step = max(1, context // _LENGTHS_TRIED)
        tried = range(0, context + step, step)
        lengths = [length for length in tried if self.views.cost_share(self._view, length) <= most_share]
        return range(lengths[0], lengths[-1] + step) if lengths else range(0)


def _source_name(view: View) -> str:
    if view.quantised_weights or view.quantised_kv:
        return "coarse-view"
    if view.window:
        return "window-view"
    return "exit-view" if view.exit else "skip-view"
