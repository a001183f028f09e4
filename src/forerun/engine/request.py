"""One prompt on its way through the loop."""

from collections import deque
from collections.abc import Iterator, Sequence

from forerun.backends.base import Cache
from forerun.engine.extras import Extras
from forerun.engine.results import Chunk, FinishReason, Output, Stats
from forerun.engine.scheduler import Grant
from forerun.engine.text_stream import TextStream
from forerun.errors import EngineError, ForerunError
from forerun.models.inputs import Reading
from forerun.models.model import Model
from forerun.models.reader import check_ids
from forerun.models.reasoning import find_thinking
from forerun.sampling import logprobs
from forerun.sampling.constraint import Grammar
from forerun.sampling.grammar import answer_rules
from forerun.sampling.options import Sampling
from forerun.sampling.sampler import Sampler
from forerun.tree import DraftTree, Floats


class Request:
    def __init__(
        self,
        model: Model,
        context: int,
        reading: Reading,
        is_chat: bool,
        sampling: Sampling,
        guarantee: str,
        extras: Extras,
    ) -> None:
        self.tokens, self.attachment = reading.tokens, reading.attachment
        if extras.score_prompt and self.attachment:
            raise ForerunError(f"{model.name} gives no log-probabilities for such a prompt: leave out echo")
        self.prompt_length = len(self.tokens)
        self.stats = Stats(prompt_tokens=len((self.attachment and self.attachment.tokens) or self.tokens))
        vocab_size = model.vocab_size
        check_ids("logit_bias", list(sampling.logit_bias), vocab_size)
        check_ids("stop_token_ids", sampling.stop_token_ids, vocab_size)
        self.longest = min(context, len(self.tokens) + (sampling.max_tokens or context))
        grammar = extras.grammar
        if grammar is None and (rules := answer_rules(sampling)):
            grammar = Grammar(model, rules, find_thinking(model.tokenizer, self.tokens, is_chat))
        if grammar and reading.form and reading.form.opening:
            raise ForerunError(f"{model.name} opens its answer with tokens of its own: leave out the grammar")
        # A special token never reaches the text, so a stop string that names one stands for the token.
        special = model.tokenizer.special_ids
        named = (special[text] for text in sampling.stop if special.get(text, vocab_size) < vocab_size)
        own_ends = frozenset[int]() if extras.ignore_end and not grammar else model.end_tokens
        self.end_tokens = own_ends.union(sampling.stop_token_ids, named)
        self.sampler = Sampler(
            sampling, self.tokens, vocab_size, self.end_tokens, extras.sample_index, grammar, reading.form
        )
        self.owner, self.speculates, self.prediction = extras.owner, extras.speculate, extras.prediction
        self.tenant = extras.tenant
        self.siblings: Sequence[list[int]] = ()
        self.prompt_logprobs: list[logprobs.Logprob] = []  # from the second token on
        self._scores_prompt = extras.score_prompt
        self._tokenizer = model.tokenizer
        self._guarantee = guarantee
        self._text = TextStream(model.tokenizer, self.tokens, sampling.stop, extras.markers)
        self._said: list[Chunk] = []

        self.cache: Cache | None = None
        self.depth_limit = self.node_limit = 0
        self.arrived = 0.0
        self.started: float | None = None
        self.streamed = False
        self.unread: deque[Chunk] = deque()
        self.output: Output | None = None
        self.error: Exception | None = None
        self.cancelled = False

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def finished(self) -> bool:
        return self.cancelled or self.output is not None or self.error is not None

    @property
    def paused(self) -> bool:
        """A stream runs no further ahead of its reader than one step."""
        return self.streamed and bool(self.unread)

    @property
    def is_decoding(self) -> bool:
        """Only its last token is missing from the cache."""
        return self.cache is not None and self.generated > 0 and len(self.cache.tokens) == len(self.tokens) - 1

    @property
    def reusable(self) -> int:
        """How many of its first tokens it needs no logits from."""
        unscored = self._scores_prompt and len(self.prompt_logprobs) < self.prompt_length - 1
        return len(self.prompt_logprobs) if unscored else len(self.tokens) - 1

    def begin_pass(self, grant: Grant, now: float) -> bool:
        """Sets the limits of this step's draft, and returns whether there is room for one."""
        assert self.cache
        cached, length = len(self.cache.tokens), len(self.tokens)
        if self.started is None:
            self.started, self.stats.cached_tokens = now, cached
        # The first token never waits for a drafter.
        decoding = self.speculates and self.generated > 0 and cached + grant.rows == length
        self.depth_limit, self.node_limit = self.longest - length - 1 if decoding else 0, grant.nodes
        return self.depth_limit > 0 and self.node_limit > 0

    def score_prompt(self, position: int, logits: Floats) -> None:
        """Takes the logits at the tokens from `position` on."""
        top = self.sampler.options.logprobs or 0
        for at in range(self.reusable, position + len(logits)):
            self.prompt_logprobs.append(
                logprobs.describe(logits[at - position], self.tokens[at + 1], top, self._tokenizer)
            )

    def accept(self, tree: DraftTree, logits: Floats, verified: Iterator[int], now: float) -> None:
        """Appends the verified tokens up to the first stop. A failure ends this request and no other."""
        try:
            tokens = []
            for token in verified:
                tokens.append(token)
                if token in self.end_tokens or len(self.tokens) + len(tokens) == self.longest:
                    break
                if tree.open_ended and tuple(tokens) == tree.branches[-1]:
                    break
            if not tokens:
                raise EngineError("the verifier gave no token: it must yield one more after the path")
        except ForerunError as error:
            self.error = error
            return
        try:
            self._count_pass(tree, now)
            node = 0
            for token in tokens:
                child = tree.child(node, token)
                if child is not None:
                    self.stats.accepted += 1
                    _tally(self.stats.accepted_by, tree, child)
                self._append(token, logits[node], None if child is None else tree.origins[child])
                if self.output or child is None:
                    break
                node = child
        except BaseException:
            self.error = EngineError("the request was interrupted midway through a token: send it again")
            raise

    def _count_pass(self, tree: DraftTree, now: float) -> None:
        stats = self.stats
        if self.generated == 0:
            stats.first_token_seconds = now - self.arrived
        else:
            stats.passes += 1
            stats.drafted += len(tree) - 1
            for node in range(1, len(tree)):
                _tally(stats.drafted_by, tree, node)
            stats.decode_seconds = now - self.arrived - stats.first_token_seconds

    def _append(self, token: int, logits: Floats, guessed_by: str | None) -> None:
        options = self.sampler.options
        self.tokens.append(token)
        logprob = None
        if options.logprobs is not None:
            logprob = logprobs.describe(logits, token, options.logprobs, self._tokenizer)
        ended = token in self.end_tokens
        text = "" if ended else self._text.push(token, may_stop=self.generated >= options.min_tokens)
        output = None
        if ended or self._text.stopped or len(self.tokens) == self.longest:
            text += self._text.flush()
            output = self._output(text, logprob, "stop" if ended or self._text.stopped else "length")
        self._said.append(Chunk(text, token, guessed_by, logprob, output))
        self.unread.append(self._said[-1])
        self.output = output

    def _output(self, last_text: str, last_logprob: logprobs.Logprob | None, reason: FinishReason) -> Output:
        text = "".join(chunk.text for chunk in self._said) + last_text
        scores = [*(chunk.logprob for chunk in self._said if chunk.logprob), last_logprob] if last_logprob else None
        return Output(text, self.tokens[self.prompt_length :], reason, scores, self.stats, self._guarantee)


def _tally(counts: dict[str, list[int]], tree: DraftTree, node: int) -> None:
    by_depth, depth = counts.setdefault(tree.origins[node], []), len(tree.branches[node])
    by_depth += [0] * (depth - len(by_depth))
    by_depth[depth - 1] += 1
