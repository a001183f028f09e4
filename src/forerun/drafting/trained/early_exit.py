"""The target's hidden states at an early layer, for a drafter that starts every row from them."""

from collections.abc import Sequence

from forerun.backends.base import Backend, Cache, PassSpec, Rows, View
from forerun.drafting.base import DraftRequest
from forerun.drafting.trained.progress import Progress
from forerun.tree import Floats


def reserve_early_exit(target: Backend, request: DraftRequest, progress: Progress, rows: Rows) -> bool:
    """Readies a scratch fork of the target's cache for the drafter's next `rows`. Returns whether there is room."""
    nodes = len(rows.cache.pending_tokens) + len(rows.tokens)
    if request.cache is None or nodes > 1 + request.node_limit:  # any more pages might be another request's
        return False
    fork = progress.target_fork
    if not (fork and fork.is_open and _has_same_tree(fork, rows)):
        if fork:
            target.close(fork)
        fork = progress.target_fork = target.fork(request.cache, scratch=True)
    return fork is not None and target.reserve(fork, nodes - len(fork.pending_tokens))


def early_states(target: Backend, layer: int, batch: Sequence[tuple[Progress, Rows]]) -> list[Floats]:
    """The states that enter this layer, at each item's rows. A new fork also runs on the nodes before them."""
    work = []
    for progress, rows in batch:
        assert progress.target_fork
        done = len(progress.target_fork.pending_tokens)
        tokens = [*rows.cache.pending_tokens, *rows.tokens][done:]
        parents = [*rows.cache.pending_parents, *rows.parents][done:]
        work.append(Rows(progress.target_fork, tokens, parents, 0))
    results = target.forward(work, PassSpec(taps=[layer], view=View(exit=layer)))
    states = []
    for (_, rows), result in zip(batch, results, strict=True):
        assert result.states is not None
        states.append(result.states[0, -len(rows.tokens) :])
    return states


def _has_same_tree(fork: Cache, rows: Rows) -> bool:
    return fork.pending_tokens == rows.cache.pending_tokens and fork.pending_parents == rows.cache.pending_parents
