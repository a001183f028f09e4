"""Serves a drafter another kind of prompt than it was trained on, and lets it learn in the pauses.

Acceptance is measured on the last prompts of the file, which it is never given to learn from.
"""

import argparse
import logging
import time
from pathlib import Path

from forerun.bench.prompts import load_questions
from forerun.bench.race import make_requests
from forerun.engine.decoder import make_decoders
from forerun.engine.store import ModelStore
from forerun.recipes.catalogue import find_recipe
from forerun.sampling.options import Sampling
from forerun.training.online import Learner

_MEASURED = 16  # prompts
_BURST = 32  # requests between two pauses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("drafter")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--speculate", default="eagle3")
    parser.add_argument("--bursts", type=int, default=4, help=f"of {_BURST} requests each")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("forerun").setLevel(logging.INFO)
    questions = load_questions(arguments.prompts)
    sampling = Sampling(temperature=0, max_tokens=128)
    learner = Learner(ModelStore(arguments.model, draft=arguments.drafter), find_recipe(arguments.speculate))
    served = questions[:-_MEASURED]
    measured = questions[-_MEASURED:]
    seconds = 0.0
    texts = None
    for burst in range(arguments.bursts + 1):
        (measurer,) = make_decoders(learner.models_of(""), [find_recipe(arguments.speculate)])
        outputs = measurer.complete(make_requests(measurer, measured, sampling))
        rate = sum(len(output.token_ids) - 1 for output in outputs) / sum(output.stats.passes for output in outputs)
        texts = texts or [output.token_ids for output in outputs]
        same = texts == [output.token_ids for output in outputs]
        print(f"{burst * _BURST} requests, {seconds:.0f} s of learning: {rate:.2f} tokens a pass, same text: {same}")
        if burst < arguments.bursts:
            learner.decoder.complete(make_requests(learner.decoder, served[burst * _BURST :][:_BURST], sampling))
            start = time.monotonic()
            while learner.work_while_idle():
                pass
            seconds += time.monotonic() - start


if __name__ == "__main__":
    main()
