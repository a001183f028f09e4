"""KL divergence of Forerun and of llama.cpp (through llama-cpp-python) from a GGUF file's own values in float32."""

import argparse
from importlib import import_module
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun.backends.base import Backend, Rows
from forerun.bench.prompts import load_questions
from forerun.engine.store import ModelStore
from forerun.tree import Floats


def forerun_logits(backend: Backend, tokens: list[int]) -> Floats:
    cache = backend.open(())
    ((logits, _),) = backend.forward([Rows(cache, tokens, range(-1, len(tokens) - 1), len(tokens))])
    backend.close(cache)
    return logits


def log_softmax(logits: Floats) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="in Spec-Bench's format")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--task", default="summarization")
    parser.add_argument("--texts", type=int, default=4)
    parser.add_argument("--length", type=int, default=128)
    options = parser.parse_args()
    texts = [q.text for q in load_questions(options.prompts, per_task=options.texts) if q.task == options.task]
    for file in options.files:
        exact = ModelStore(file, weights="f32")
        packed = ModelStore(file)
        peer = import_module("llama_cpp").Llama(file, n_ctx=options.length, logits_all=True, verbose=False)
        divergences = []
        for text in texts:
            tokens = exact.model.tokenizer.encode(text)[: options.length]
            peer.reset()
            peer.eval(tokens)
            truth = log_softmax(forerun_logits(exact.load_target(), tokens))
            rivals = forerun_logits(packed.load_target(), tokens), peer.scores[: len(tokens)]
            divergences.append(
                [(np.exp(truth) * (truth - log_softmax(logits))).sum(axis=1).mean() for logits in rivals]
            )
        ours, theirs = np.mean(divergences, axis=0)
        print(f"{file}: Forerun {ours:.5f}, llama.cpp {theirs:.5f} nats a token", flush=True)


if __name__ == "__main__":
    main()
