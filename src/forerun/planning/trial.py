"""Tries a draft model on a short excerpt, which costs far less than reading a long text to find out."""

from collections.abc import Callable, Sequence

from forerun.backends.base import Cache
from forerun.drafting.base import DraftQuery, DraftRequest
from forerun.drafting.tracking import Tracker
from forerun.planning.source_stats import SourceStats
from forerun.sampling.options import Sampling
from forerun.sampling.sampler import Sampler

TRIALS = 12
ROWS = 32
# With so little context a good drafter's first choice is often wrong, but seldom all of its first few every time.
_GUESSES = 3


class _Excerpt:
    """Stands in for a request whose whole text is a few tokens."""

    prediction: Tracker | None = None
    cache: Cache | None = None
    siblings: Sequence[list[int]] = ()

    def __init__(self, whole: DraftRequest) -> None:
        tokens, vocab_size, self.owner = whole.tokens[-ROWS:-TRIALS], whole.sampler.vocab_size, whole.owner
        self.tokens, self.prompt_length, self.longest = tokens, len(tokens), ROWS
        self.attachment = whole.attachment
        self.end_tokens = frozenset[int]()
        self.sampler = Sampler(Sampling(temperature=0), tokens, vocab_size, ())
        self.depth_limit = self.node_limit = TRIALS


def audition(account: SourceStats, request: DraftRequest, clock: Callable[[], float]) -> None:
    """Asks for each of the text's last tokens in turn. The text must have at least `ROWS`."""
    assert account.costs
    excerpt, known = _Excerpt(request), request.tokens[-TRIALS:]
    start = clock()
    try:
        answers = account.source.guess([DraftQuery(excerpt, tuple(known[:depth])) for depth in range(TRIALS)], _GUESSES)
        seconds = clock() - start
    finally:
        account.source.finish(excerpt)
    account.costs.observe(ROWS - 1, ROWS / 2, 1, seconds)
    account.total_seconds += seconds
    account.purse -= seconds
    account.record_audition(sum(token in guesses.tokens for token, guesses in zip(known, answers, strict=True)), TRIALS)
    account.decisions["auditioned on an excerpt"] += 1
