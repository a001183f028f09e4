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
        exit_layer = max(1, round(check_number("exit", exit, 0, 1) * layers)) % layers
        self._view = View(
            frozenset(skipped), exit_layer, check_integer("window", window, 0), coarse_weights, coarse_cache
        )
        kind = "coarse" if coarse_weights or coarse_cache else "window" if window else "exit" if exit_layer else "skip"
        self.name, self.cost_hint = f"{kind}-view", self.views.cost_hint(self._view)
        most = check_number("most_cost", most_cost, 0, math.inf) - _STEP_SECONDS / resources.target_cost_hint().reading
        # Its share moves one way as the text grows, so the lengths that it serves are one run.
        step = max(1, resources.model.context // 256)
        lengths = [
            n for n in range(0, resources.model.context + step, step) if self.views.cost_share(self._view, n) <= most
        ]
        if not lengths or (coarse_weights and lengths[0]):  # a copy of the weights must earn its memory on any text
            raise UnavailableError(f"this view would cost more than {most_cost:g} of a pass: raise most_cost")
        self._lengths, self._may_stand_down = range(lengths[0], lengths[-1] + step), most_cost < math.inf
        if skipped or exit_layer:
            self.prior_acceptance = 0.2  # few models bear it
        self.views.reserve(self._view)

    def start(self) -> None:
        try:
            self.views.load(self._view)
        except ForerunError as error:
            if not self._may_stand_down:
                raise
            log.info("Drafting without a 4-bit copy: %s", str(error))
            self._lengths, self.views.extra_bytes = range(0), 0

    def view_for(self, request: DraftRequest) -> View:
        return self._view

    def backlog(self, request: DraftRequest) -> int | None:
        return 0 if len(request.tokens) in self._lengths else None
