"""A trace: the target's tokens and top logits for a set of prompts, and what its passes cost."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun import _core
from forerun.drafting.base import DraftRequest, NoDraft, Step
from forerun.errors import ForerunError, check_integer
from forerun.replay.cost_table import CostTable, parse_cost_table
from forerun.sampling.options import Sampling
from forerun.stored import Arrays, StoredFormat
from forerun.tree import Floats

TRACE = StoredFormat("trace", 1)
TOP = 16  # logits that are kept at each position
_LONGEST_CONTEXT = 2**31


@dataclass(frozen=True)
class Recording:
    id: str
    task: str
    prompt_length: int
    tokens: list[int]  # the prompt and the answer
    top_tokens: NDArray[np.int32]  # [tokens - 1, TOP]: the target's likeliest after each token but the last
    top_logits: Floats


@dataclass(frozen=True)
class Trace:
    model: str
    tokenizer: str
    weights: str
    draft: str | None
    context: int
    sampling: Sampling
    costs: CostTable
    recordings: Sequence[Recording]

    def write(self, path: Path) -> None:
        about: dict[str, Any] = {
            name: getattr(self, name) for name in ("model", "tokenizer", "weights", "draft", "context")
        }
        about |= {
            "sampling": dataclasses.asdict(self.sampling),
            "costs": self.costs.as_json(),
            "questions": [(each.id, each.task, each.prompt_length, len(each.tokens)) for each in self.recordings],
        }
        names = ("tokens", "top_tokens", "top_logits")
        TRACE.write(
            path, about, {name: np.concatenate([getattr(each, name) for each in self.recordings]) for name in names}
        )


def read_trace(path: Path) -> Trace:
    about, arrays = TRACE.read(path)
    try:
        _check_types(about, arrays)
        recordings = []
        start = 0
        for number, (name, task, prompt_length, length) in enumerate(about.pop("questions")):
            first_row = start - number  # each recording has one row fewer than it has tokens
            rows = slice(first_row, first_row + length - 1)
            tokens = arrays["tokens"][start : start + length].tolist()
            top_tokens = arrays["top_tokens"][rows]
            top_logits = arrays["top_logits"][rows]
            check_integer("a prompt's length", prompt_length, 1, len(tokens) - 1)
            if len(tokens) != length or not top_tokens.shape == top_logits.shape == (length - 1, TOP):
                raise ValueError
            recordings.append(Recording(str(name), str(task), prompt_length, tokens, top_tokens, top_logits))
            start += length
        options = about.pop("sampling")
        if options["seed"] == -1:  # in a trace it is a fixed seed, with this one's noise
            options["seed"] = 2**64 - 1
        options["logit_bias"] = {int(token): bias for token, bias in options["logit_bias"].items()}
        sampling = Sampling(**options)
        return Trace(sampling=sampling, costs=parse_cost_table(about.pop("costs")), recordings=recordings, **about)
    except (ForerunError, KeyError, TypeError, ValueError, AttributeError, OverflowError):
        raise TRACE.damaged(path) from None


def _check_types(about: dict[str, Any], arrays: Arrays) -> None:
    """Raises ValueError or ForerunError if they are not what `Trace.write` gives."""
    check_integer("context", about["context"], 2, _LONGEST_CONTEXT)
    names = [about["model"], about["tokenizer"], about["weights"]]
    if about["draft"] is not None:
        names.append(about["draft"])
    tokens = arrays["tokens"]
    top_tokens = arrays["top_tokens"]
    top_logits = arrays["top_logits"]
    if not (about["questions"] and all(isinstance(name, str) for name in names)):
        raise ValueError("it has no questions, or a name that is not text")
    if tokens.ndim != 1 or (tokens.dtype.kind, top_tokens.dtype.kind, top_logits.dtype.kind) != ("i", "i", "f"):
        raise ValueError("an array has another type")
    if not (top_logits < np.inf).all():  # minus infinity is padding
        raise ValueError("its logits are not finite")


class Recorder(NoDraft):
    """Drafts nothing, and notes the target's top logits at every position."""

    needs_prompt_logits = True

    def __init__(self) -> None:
        self._tops: dict[DraftRequest, dict[int, tuple[list[int], Floats]]] = {}

    def observe_prompt(self, request: DraftRequest, position: int, logits: Floats) -> None:
        for at, row in enumerate(logits, position):
            tokens = _core.top_k(row, TOP)
            self._tops.setdefault(request, {})[at] = tokens, row[tokens]

    def observe(self, step: Step) -> None:
        for outcome in step.outcomes:
            self.observe_prompt(outcome.subject, outcome.length - 1, outcome.logits)

    def take(self, request: DraftRequest, name: str, task: str) -> Recording:
        """Removes and returns what was noted of the request."""
        shape = len(request.tokens) - 1, TOP
        top_tokens = np.zeros(shape, np.int32)
        top_logits = np.full(shape, -np.inf, np.float32)
        for at, (tokens, logits) in self._tops.pop(request).items():
            top_tokens[at, : len(tokens)] = tokens
            top_logits[at, : len(tokens)] = logits
        return Recording(name, task, request.prompt_length, list(request.tokens), top_tokens, top_logits)
