"""What each weight format costs: perplexity, and agreement with the first format, on a file of prompts."""

import argparse
import math
from pathlib import Path

import numpy as np

from forerun import _core
from forerun.backends.base import Rows
from forerun.bench.prompts import load_questions
from forerun.engine.store import ModelStore


def measure(model: str, weights: str, texts: list[str], length: int) -> tuple[list[float], list[int]]:
    """The loss of every token but each text's first, and the model's own first choices."""
    models = ModelStore(model, weights=weights)
    models.load_target()
    losses, choices = [], []
    for text in texts:
        tokens, cache = models.model.tokenizer.encode(text)[:length], models.target.open(())
        rows = len(tokens) - 1
        ((logits, _),) = models.target.forward([Rows(cache, tokens[:-1], range(-1, rows - 1), rows)])
        models.target.close(cache)
        losses += [_core.log_sum_exp(row, 1.0) - float(row[t]) for row, t in zip(logits, tokens[1:], strict=True)]
        choices += logits.argmax(axis=1).tolist()
    return losses, choices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path, help="in Spec-Bench's format")
    parser.add_argument("--task", default="summarization")
    parser.add_argument("--texts", type=int, default=12)
    parser.add_argument("--length", type=int, default=384)
    parser.add_argument("--weights", default="auto,q8,q4")
    options = parser.parse_args()
    texts = [q.text for q in load_questions(options.prompts, per_task=options.texts) if q.task == options.task]
    first_choices = None
    for weights in options.weights.split(","):
        losses, choices = measure(options.model, weights, texts, options.length)
        first_choices = first_choices or choices
        print(
            f"{options.model} {weights}: perplexity {math.exp(np.mean(losses)):.3f} over {len(losses)} tokens, "
            f"same first choice {np.mean(np.equal(choices, first_choices)):.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
