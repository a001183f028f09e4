"""Sets of sublayers to skip that are searched for beforehand, on examples, and kept for the next start."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from forerun import _core
from forerun.backends.base import PassSpec, View, chain_rows
from forerun.drafting.base import DraftRequest
from forerun.drafting.resources import Resources
from forerun.drafting.views.base import VOCABULARY, ViewSource, evenly_skipped
from forerun.drafting.views.search import SkipSearch
from forerun.errors import ForerunError, check_integer
from forerun.files import atomic_writer, cache_folder, read_json_object
from forerun.models.identity import model_identity
from forerun.models.model import Model
from forerun.prompts.reader import read_rows
from forerun.tree import Floats

VERSION = 1
_BUILT_IN = Path(__file__).with_name("examples.jsonl")
_SCORED_EXAMPLES = 5
_SCORED_TOKENS = 24  # at the end of each example
_LONGEST = 256  # tokens of an example that are kept, from its end
_MOST_ANCHORS = 32  # examples in a category, and also categories
_FIRST_SHARES = (0.25, 0.1)  # of the layers, evenly skipped in the first trials
_RANDOM_TRIALS = 8  # before the Gaussian process chooses
_LONGEST_DRAFT = 8

log = logging.getLogger("forerun")


class _Example(NamedTuple):
    prompt: list[int]
    answer: list[int]


class Searched(ViewSource):
    """Draft & Verify (Zhang et al., 2023): one set for all, by Bayesian optimisation of the expected speed.

    `examples` is a file of prompts, whose rows may have a `category` and an `answer`.
    """

    def __init__(
        self,
        resources: Resources,
        examples: str = "",
        trials: int = 64,
        vocabulary: int = VOCABULARY,
        sample: bool = False,
    ) -> None:
        super().__init__(resources, vocabulary, sample)
        if not isinstance(examples, str | Path):
            raise ForerunError(f"examples must be a path, not {examples!r:.60}")
        self._model = resources.model
        self._trials = check_integer("trials", trials, 1, 2000)
        self._categories = _read_examples(Path(examples or _BUILT_IN), self._model)

    def start(self) -> None:
        categories = self._categories.values()
        interleaved = [group[index] for index in range(_SCORED_EXAMPLES) for group in categories if index < len(group)]
        self._view = self._find(interleaved)

    def view_for(self, request: DraftRequest) -> View:
        return self._view

    def _find(self, examples: Sequence[_Example]) -> View:
        """The view that an earlier start kept in the cache folder, or else a new search's, which is kept there."""
        texts = [[*each.prompt, *each.answer][-_LONGEST:] for each in examples[:_SCORED_EXAMPLES]]
        setup = VERSION, model_identity(self._model), self.views.layers, self.views.backend.weights, texts, self._trials
        key = hashlib.sha256(repr(setup).encode(errors="replace")).hexdigest()[:24]
        path = cache_folder() / "skips" / f"{key}.json"
        with suppress(ForerunError, KeyError, TypeError):
            return View(frozenset(check_integer("", each, 0) for each in read_json_object(path)["skipped"]))
        log.info("Searching %d sets of layers for %s to skip, once", self._trials, self._model.name)
        view, used = self._search(texts)
        if used == len(texts):
            with suppress(ForerunError), atomic_writer(path, durable=False) as file:
                file.write(json.dumps({"skipped": sorted(view.skipped)}).encode())
        return view

    def _search(self, texts: Sequence[list[int]]) -> tuple[View, int]:
        """The best view, and how many of the texts there was room for."""
        views = self.views
        search = SkipSearch(range(2 * self.views.layers), None)
        with ExitStack() as stack:
            forks = [stack.enter_context(views.cache_of(text[:-_SCORED_TOKENS], _SCORED_TOKENS, "")) for text in texts]
            chains = [(fork, text[-_SCORED_TOKENS:]) for fork, text in zip(forks, texts, strict=True) if fork]
            if not chains:
                raise ForerunError("there is no room for the examples: raise memory")
            target_probs = _probs(views.try_out(chains, View()))
            for trial in range(self._trials):
                if trial < len(_FIRST_SHARES):
                    skips = evenly_skipped(views.layers, _FIRST_SHARES[trial])
                elif trial < _RANDOM_TRIALS:
                    skips = search.at_random()
                else:
                    skips = search.most_promising()
                draft_probs = _probs(views.try_out(chains, View(skips), self.shortlists.frequent))
                acceptance = float(np.minimum(target_probs, draft_probs).sum(axis=1).mean())
                cost = views.cost_share(View(skips), 0)
                search.scores[skips] = _best_speedup(acceptance, cost)
        return View(search.best), len(chains)


class Nearest(Searched):
    """KNN-SSD (Song et al., 2025): a set for each category, and a request takes that of the example most like it.

    Likeness is the cosine between the means of two prompts' last hidden states, leaving out a cached prefix.
    """

    def start(self) -> None:
        anchors = []
        self._anchor_views: list[View] = []
        for examples in self._categories.values():
            view = self._find(examples)
            anchors += [self._mean_state(example.prompt[-_LONGEST:]) for example in examples]
            self._anchor_views += [view] * len(examples)
        self._anchors = np.array(anchors)
        self._anchors /= np.maximum(np.linalg.norm(self._anchors, axis=1, keepdims=True), 1e-20)
        self.needs_states = [self.views.layers]
        self._sums: dict[DraftRequest, Floats] = {}
        self._chosen: dict[DraftRequest, View] = {}

    def view_for(self, request: DraftRequest) -> View:
        return self._chosen.get(request, self._anchor_views[0])

    def observe_states(self, request: DraftRequest, position: int, states: Mapping[int, Floats]) -> None:
        if request not in self._chosen:
            rows = states[self.views.layers]
            self._sums[request] = rows.sum(axis=0) + self._sums.get(request, np.float32(0))
            if position + len(rows) >= request.prompt_length:
                self._chosen[request] = self._anchor_views[int(np.argmax(self._anchors @ self._sums.pop(request)))]

    def finish(self, request: DraftRequest) -> None:
        super().finish(request)
        self._sums.pop(request, None)
        self._chosen.pop(request, None)

    def _mean_state(self, tokens: list[int]) -> Floats:
        with self.views.cache_of([], len(tokens), "") as fork:
            if fork is None:
                raise ForerunError("there is no room for the examples: raise memory")
            ((_, states),) = self.views.backend.forward([chain_rows(fork, tokens)], PassSpec(taps=[self.views.layers]))
        assert states is not None
        return np.asarray(states[0].mean(axis=0))


def _best_speedup(acceptance: float, cost: float) -> float:
    """Over the lengths of a chain, if each draft token takes `cost` of the target's pass."""
    speedups = []
    for length in range(1, _LONGEST_DRAFT + 1):
        expected_tokens = sum(acceptance**depth for depth in range(length + 1))
        speedups.append(expected_tokens / (1 + length * cost))
    return max(speedups)


def _probs(logits: Floats) -> Floats:
    return np.array([_core.softmax(row, 1) for row in logits])


def _read_examples(path: Path, model: Model) -> dict[str, list[_Example]]:
    categories: dict[str, list[_Example]] = {}
    for row in read_rows(path, ("category", "answer", "system")):
        examples = categories.setdefault(row.label("category") or "", [])
        if len(examples) < _MOST_ANCHORS:
            try:
                prompt = row.prompt()
                as_chat = isinstance(prompt, str) and model.tokenizer.chat_template
                tokens = model.tokenizer.encode([{"role": "user", "content": prompt}] if as_chat else prompt)
            except ForerunError as error:
                raise ForerunError(f"{path}, {row.place}: {error}") from None
            examples.append(_Example(tokens, model.tokenizer.encode_all([row.label("answer") or ""])[0]))
    if len(categories) > _MOST_ANCHORS:
        raise ForerunError(f"{path} has {len(categories)} categories, and each takes a search: keep to {_MOST_ANCHORS}")
    return categories
