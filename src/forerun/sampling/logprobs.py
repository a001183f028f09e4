"""Log-probabilities under the raw model."""

from dataclasses import dataclass

from forerun import _core
from forerun.models.tokenizer import Tokenizer
from forerun.tree import Floats


@dataclass(frozen=True)
class Logprob:
    token_id: int
    text: str
    logprob: float
    top: tuple["Logprob", ...] = ()
    """The likeliest tokens at this position, best first."""


def describe(logits: Floats, token: int, top: int, tokenizer: Tokenizer) -> Logprob:
    total = _core.log_sum_exp(logits, 1.0)

    def entry(token: int, alternatives: tuple[Logprob, ...] = ()) -> Logprob:
        text = tokenizer.token_bytes(token).decode(errors="replace")
        return Logprob(token, text, min(0.0, float(logits[token]) - total), alternatives)

    likeliest = _core.top_k(logits, top) if top else []
    return entry(token, tuple(map(entry, likeliest)))
