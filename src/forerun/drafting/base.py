"""The contracts of drafting: a source guesses what follows a branch, and a drafter grows guesses into trees."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from forerun.backends.base import Cache, CostHint
from forerun.drafting.tracking import Tracker
from forerun.errors import ForerunError
from forerun.models.inputs import Attachment
from forerun.sampling.sampler import Sampler
from forerun.stored import Arrays
from forerun.tree import Branch, DraftTree, Drawn, Floats, Probs

Ranks = tuple[int, ...]
"""A node by the rank of each guess on the way to it."""


class DraftRequest(Protocol):
    """What drafting may read of a request."""

    tokens: list[int]  # the prompt and the output so far; it only grows
    prompt_length: int
    attachment: Attachment | None
    longest: int  # that `tokens` may become
    end_tokens: frozenset[int]
    sampler: Sampler
    owner: str  # what is learned from its text may serve this owner only
    prediction: Tracker | None  # of the output, by the user
    siblings: Sequence[list[int]]  # the tokens of other samples of the same prompt
    cache: Cache | None  # the target's, to hand to its back end
    depth_limit: int  # of this step's tree
    node_limit: int  # without the root


class Guesses(NamedTuple):
    """Next tokens, best first, each with the estimated chance that the target picks it."""

    tokens: Sequence[int] = ()
    chances: Sequence[float] = ()
    law: Probs | None = None  # what the first token was drawn from


class Confidence(NamedTuple):
    """A source's own distribution at a branch. Unlike the chances of its guesses, it has none of the target's noise."""

    first_guess: float  # the probability of the token that it guessed first
    highest: float  # of its likeliest token
    probs: Probs  # in any order


class DraftQuery(NamedTuple):
    request: DraftRequest
    branch: Branch


class Outcome(NamedTuple):
    """What became of one tree. The request's tokens already end with those that it gave."""

    subject: DraftRequest  # the request
    tree: DraftTree
    logits: Floats  # the target's, for every node; in a replay, minus infinity off the recorded text
    length: int  # of the text up to the root

    @property
    def said(self) -> list[int]:
        return self.subject.tokens[self.length :]

    @property
    def visited(self) -> list[int]:
        """The node that gave each token."""
        return self.tree.path(self.said[:-1])

    def ending(self, node: int, size: int) -> Branch:
        return (*self.subject.tokens[max(0, self.length - size) : self.length], *self.tree.branches[node])[-size:]


class Step(NamedTuple):
    outcomes: Sequence[Outcome]
    pass_seconds: float | None  # None if the pass had other rows too
    draft_seconds: float


class Part:
    """The life cycle. A part first hears of a request when it is asked about it or observes it."""

    parts: Sequence["Part"] = ()
    needs_prompt_logits = False
    needs_states: Sequence[int] = ()
    """The target's hidden states that it wants, by the back ends' numbers."""

    def start(self) -> None:
        """The target has loaded."""

    def observe_states(self, request: DraftRequest, position: int, states: Mapping[int, Floats]) -> None:
        """At the text's tokens from `position` on, if this part needs states. Those of a cached prefix never come."""

    def observe_prompt(self, request: DraftRequest, position: int, logits: Floats) -> None:
        """Logits at the tokens from `position` on, if this part needs them. The last token's come as a root's."""

    def observe(self, step: Step) -> None:
        for part in self.parts:
            part.observe(step)

    def finish(self, request: DraftRequest) -> None:
        """Frees what is held for the request. If it was only pre-empted, it will be asked about again."""
        for part in self.parts:
            part.finish(request)

    def walk(self) -> Iterator["Part"]:
        yield self
        for part in self.parts:
            yield from part.walk()


class Source(Part, ABC):
    name = "custom"
    cost_hint: CostHint | None = None
    """Set by a source that runs a model, for which many branches at once cost little more than one."""

    prior_acceptance = 0.6
    """For such a source, how often the planner expects it to be right before it has been tried."""

    option_value = 1.2
    """A node of such a source is worth this many times its own chance, since it has siblings and can be built on."""

    goes_stepwise = False
    """Such a source takes a step for each token of a branch, where a language model reads the branch in one."""

    allows_trial = True
    """Such a source can be tried on an excerpt that the target has not read."""

    occasional = False
    """Set by a source that `serves` only some requests."""

    samples = False
    """Unless decoding is greedy, it draws its first guess with the sampler's dice, and gives the law."""

    reuses_draws = False
    """What it draws depends on what was drawn in an earlier step."""

    @abstractmethod
    def guess(self, queries: Sequence[DraftQuery], count: int) -> list[Guesses]:
        """Up to `count` guesses after each branch, which need not be one that this source proposed."""

    def confidence(self, query: DraftQuery, guesses: Guesses) -> Confidence:
        """What the thresholds of a chain compare. `guesses` is its answer to `ask` in this step, and is not empty.

        A source that ranks its guesses with the target's noise overrides this.
        """
        if guesses.law is not None:
            return Confidence(guesses.chances[0], float(guesses.law.max()), guesses.law)
        unlisted = max(0, 1 - sum(guesses.chances))  # counted as one token
        return Confidence(guesses.chances[0], max(guesses.chances), np.array([*guesses.chances, unlisted]))

    def serves(self, request: DraftRequest) -> bool:
        """False if it can have nothing to say about this request."""
        return True

    def prepare(self, queries: Sequence[DraftQuery]) -> None:
        """Does at once whatever would make guesses at these branches free."""

    def is_prepared(self, query: DraftQuery) -> bool:
        return True

    def backlog(self, request: DraftRequest) -> int | None:
        """Tokens that it must read before it can guess, or None if it cannot serve this request."""
        return 0

    def keep_states(self) -> None:
        """Asked before it starts, of a source whose `state_at` will be used."""
        raise ForerunError(f"{self.name} has no hidden states: draft with a model that has the target's tokens")

    def state_at(self, query: DraftQuery) -> Floats | None:
        """Its last hidden state at a prepared branch."""
        return None

    def learned(self) -> Arrays:
        """What it has learned from the default owner's requests, for the user to keep."""
        return {}

    def restore(self, arrays: Arrays) -> None:
        """Raises ValueError or KeyError if the arrays are not what `learned` gives."""


class FixedPlan(NamedTuple):
    """Drafting that needs no look at the guesses, so that it can stay on a GPU."""

    source: Source | None
    paths: Sequence[Ranks] | None  # None leaves the shape to whatever pays


class Drafter(Part, ABC):
    @abstractmethod
    def propose(self, requests: Sequence[DraftRequest]) -> list[DraftTree]:
        """A tree for each request, within its limits."""

    @property
    def drawn(self) -> Drawn:
        """A drafter that keeps `draws` in its trees says so here."""
        return "selected" if any(isinstance(part, Source) and part.samples for part in self.walk()) else "ranked"

    def share_pass(self, rows: int) -> None:
        """The next proposal's pass has this many rows besides its trees."""

    def keep_to_chains(self) -> None:
        """The target will verify only the likeliest line of each tree."""

    def fixed_plan(self) -> FixedPlan | None:
        return None

    def should_leave_fixed_plan(self, requests: Sequence[DraftRequest]) -> bool:
        """Whether this step should depart from the fixed plan."""
        return False

    def explain(self) -> list[str]:
        return ["This recipe always drafts its documented shape, whether or not that pays."]


class NoDraft(Drafter):
    def propose(self, requests: Sequence[DraftRequest]) -> list[DraftTree]:
        return roots(requests)

    def fixed_plan(self) -> FixedPlan:
        return FixedPlan(None, ())

    def explain(self) -> list[str]:
        return ["Speculation is off."]


def roots(requests: Sequence[DraftRequest]) -> list[DraftTree]:
    return [DraftTree(request.tokens[-1]) for request in requests]
