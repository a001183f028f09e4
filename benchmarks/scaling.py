"""Whether time and memory grow no faster than the job: from 400 to 4,000 tokens of prompt, and from 100 to 1,000 rows.

Each is the command in a process of its own. A job of one short row gives what starting costs.
"""

import argparse
import json
import tempfile
from pathlib import Path

from _batch_job import Cost, run_batch

from forerun.bench.prompts import load_questions
from forerun.models.model import Model


def run(model: str, rows: list[str]) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        prompts = Path(folder, "in.json")
        prompts.write_text(json.dumps(rows))
        return run_batch(prompts, "--out", Path(folder, "out"), "-m", model, "--max-tokens=16", "--min-tokens=16")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path, help="at least 1,000 short ones, all different")
    options = parser.parse_args()
    tokenizer = Model(options.model).tokenizer
    texts = [question.text for question in load_questions(options.prompts) if len(question.text) < 200]
    (tokens,) = tokenizer.encode_all(["\n".join(texts[:1000])])
    jobs = {"1 row": texts[:1], **{f"{count} tokens": [tokenizer.decode(tokens[:count])] for count in (400, 4000)}}
    jobs |= {f"{count} rows": texts[:count] for count in (100, 1000)}
    run(options.model, texts[:1])  # so that the weights are on disk in every format
    for name, rows in jobs.items():
        cost = run(options.model, rows)
        print(f"{name}: {cost.seconds:.2f} s, {cost.peak_megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
