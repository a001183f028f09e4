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
_SCORED_TOKENS, _SCORED_EXAMPLES, _MOST_ANCHORS, _LONGEST = 24, 5, 32, 256
_RANDOM_TRIALS = 8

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
        self._model, self._trials = resources.model, check_integer("trials", trials, 1, 2000)
        self._domains = _read_examples(Path(examples or _BUILT_IN), self._model)

    def start(self) -> None:
        in_turn = [own[at] for at in range(_SCORED_EXAMPLES) for own in self._domains.values() if at < len(own)]
        self._view = self._find(in_turn)

    def view_for(self, request: DraftRequest) -> View:
        return self._view

    def _find(self, examples: Sequence[_Example]) -> View:
        texts = [[*each.prompt, *each.answer][-_LONGEST:] for each in examples[:_SCORED_EXAMPLES]]
        setup = VERSION, model_identity(self._model), self.views.layers, self.views.backend.weights, texts, self._trials
        path = (
            cache_folder() / "skips" / f"{hashlib.sha256(repr(setup).encode(errors='replace')).hexdigest()[:24]}.json"
        )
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
        views, search = self.views, SkipSearch(range(2 * self.views.layers), None)
        with ExitStack() as stack:
            forks = [stack.enter_context(views.cache_of(text[:-_SCORED_TOKENS], _SCORED_TOKENS, "")) for text in texts]
            chains = [(fork, text[-_SCORED_TOKENS:]) for fork, text in zip(forks, texts, strict=True) if fork]
            if not chains:
                raise ForerunError("there is no room for the examples: raise memory")
            target_probs = _probs(views.try_out(chains, View()))
            firsts = [evenly_skipped(views.layers, share) for share in (0.1, 0.25)]
            for trial in range(self._trials):
                skips = (
                    firsts.pop()
                    if firsts
                    else search.at_random()
                    if trial < _RANDOM_TRIALS
                    else search.most_promising()
                )
                draft_probs = _probs(views.try_out(chains, View(skips), self.shortlists.frequent))
                accepted = float(np.minimum(target_probs, draft_probs).sum(axis=1).mean())
                cost = views.cost_share(View(skips), 0)
                search.scores[skips] = max(sum(accepted**n for n in range(k + 1)) / (1 + k * cost) for k in range(1, 9))
        return View(search.best), len(chains)


class Nearest(Searched):
    """KNN-SSD (Song et al., 2025): a set for each category, and a request takes that of the example most like it.

    Likeness is the cosine between the means of two prompts' last hidden states, leaving out a cached prefix.
    """

    def start(self) -> None:
        anchors, self._anchor_views = [], list[View]()
        for examples in self._domains.values():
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


def _probs(logits: Floats) -> Floats:
    return np.array([_core.softmax(row, 1) for row in logits])


def _read_examples(path: Path, model: Model) -> dict[str, list[_Example]]:
    domains: dict[str, list[_Example]] = {}
    for row in read_rows(path, ("category", "answer", "system")):
        if len(own := domains.setdefault(row.label("category") or "", [])) < _MOST_ANCHORS:
            try:
                prompt = row.prompt()
                as_chat = isinstance(prompt, str) and model.tokenizer.chat_template
                tokens = model.tokenizer.encode([{"role": "user", "content": prompt}] if as_chat else prompt)
            except ForerunError as error:
                raise ForerunError(f"{path}, {row.place}: {error}") from None
            own.append(_Example(tokens, model.tokenizer.encode_all([row.label("answer") or ""])[0]))
    if len(domains) > _MOST_ANCHORS:
        raise ForerunError(f"{path} has {len(domains)} categories, and each takes a search: keep to {_MOST_ANCHORS}")
    return domains
