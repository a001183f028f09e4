"""Which draft model drafts, and whether one more step of it pays."""

from collections.abc import Sequence

from forerun.drafting.base import DraftRequest
from forerun.planning.search import Pick, Search
from forerun.planning.source_stats import SourceStats
from forerun.planning.trial import ROWS as AUDITION_ROWS
from forerun.planning.trial import TRIALS, audition

# An answer is expected to go on for this many tokens more than it already has.
_HORIZON = 48
_CATCH_UP_MARGIN = 1.5
_SMALL_BACKLOG = 12


def draft_with_a_model(
    models: Sequence[SourceStats], tables: Sequence[SourceStats], search: Search, plain_seconds: float
) -> None:
    """The first that is worth a step has a text's whole tree: a second would mostly find the same tokens again."""
    if len(models) > 1:
        models = sorted(models, key=lambda account: _optimistic_token_seconds(account, search, plain_seconds))
    taken = set[int]()
    for account in models:
        if len(taken) == len(search.requests):
            account.rest()
            continue
        while _run_step(account, search, taken, plain_seconds):
            search.select(tables)
        if account.queries and account is not models[-1]:
            taken |= {pick.sequence for pick in search.picks if account in search.site(pick).asked}


def _optimistic_token_seconds(account: SourceStats, search: Search, plain_seconds: float) -> float:
    """0 for a model that is ready for none of the texts: it goes first, or it would never be probed."""
    assert account.costs
    backlogs, context = [account.source.backlog(request) for request in search.requests], _mean_length(search)
    if not any(ready := _ready(account, search, backlogs, plain_seconds)):
        return 0
    unread = sum(backlog or 0 for backlog, is_ready in zip(backlogs, ready, strict=True) if is_ready)
    catching_up = account.costs.seconds(1 + unread, context) - account.costs.seconds(1, context)
    said = min(len(request.tokens) - request.prompt_length for request in search.requests)
    return _token_seconds(account, account.hoped_rate, search, plain_seconds) + catching_up / (_HORIZON + said)


def _run_step(account: SourceStats, search: Search, taken: set[int], plain_seconds: float) -> bool:
    """Asks the model about every chosen node that is worth a row of it, so it checks the tables' guesses too."""
    assert account.costs
    requests, first = search.requests, not account.queries
    backlogs = [None if n in taken else account.source.backlog(request) for n, request in enumerate(requests)]
    if backlogs.count(None) == len(backlogs):
        account.decisions["skipped: it does not serve a text of this length"] += first
        return False
    context = _mean_length(search)
    ready = _ready(account, search, backlogs, plain_seconds)
    picks, gain = _worth_asking(account, search, ready, context)
    sequences = {pick.sequence for pick in picks}
    rows = len(picks) + sum(min(1, backlogs[sequence] or 0) for sequence in sequences)  # each has a token to catch up
    if picks and gain > search.rate * account.costs.seconds(rows, context, len(sequences)):
        unread = max((backlogs[pick.sequence] or 0, pick.sequence) for pick in picks)
        if not account.proven and _is_dear(account, requests[unread[1]], unread[0], plain_seconds):
            audition(account, requests[unread[1]], search.clock)
            return account.proven
        if first:
            account.decisions["drafted"] += 1
        _ask(account, search, picks, backlogs)
        return True
    if not first:
        return False

    if backlogs[0] is not None and _probe(account, search, backlogs, plain_seconds):
        return account.queries > 0
    if not any(ready):
        account.decisions["skipped: reading the text so far would cost more than it saves"] += 1
    elif search.site(search.picks[0]).uncovered < 0.5:
        account.decisions["skipped: a table was sure enough"] += 1
    else:
        account.decisions["skipped: right too seldom for its cost"] += 1
    return False


def _is_dear(account: SourceStats, request: DraftRequest, backlog: int, plain_seconds: float) -> bool:
    """Whether reading the backlog is worth an audition first. An encoder's input cannot be cut to an excerpt."""
    assert account.costs
    length = len(request.tokens)
    can_audition = account.source.allows_trial and 2 * AUDITION_ROWS < backlog <= 2 * length
    return can_audition and account.costs.seconds(backlog, length / 2) > plain_seconds / 2


def _probe(account: SourceStats, search: Search, backlogs: list[int | None], plain_seconds: float) -> bool:
    assert account.costs
    request, backlog = search.requests[0], backlogs[0] or 0
    if account.purse <= 0:
        return False
    if _is_dear(account, request, backlog, plain_seconds):
        said = len(request.tokens) - request.prompt_length
        # One that is known to be good, and only dear to start, has nothing to show.
        in_doubt = not account.proven or account.rescue_rate < 0.5
        if not in_doubt or said < TRIALS or account.purse < account.costs.hopeful_seconds(AUDITION_ROWS, 0):
            return False
        audition(account, request, search.clock)
    else:
        if account.purse < account.costs.hopeful_seconds(1 + backlog, len(request.tokens)):
            return False
        account.decisions["probed"] += 1
        _ask(account, search, search.picks[:1], backlogs)
        account.purse -= account.seconds
    account.purse = min(account.purse, plain_seconds / 4)  # savings must not come out as a burst of probes
    return True


def _worth_asking(account: SourceStats, search: Search, ready: list[bool], context: float) -> tuple[list[Pick], float]:
    """The nodes to ask about, and the tokens that their new children should add beyond the price of their rows."""
    assert account.costs
    own_prices, row_price = account.costs.row_prices(context), search.row_price(len(search.picks))
    picks: list[Pick] = []
    gain = 0.0
    for pick in search.picks:
        if not ready[pick.sequence] or len(pick.branch) == search.requests[pick.sequence].depth_limit:
            continue
        if (spot := search.site(pick)).forced or account in spot.asked:
            continue
        if account.source.goes_stepwise and pick.branch and not _has_read_parent(account, search, pick):
            continue
        worth = account.source.option_value * pick.chance * account.rescue_rate
        if len(picks) == len(own_prices) or worth - row_price / 2 <= search.rate * own_prices[len(picks)]:
            break
        picks.append(pick)
        gain += max(0, worth - account.source.option_value * row_price) * spot.uncovered  # each option needs a row
    return picks, gain


def _has_read_parent(account: SourceStats, search: Search, pick: Pick) -> bool:
    parent = search.notes[pick.sequence].spots[pick.branch[:-1]]
    return parent.forced or account in parent.asked


def _mean_length(search: Search) -> float:
    return sum(len(request.tokens) for request in search.requests) / len(search.requests)


def _token_seconds(account: SourceStats, chance: float, search: Search, plain_seconds: float) -> float:
    """Under the best plain chain."""
    assert account.costs
    batch = len(search.requests)
    step_seconds = account.costs.seconds(batch, _mean_length(search), batch)
    guess_seconds = step_seconds + batch * search.row_price(batch) / search.rate
    return min((plain_seconds + n * guess_seconds) / sum(chance**i for i in range(n + 1)) for n in (0, 1, 2, 4))


def _ready(account: SourceStats, search: Search, backlogs: list[int | None], plain_seconds: float) -> list[bool]:
    return [
        backlog is not None and _catching_up_pays(account, search, sequence, backlog, plain_seconds)
        for sequence, backlog in enumerate(backlogs)
    ]


def _catching_up_pays(account: SourceStats, search: Search, sequence: int, backlog: int, plain_seconds: float) -> bool:
    assert account.costs
    if backlog <= _SMALL_BACKLOG:
        return True
    request, batch = search.requests[sequence], len(search.requests)
    per_token = _token_seconds(account, account.rescue_rate, search, plain_seconds)
    said = len(request.tokens) - request.prompt_length
    tables_alone = (said + 1) / (search.notes[sequence].steps + 2)  # tokens for each pass
    saving = (plain_seconds - per_token) / batch / tables_alone * min(request.depth_limit, _HORIZON + said)
    return saving > _CATCH_UP_MARGIN * account.costs.seconds(backlog, max(0, len(request.tokens) - backlog / 2))


def _ask(account: SourceStats, search: Search, picks: list[Pick], backlogs: list[int | None]) -> None:
    assert account.costs
    sequences, before = {pick.sequence for pick in picks}, account.seconds
    backlog = sum(backlogs[sequence] or 0 for sequence in sequences)
    context = max(0, sum(len(search.requests[sequence].tokens) for sequence in sequences) - backlog / 2) / len(
        sequences
    )
    search.consult([account], picks)
    account.record_timing(len(picks) + backlog, context, len(sequences), account.seconds - before)
