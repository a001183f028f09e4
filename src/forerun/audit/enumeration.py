"""A verifier's exact output distribution on a tiny vocabulary, found by trying every outcome of its random choices."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import product
from typing import NamedTuple, TypeVar

import numpy as np

from forerun.backends.base import Cache
from forerun.drafting.base import Drafter, DraftQuery, Guesses, Source
from forerun.drafting.from_logits import sampled_guess
from forerun.drafting.growth.fixed_tree import FixedTree
from forerun.drafting.sources.owed import Owed
from forerun.drafting.tracking import Tracker
from forerun.models.inputs import Attachment
from forerun.sampling.options import Sampling
from forerun.sampling.rng import Rng
from forerun.sampling.sampler import Sampler
from forerun.tree import Branch, DraftTree, Drawn, Floats, Probs
from forerun.verifying.base import Verifier
from forerun.verifying.target_first import Deferred

T = TypeVar("T")

TextProbs = dict[Branch, float]
"""A distribution over whole texts."""

# The ways in which a toy's target and drafter may be related.
KINDS = ("ordinary", "with zeros", "truncated", "identical", "disjoint")
_MOST_CHOICES = 64  # in one run; more means a loop that could go on for ever
_MOST_VERDICTS = 1000  # on one tree, which bounds the time of an audit


class NotEnumerableError(Exception):
    """The verifier's outcomes cannot all be tried. The message says why."""


class _Scripted(Rng):
    """Follows a script, and past its end takes the first outcome and notes the others."""

    def __init__(self, script: Sequence[int]) -> None:
        self._script = script
        self._taken: list[int] = []
        self.chance = 1.0  # of the outcomes that have been taken
        self.other_scripts: list[list[int]] = []

    def flip(self, chance: float) -> bool:
        chance = min(1, chance) if chance > 0 else 0
        return bool(self.pick(np.array([1 - chance, chance], float)))

    def pick(self, weights: Probs) -> int:
        if len(self._taken) < len(self._script):
            outcome = self._script[len(self._taken)]
        elif len(self._taken) < _MOST_CHOICES:
            outcome, *others = np.flatnonzero(weights).tolist()
            self.other_scripts += [[*self._taken, other] for other in others]
        else:
            raise NotEnumerableError("it may make any number of random choices")
        self._taken.append(outcome)
        self.chance *= float(weights[outcome] / np.sum(weights))
        return outcome


def outcomes(run: Callable[[Rng], T], most: float = math.inf) -> Iterator[tuple[T, float]]:
    """Every way that `run` can go, with its probability. Raises NotEnumerableError if there are over `most`."""
    scripts: list[list[int]] = [[]]
    runs = 0
    while scripts:
        runs += 1
        if runs > most:
            raise NotEnumerableError("its random choices have too many outcomes")
        rng = _Scripted(scripts.pop())
        yield run(rng), rng.chance
        scripts += rng.other_scripts


class Toy(NamedTuple):
    """A target and a drafter whose distributions are random tables of the whole text."""

    kind: str
    seed: int = 0
    size: int = 3

    def logits(self, text: Branch) -> tuple[Floats, Floats]:
        """The target's and the drafter's."""
        return _logits(self, text)

    def distribution(self, text: Branch, length: int) -> TextProbs:
        """The target's distribution over the ways to continue a text to this length."""
        sampler = ToyText(self, (), Rng(0)).sampler

        def probability(whole: Branch, position: int) -> float:
            target_logits, _ = self.logits(whole[:position])
            return float(sampler.law(target_logits, ())[whole[position]])

        wholes = [(*text, *rest) for rest in product(range(self.size), repeat=length - len(text))]
        positions = range(len(text), length)
        return {whole: math.prod(probability(whole, position) for position in positions) for whole in wholes}


@cache
def _logits(toy: Toy, text: Branch) -> tuple[Floats, Floats]:
    random = np.random.default_rng([toy.seed, len(text), *text])
    target, draft = np.log(random.dirichlet(np.ones(toy.size), 2)).astype(np.float32)
    order = random.permutation(toy.size)
    if toy.kind == "with zeros":
        target[order[0]] = draft[order[1]] = -np.inf
    if toy.kind == "disjoint":
        target[order[:2]] = draft[order[2:]] = -np.inf
    return target, target if toy.kind == "identical" else draft


class _EnumerableSampler(Sampler):
    """Samples with the rng in place of the keyed noise, whose outcomes are not finitely many."""

    def draw(self, logits: Floats, branch: Branch) -> int:
        return self.dice.pick(self.law(logits, branch))

    def scores(self, logits: Floats, branch: Branch) -> Floats:
        raise NotEnumerableError("it reads the keyed noise")

    def noise(self, tokens: Sequence[int], branch: Branch) -> list[float]:
        raise NotEnumerableError("it reads the keyed noise")


class ToyText:
    """Stands in for a request. Its prompt is one token, which the tables ignore."""

    prompt_length = 1
    owner = ""
    node_limit = 64
    end_tokens = frozenset[int]()
    attachment: Attachment | None = None
    prediction: Tracker | None = None
    cache: Cache | None = None
    siblings: Sequence[list[int]] = ()

    def __init__(self, toy: Toy, text: Branch, rng: Rng, length: int = 0) -> None:
        self.toy = toy
        self.tokens = [0, *text]
        self.longest = 1 + length
        self.depth_limit = length - len(text) - 1
        options = Sampling(seed=0, top_k=toy.size - 1 if toy.kind == "truncated" else None)
        self.sampler: Sampler = _EnumerableSampler(options, self.tokens, toy.size, ())
        self.sampler.dice = rng

    def logits(self, tree: DraftTree) -> Floats:
        return np.array([self.toy.logits((*self.tokens[1:], *branch))[0] for branch in tree.branches])


class ToySource(Source):
    name = "toy"

    def __init__(self, toy: Toy, sample: bool = True) -> None:
        self._toy = toy
        self.samples = sample

    def guess(self, queries: Sequence[DraftQuery], count: int) -> list[Guesses]:
        answers = []
        for request, branch in queries:
            _, draft_logits = self._toy.logits((*request.tokens[1:], *branch))
            draft_probs = request.sampler.law(draft_logits, branch)
            if self.samples:
                answers.append(sampled_guess(request.sampler.dice.pick(draft_probs), draft_probs))
            else:
                tokens = np.argsort(-draft_probs)[:count].tolist()
                answers.append(Guesses(tokens, draft_probs[tokens].tolist()))
        return answers


def toy_drafter(toy: Toy, drawn: Drawn) -> Drafter:
    """A drafter whose trees are of the same kind as those of the recipe under audit."""
    paths = [[0, 0]] if drawn in ("single", "reused") else [[0, 0], [1, 0]]
    source = ToySource(toy, drawn not in ("ranked", "selected"))
    return FixedTree(Owed(source) if source.samples else source, paths, drawn == "independent")


def step_outcomes(
    toy: Toy, drafter: Drafter, verifier: Verifier, length: int, text: Branch = (), state: object = None
) -> Iterator[tuple[Branch, object, float]]:
    """What one step can leave: the text, the verifier's state, and the probability. The drafter must have no memory."""

    def start(rng: Rng) -> ToyText:
        request = ToyText(toy, text, rng, length)
        request.sampler.verifier_state = state
        return request

    def propose(rng: Rng) -> DraftTree:
        return drafter.propose([start(rng)])[0]

    def verify(tree: DraftTree, rng: Rng) -> tuple[Branch, object]:
        request = start(rng)
        output = tuple(verifier.verify(tree, request.logits(tree), request.sampler))
        return (*text, *output)[:length], request.sampler.verifier_state

    for tree, tree_chance in outcomes(propose):
        for (longer, new_state), chance in outcomes(partial(verify, tree), _MOST_VERDICTS):
            yield longer, new_state, tree_chance * chance


def output_distribution(
    toy: Toy, drafter: Drafter, verifier: Verifier, length: int, text: Branch = (), state: object = None
) -> TextProbs:
    """The distribution of texts after one step, which the target itself then continues to `length`.

    If that is the target's distribution, so is that of any run. A step that defers a token is followed by another.
    """
    ends: dict[tuple[Branch, tuple[float, ...]], float] = defaultdict(float)  # by the text and what is deferred
    for longer, new_state, chance in step_outcomes(toy, drafter, verifier, length, text, state):
        deferred: tuple[float, ...] = ()
        if isinstance(new_state, Deferred) and new_state.position == ToyText.prompt_length + len(longer):
            deferred = tuple(new_state.probs)
        ends[longer, deferred] += chance
    distribution: TextProbs = defaultdict(float)
    for (longer, deferred), chance in ends.items():
        if deferred and len(text) < len(longer) < length:
            next_state = Deferred(ToyText.prompt_length + len(longer), np.array(deferred))
            rest = output_distribution(toy, drafter, verifier, length, longer, next_state)
        else:
            rest = toy.distribution(longer, length)
        for whole, share in rest.items():
            distribution[whole] += chance * share
    return distribution


def distance(first: TextProbs, second: TextProbs) -> float:
    """The total variation distance."""
    return sum(abs(first.get(text, 0) - second.get(text, 0)) for text in {*first, *second}) / 2
