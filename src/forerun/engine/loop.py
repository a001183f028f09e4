"""The one decoding loop. Plain decoding is its empty draft, and reading a prompt is a pass without logits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from forerun.backends.base import Backend, Layered, Rows
from forerun.drafting.base import Drafter, Outcome, Step
from forerun.drafting.tables import TableSource
from forerun.engine.request import Request
from forerun.engine.run_queue import RunQueue
from forerun.engine.scheduler import TokenBudget
from forerun.errors import ForerunError
from forerun.tree import DraftTree, Floats
from forerun.verifying.base import Probe, Verifier


class DeviceStep(Protocol):
    """Drafts, runs the target and verifies in one go, without coming back from a GPU."""

    def run(self, requests: Sequence[Request]) -> bool:
        """Gives tokens to requests that are all decoding, or returns False and leaves the step to the host."""

    def explain(self) -> list[str]: ...


class Loop:
    """A cache only ever commits a prefix of its request's tokens, so a step can be abandoned anywhere."""

    def __init__(
        self,
        backend: Backend,
        drafter: Drafter,
        verifier: Verifier,
        clock: Callable[[], float],
        total_nodes: int,
        table_bytes: int,
    ) -> None:
        self.backend = backend
        self.drafter = drafter
        self.verifier = verifier
        self.device_step: DeviceStep | None = None
        self._clock = clock
        if backend.shapes == "chains":
            drafter.keep_to_chains()
        for part in drafter.walk():
            part.start()
        self._state_readers = [part for part in drafter.walk() if part.needs_states]
        self._layers = sorted(set(verifier.needs_states).union(*(part.needs_states for part in self._state_readers)))
        if self._layers and not isinstance(backend, Layered):
            raise ForerunError("this recipe needs hidden states, which this target does not show: choose another")
        self._prompt_readers = [part for part in drafter.walk() if part.needs_prompt_logits]
        self._tables = [part.tables for part in drafter.walk() if isinstance(part, TableSource) and part.tables]
        for tables in self._tables:
            tables.budget = table_bytes // len(self._tables)
        self._heard_of: set[Request] = set()  # by the drafter, since they last got pages
        # Not a method of the loop: a cycle would keep the models in memory until the collector ran.
        let_go = partial(_let_go, drafter, self._heard_of)
        self.run_queue = RunQueue(backend, total_nodes, bool(self._prompt_readers), let_go)

    def add(self, *requests: Request) -> None:
        """One call's requests, which share its turns. Safe to call from another thread during a step."""
        for request in requests:
            request.arrived = self._clock()
        self.run_queue.queue.add(requests)

    def step(self, only: Request | None = None) -> None:
        """`only` keeps the others out of the pass, which finds the request that made a step fail."""
        self.settle()
        batch = [
            (request, token_budget) for request, token_budget in self.run_queue.next_batch() if only in (None, request)
        ]
        total_rows, start = sum(token_budget.rows for _, token_budget in batch), self._clock()
        drafting = [request for request, token_budget in batch if request.begin_pass(token_budget, start)]
        self._heard_of.update(request for request, _ in batch if request.speculates)
        if (
            self.device_step
            and batch
            and all(request.is_decoding for request, _ in batch)
            and self.device_step.run([request for request, _ in batch])
        ):
            self.settle()
            return
        drafts = {}
        if drafting:
            self.drafter.share_pass(total_rows - len(drafting))
            drafts = dict(zip(drafting, self.drafter.propose(drafting), strict=True))
        trees = [drafts.get(request) or DraftTree(request.tokens[-1]) for request, _ in batch]
        if self.backend.shapes == "chains":
            trees = [tree.best_chain() for tree in trees]
        drafted = self._clock()
        probes = [self._probe(request, tree) for (request, _), tree in zip(batch, trees, strict=True)]
        work = [self._rows(*item, tree, probe) for item, tree, probe in zip(batch, trees, probes, strict=True)]
        results = self._forward(work)
        pass_seconds = self._clock() - drafted

        outcomes = []
        for (request, token_budget), tree, probe, rows, (logits, states) in zip(
            batch, trees, probes, work, results, strict=True
        ):
            cached, length = len(rows.cache.tokens), len(request.tokens)
            nodes = len(tree) + len(probe.tokens) if cached + token_budget.rows == length else 0
            if (root := len(rows.tokens) - nodes) > 0:
                self._read_prompt(request, cached, logits[: len(logits) - nodes])
            if nodes:
                logits, tree.states = logits[-nodes:], {n: own[root : root + len(tree)] for n, own in states.items()}
                request.accept(tree, logits, self.verifier.verify(tree, logits, request.sampler), self._clock())
                if request.speculates:
                    outcomes.append(Outcome(request, tree, logits[: len(tree)], length))
            if self._state_readers and request.speculates:
                kept = [*range(root), *(root + node for node in (outcomes[-1].visited if nodes else ()))]
                for reader in self._state_readers:
                    reader.observe_states(request, cached, {n: states[n][kept] for n in reader.needs_states})
        self.drafter.observe(Step(outcomes, pass_seconds if len(outcomes) == total_rows else None, drafted - start))
        self.settle()

    def explain(self) -> list[str]:
        return [*self.drafter.explain(), *(self.device_step.explain() if self.device_step else ())]

    def settle(self) -> None:
        """Commits what was accepted, and frees the requests that have ended."""
        slots = self.backend.page_slots
        for request in self.run_queue.admitted:
            # An abandoned step may have taken pages and left nothing pending.
            if (cache := request.cache) and (
                cache.pending_tokens or (len(cache.pages) - 1) * slots >= len(cache.tokens)
            ):
                self.backend.commit(cache, request.tokens[len(cache.tokens) : request.reusable])
        self.run_queue.drop_finished()
        for tables in self._tables:
            tables.trim()

    def _forward(self, work: Sequence[Rows]) -> list[tuple[Floats, dict[int, Floats]]]:
        if not (self._layers and work):
            return [(logits, {}) for logits in self.backend.forward(work)]
        assert isinstance(self.backend, Layered)
        results = self.backend.inspect(work, self._layers)
        return [(logits, dict(zip(self._layers, states, strict=True))) for logits, states in results]

    def _read_prompt(self, request: Request, position: int, logits: Floats) -> None:
        if len(logits):
            request.score_prompt(position, logits)
            for reader in self._prompt_readers if request.speculates else ():
                reader.observe_prompt(request, position, logits)

    def _probe(self, request: Request, tree: DraftTree) -> Probe:
        probe = self.verifier.probe(tree, request.tokens) if len(tree) > 1 else Probe()
        rows = len(tree) - 1 + len(probe.tokens)
        return probe if rows <= min(request.node_limit, self.backend.context - len(request.tokens)) else Probe()

    def _rows(self, request: Request, token_budget: TokenBudget, tree: DraftTree, probe: Probe) -> Rows:
        """The request's uncached tokens as a chain, with the draft hanging from the last."""
        assert request.cache
        cached = len(request.cache.tokens)
        tokens, parents = request.tokens[cached : cached + token_budget.rows], list(range(-1, token_budget.rows - 1))
        outputs = 0
        if cached + token_budget.rows == len(request.tokens):
            tokens += [*tree.tokens[1:], *probe.tokens]
            parents += [token_budget.rows - 1 + parent for parent in (*tree.parents[1:], *probe.parents)]
            outputs = len(tree) + len(probe.tokens)
        every_row = self._prompt_readers or request.reusable < len(request.tokens) - 1
        open_ended = tree.open_ended and not probe.tokens
        return Rows(request.cache, tokens, parents, len(tokens) if every_row else outputs, open_ended)


def _let_go(drafter: Drafter, heard_of: set[Request], request: Request) -> None:
    if request in heard_of:
        heard_of.remove(request)
        drafter.finish(request)
