"""A network that reads the target's hidden states, as a source of guesses."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath

import numpy as np

from forerun import _core
from forerun.backends.base import Cache, Layered, Rows
from forerun.drafting.base import Confidence, DraftQuery, DraftRequest, Guesses, Source
from forerun.drafting.from_logits import confidence_from, guesses_from
from forerun.drafting.resources import Resources
from forerun.drafting.trained.reading import Node, Reading
from forerun.errors import ForerunError
from forerun.tree import Branch, Floats

# Storing a position's keys and values takes about this share of a row that guesses.
_READING_SHARE = 0.1
# So few positions ride in the root's step for less than a call of their own would cost.
_MOST_CARRIED = 8


class Trained(Source):
    """`kind` insists on an architecture, and `model` names a folder in place of the engine's draft."""

    name, allows_trial, prior_acceptance = "trained", False, 0.55
    option_value = 2.0  # building on a node costs little

    def __init__(
        self, resources: Resources, kind: str = "", model: str = "", weights: str = "q8", sample: bool = False
    ) -> None:
        if model != "":
            resources = resources.with_draft(model)
        self.backend, self.cost_hint = resources.load_trained(weights)
        self._drafter, self._network, self._resources = self.backend.drafter, self.backend.network, resources
        if kind not in ("", own := self._network.kind):
            raise ForerunError(f"{self._drafter.name} is {own}, not {kind}: speculate with {own} or auto")
        self.name += f" {PurePath(model).name}" if model else ""
        self.samples, self.needs_states = sample, self._network.taps
        self._window = self._drafter.window if self._network.attention else 1
        self.goes_stepwise = self._network.block == 1
        self._carries = bool(self._network.attention and self._network.shift)
        self._vocabulary = self._drafter.vocabulary.astype(np.uint32)
        self._readings: dict[DraftRequest, Reading] = {}

    def start(self) -> None:
        self.backend.load()

    def observe_states(self, request: DraftRequest, position: int, states: Mapping[int, Floats]) -> None:
        reading = self._readings.get(request) or self._readings.setdefault(request, Reading(position, position))
        reading.add(position, np.concatenate([states[tap] for tap in self.needs_states], axis=1), self._window)

    def backlog(self, request: DraftRequest) -> int | None:
        reading = self._readings.get(request)
        if reading is None or reading.end != len(request.tokens) - 1:
            return None
        return int(_READING_SHARE * (reading.end - reading.first)) if self._network.attention else 0

    def guess(self, queries: Sequence[DraftQuery], count: int) -> list[Guesses]:
        self.prepare(queries)
        return [
            self._guesses(node.logits, query, count) if (node := self._node(query)) else Guesses() for query in queries
        ]

    def confidence(self, query: DraftQuery, guesses: Guesses) -> Confidence:
        node = self._node(query)
        assert node
        return confidence_from(self._by_target_id(node.logits, query), query, guesses)

    def is_prepared(self, query: DraftQuery) -> bool:
        return self._node(query) is not None

    def keep_states(self) -> None:
        if self._network.ignores_guesses:
            raise ForerunError(f"the states of {self._drafter.name} say nothing of its guesses: choose another drafter")

    def state_at(self, query: DraftQuery) -> Floats | None:
        return node.state[-self._network.width :] if (node := self._node(query)) else None

    def prepare(self, queries: Sequence[DraftQuery]) -> None:
        network = self._network
        queries = [
            query for query in queries if len(query.branch) < network.depth and self.backlog(query.request) is not None
        ]
        ready = self._catch_up(dict.fromkeys(query.request for query in queries))
        keys = ((request, self._key(branch)) for request, branch in queries if request in ready)
        missing = dict.fromkeys(
            DraftQuery(request, key[:depth]) for request, key in keys for depth in range(len(key) + 1)
        )
        while due := [query for query in missing if self._is_due(query)]:
            # Rows share a step if they take the same weights and the same kind of input.
            level = min(len(query.branch) for query in due)
            wave = [query for query in due if len(query.branch) == level or (level and not network.differs_by_depth)]
            self._step(wave, level)
            for query in wave:
                del missing[query]

    def finish(self, request: DraftRequest) -> None:
        if (reading := self._readings.pop(request, None)) and reading.cache:
            self._settle(reading)
            self.backend.close(reading.cache)

    def _key(self, branch: Branch) -> Branch:
        return (0,) * len(branch) if self._network.ignores_guesses else branch

    def _node(self, query: DraftQuery) -> Node | None:
        reading = self._readings.get(query.request)
        is_current = reading and reading.length == len(query.request.tokens)
        return reading.nodes.get(self._key(query.branch)) if reading and is_current else None

    def _is_due(self, query: DraftQuery) -> bool:
        nodes = self._readings[query.request].nodes
        return query.branch not in nodes and (not query.branch or query.branch[:-1] in nodes)

    def _guesses(self, logits: Floats, query: DraftQuery, count: int) -> Guesses:
        sampler, vocabulary = query.request.sampler, self._vocabulary
        if sampler.keeps_the_order and (sampler.greedy or not self.samples):
            places, chances = _core.likeliest(sampler.scores_of(vocabulary, logits, query.branch), count)
            return Guesses(vocabulary[places].tolist(), chances)
        return guesses_from(self._by_target_id(logits, query), query, count, self.samples)

    def _by_target_id(self, logits: Floats, query: DraftQuery) -> Floats:
        whole = np.full(query.request.sampler.vocab_size, -np.inf, np.float32)
        whole[self._vocabulary] = logits
        return whole

    def _catch_up(self, requests: Iterable[DraftRequest]) -> set[DraftRequest]:
        """Has the drafter read each text up to its root. Returns those that there was room for."""
        backend, shift, ready = self.backend, self._network.shift, set()
        for request in requests:
            reading = self._readings[request]
            if reading.length == len(request.tokens):
                ready.add(request)
                continue
            reading.nodes = {}
            if reading.cache is None:
                reading.cache = self._open(request, reading)
            self._settle(reading)
            if self._network.attention and reading.end - reading.first > shift * _MOST_CARRIED:
                if not backend.has_room(cache := reading.cache, reading.end - reading.first):
                    continue
                first, states = reading.take(leaving=shift)
                backend.remember(cache, request.tokens[first + shift : reading.end], states)
            reading.length = len(request.tokens)
            ready.add(request)
        return ready

    def _settle(self, reading: Reading) -> None:
        """Keeps the text's positions among the pending nodes, and drops the guesses."""
        assert reading.cache
        carried, reading.carried = reading.carried, 0
        self.backend.commit(reading.cache, reading.cache.pending_tokens[:carried])

    def _open(self, request: DraftRequest, reading: Reading) -> Cache:
        """Where the target took a prefix from its cache there are no states, so the drafter's own cache must serve.

        What that lacks is left out. Only the guesses can suffer.
        """
        if not self._network.attention:
            return Cache()
        shift = self._network.shift
        cache = self.backend.open(request.tokens[shift : reading.first + shift], request.owner)
        if shift and len(cache.tokens) == reading.first - 1:  # the last shared state went with another token
            reading.waiting.insert(0, reading.waiting[0][:1])
            reading.first -= 1
        return cache

    def _step(self, wave: Sequence[DraftQuery], depth: int) -> None:
        network, branches, work = self._network, dict[DraftRequest, list[Branch]](), dict[DraftRequest, Rows]()
        for request, branch in wave:
            branches.setdefault(request, []).append(branch)
        for request, own in branches.items():
            if self._has_room(request, rows := self._rows(request, own)):
                work[request] = rows
        if not work:
            return
        places = [len(rows.cache.pending_tokens) + len(rows.tokens) - rows.outputs for rows in work.values()]
        inputs = None if network.block > 1 else np.concatenate(self._inputs(work, branches))
        states, logits = self.backend.step(list(work.values()), inputs, depth)
        row = 0
        for request, place in zip(work, places, strict=True):
            keys = branches[request]
            if network.block > 1:
                keys, row = [(0,) * level for level in range(network.depth)], row + network.block - network.depth
            nodes = {key: Node(place + at, states[row + at], logits[row + at]) for at, key in enumerate(keys)}
            (reading := self._readings[request]).nodes.update(nodes)
            if self._carries and not depth:
                reading.first, reading.waiting, reading.carried = reading.end, [], place + 1
            row += len(keys)

    def _rows(self, request: DraftRequest, branches: Sequence[Branch]) -> Rows:
        reading = self._readings[request]
        assert reading.cache
        if not branches[0]:
            self.backend.drop_pending(reading.cache)  # which an interrupted step may have left
            if self._carries:
                tokens = request.tokens[reading.first + 1 :]
                return Rows(reading.cache, tokens, range(-1, len(tokens) - 1), 1)
            tokens = self._network.block_of(request.tokens[-1])
            return Rows(reading.cache, tokens, range(-1, len(tokens) - 1), len(tokens))
        parents = [reading.nodes[branch[:-1]].place for branch in branches]
        return Rows(reading.cache, [branch[-1] for branch in branches], parents, len(branches))

    def _has_room(self, request: DraftRequest, rows: Rows) -> bool:
        if self._network.exits_early:
            nodes = len(rows.cache.pending_tokens) + len(rows.tokens)
            # Any more of the target's slots might be another request's.
            if not request.cache or nodes > 1 + request.node_limit:
                return False
            if not self._resources.target.has_room(request.cache, nodes):
                return False
        return not self._network.attention or self.backend.has_room(rows.cache, len(rows.tokens))

    def _inputs(self, work: Mapping[DraftRequest, Rows], branches: Mapping[DraftRequest, list[Branch]]) -> list[Floats]:
        if self._network.exits_early:
            target, trees = self._resources.target, []
            for request, (own, tokens, parents, *_) in work.items():
                assert request.cache
                whole = [*own.pending_tokens, *tokens], [*own.pending_parents, *parents]
                trees.append(Rows(request.cache, *whole, len(tokens)))
            assert isinstance(target, Layered)
            return target.begin(trees, self._network.taps[0])
        inputs = []
        for reading, branch in ((self._readings[request], branch) for request in work for branch in branches[request]):
            if branch:
                inputs.append(reading.nodes[branch[:-1]].state[None])
            else:
                inputs += reading.waiting if self._carries else [reading.waiting[-1][-1:]]
        return inputs
