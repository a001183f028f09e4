"""Compares drafters for one model, each under the recipe of its architecture. Greedy.

Tokens a pass are counted in batches, on all the prompts. Speed is timed on the first few of each task, in one race.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun.bench.prompts import load_questions
from forerun.bench.race import ALL_TASKS, make_requests, run_race, score
from forerun.engine.decoder import Decoder, make_decoders, warm_up
from forerun.engine.store import ModelStore
from forerun.models.drafters.record import FILE
from forerun.recipes.catalogue import NAMED
from forerun.sampling.options import Sampling


def open_drafter(models: ModelStore, draft: str) -> tuple[Decoder, str]:
    """And what its record says of its training."""
    path = Path(draft, FILE)
    record = json.loads(path.read_text()) if path.exists() else {}
    figures = record.get("training", {})
    models = models.with_draft(draft)
    trained = models.named_draft.trained
    (decoder,) = make_decoders(models, [NAMED[trained.network.kind if trained else "draft-model"]])
    decoder.name = draft
    return decoder, "".join(f", {figures[name]:,} {name}" for name in ("parameters", "tokens", "steps") if figures)


def rates(counts: NDArray[np.int64]) -> NDArray[np.float64]:
    """Tokens a pass, for each of a thousand resamplings of the prompts, which are the same for every drafter."""
    sums = counts[np.random.default_rng(0).integers(len(counts), size=(1000, len(counts)))].sum(axis=1)
    return np.asarray(sums[:, 0] / sums[:, 1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("drafts", nargs="+")
    parser.add_argument("--ids")
    parser.add_argument("--per-task", type=int)
    parser.add_argument("--timed", type=int, default=1, help="prompts of each task")
    parser.add_argument("--max-tokens", type=int, default=64)
    options = parser.parse_args()
    models = ModelStore(options.model)
    sampling = Sampling(temperature=0, max_tokens=options.max_tokens)
    questions = load_questions(options.prompts, options.ids, options.per_task)
    decoders, records = zip(*(open_drafter(models, draft) for draft in options.drafts), strict=True)
    if options.timed:
        rivals = [*make_decoders(models, [NAMED["off"]]), *decoders]
        warm_up(rivals)
        timed = load_questions(options.prompts, options.ids, options.timed)
        for row in score(run_race(rivals, timed, sampling, lambda _: None)):
            if row.task == ALL_TASKS:
                print(f"{row.recipe}: speed-up {row.speed_up:.2f}")
    first = None
    for decoder, record in zip(decoders, records, strict=True):
        decoder.forget()
        outputs = decoder.complete(make_requests(decoder, questions, sampling))
        counts = np.array([(len(output.token_ids) - 1, output.stats.passes) for output in outputs])
        first = rates(counts) if first is None else first
        tokens, passes = counts.sum(axis=0)
        error = (rates(counts) - first).std()
        print(
            f"{decoder.name}: {tokens / passes:.3f} tokens a pass (± {error:.3f} against the first){record}", flush=True
        )


if __name__ == "__main__":
    main()
