"""A verifier's exact output law on a tiny vocabulary, by trying every outcome of the rng."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple, TypeVar

import numpy as np

from forerun.backends.base import Cache
from forerun.drafting.base import Drafter, DraftQuery, Guesses, Source
from forerun.drafting.growth.fixed_tree import FixedTree
from forerun.drafting.sources.owed import Owed
from forerun.drafting.tracking import Tracker
from forerun.models.inputs import Attachment
from forerun.sampling.options import Sampling
from forerun.sampling.rng import Rng
from forerun.sampling.sampler import Sampler
from forerun.tree import Branch, DraftTree, Drawn, Floats, Probs
from forerun.verifying.base import Verifier

T = TypeVar("T")

KINDS = ("ordinary", "with zeros", "truncated", "identical", "disjoint")
_MOST_CHOICES = 64  # in one run; more means a loop that could go on for ever
_MOST_VERDICTS = 1000  # on one tree


class NotEnumerableError(Exception):
    pass


class _Scripted(Rng):
    """Follows a script, and past its end takes the first outcome and notes the others."""

    def __init__(self, script: Sequence[int]) -> None:
        self._script, self._taken = script, list[int]()
        self.chance, self.other_scripts = 1.0, list[list[int]]()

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
            raise NotEnumerableError("it may throw the rng any number of times")
        self._taken.append(outcome)
        self.chance *= float(weights[outcome] / np.sum(weights))
        return outcome


def outcomes(run: Callable[[Rng], T], most: float = math.inf) -> Iterator[tuple[T, float]]:
    """Every way that `run` can go, with its probability."""
    scripts: list[list[int]] = [[]]
    while scripts:
        if (most := most - 1) < 0:
            raise NotEnumerableError("its rng have too many outcomes")
        rng = _Scripted(scripts.pop())
        yield run(rng), rng.chance
        scripts += rng.other_scripts


class Toy(NamedTuple):
    """A target and a drafter whose laws are random tables of the whole text."""

    kind: str
    seed: int = 0
    size: int = 3

    def logits(self, text: Branch) -> tuple[Floats, Floats]:
        return _logits(self, text)

    def law(self, text: Branch, length: int) -> dict[Branch, float]:
        """The target's, of the ways to continue a text to this length."""
        sampler, law = ToyText(self, (), Rng(0)).sampler, {}
        for rest in product(range(self.size), repeat=length - len(text)):
            whole = (*text, *rest)
            law[whole] = math.prod(
                sampler.law(self.logits(whole[:at])[0], ())[whole[at]] for at in range(len(text), length)
            )
        return law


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


class _DicedSampler(Sampler):
    def draw(self, logits: Floats, branch: Branch) -> int:
        return self.dice.pick(self.law(logits, branch))

    def scores(self, logits: Floats, branch: Branch) -> Floats:
        raise NotEnumerableError("it reads the keyed noise")

    def noise(self, tokens: Sequence[int], branch: Branch) -> list[float]:
        raise NotEnumerableError("it reads the keyed noise")


class ToyText:
    """Stands in for a request. Its prompt is one token, which the tables ignore."""

    prompt_length, owner, node_limit, end_tokens = 1, "", 64, frozenset[int]()
    attachment: Attachment | None = None
    prediction: Tracker | None = None
    cache: Cache | None = None
    siblings: Sequence[list[int]] = ()

    def __init__(self, toy: Toy, text: Branch, rng: Rng, length: int = 0) -> None:
        self.toy, self.tokens, self.longest, self.depth_limit = toy, [0, *text], 1 + length, length - len(text) - 1
        options = Sampling(seed=0, top_k=toy.size - 1 if toy.kind == "truncated" else None)
        self.sampler: Sampler = _DicedSampler(options, self.tokens, toy.size, ())
        self.sampler.dice = rng

    def logits(self, tree: DraftTree) -> Floats:
        return np.array([self.toy.logits((*self.tokens[1:], *branch))[0] for branch in tree.branches])


class ToySource(Source):
    name = "toy"

    def __init__(self, toy: Toy, sample: bool = True) -> None:
        self._toy, self.samples = toy, sample

    def guess(self, queries: Sequence[DraftQuery], count: int) -> list[Guesses]:
        answers = []
        for request, branch in queries:
            law = request.sampler.law(self._toy.logits((*request.tokens[1:], *branch))[1], branch)
            tokens = [request.sampler.dice.pick(law)] if self.samples else np.argsort(-law)[:count].tolist()
            answers.append(Guesses(tokens, law[tokens].tolist(), law if self.samples else None))
        return answers


def toy_drafter(toy: Toy, drawn: Drawn) -> Drafter:
    paths = [[0, 0]] if drawn in ("single", "reused") else [[0, 0], [1, 0]]
    source = ToySource(toy, drawn not in ("ranked", "selected"))
    return FixedTree(Owed(source) if source.samples else source, paths, drawn == "independent")


def step_outcomes(
    toy: Toy, drafter: Drafter, verifier: Verifier, length: int, text: Branch = (), owed: dict[int, Probs] | None = None
) -> Iterator[tuple[Branch, dict[int, Probs], float]]:
    """What one step can leave: the text, the law that is owed, and the chance. The drafter must have no memory."""

    def start(rng: Rng) -> ToyText:
        request = ToyText(toy, text, rng, length)
        request.sampler.owed = dict(owed or {})
        return request

    def verify(rng: Rng) -> tuple[Branch, dict[int, Probs]]:
        request = start(rng)
        said = tuple(verifier.verify(tree, request.logits(tree), request.sampler))
        return (*text, *said)[:length], request.sampler.owed

    for tree, drafted in outcomes(lambda rng: drafter.propose([start(rng)])[0]):  # noqa: B007
        for (longer, left), chance in outcomes(verify, _MOST_VERDICTS):
            yield longer, left, drafted * chance


def output_law(
    toy: Toy, drafter: Drafter, verifier: Verifier, length: int, text: Branch = (), owed: dict[int, Probs] | None = None
) -> dict[Branch, float]:
    """Of a step, continued by the target itself once nothing is owed. If that is the target's law, so is any run's."""
    ends: dict[tuple[Branch, tuple[float, ...]], float] = defaultdict(float)
    for longer, left, chance in step_outcomes(toy, drafter, verifier, length, text, owed):
        ends[longer, tuple(left.get(1 + len(longer), ()))] += chance
    law: dict[Branch, float] = defaultdict(float)
    for (longer, probs), chance in ends.items():
        if probs and len(text) < len(longer) < length:
            rest = output_law(toy, drafter, verifier, length, longer, {1 + len(longer): np.array(probs)})
        else:
            rest = toy.law(longer, length)
        for whole, share in rest.items():
            law[whole] += chance * share
    return law


def distance(law: dict[Branch, float], other: dict[Branch, float]) -> float:
    """Total variation."""
    return sum(abs(law.get(text, 0) - other.get(text, 0)) for text in {*law, *other}) / 2
