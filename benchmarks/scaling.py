"""Whether time and memory grow no faster than the job: from 400 to 4,000 tokens of prompt, and from 100 to 1,000 rows.

Each is the command in a process of its own. A job of one short row gives what starting costs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from forerun.bench.prompts import load_questions
from forerun.models.model import Model


def run(model: str, rows: list[str]) -> tuple[float, float]:
    """Seconds, and the peak in megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.json").write_text(json.dumps(rows))
        files = [f"{folder}/in.json", "--out", f"{folder}/out"]
        command = [sys.executable, "-m", "forerun", "batch", *files, "-m", model, "--max-tokens=16", "--min-tokens=16"]
        start = time.perf_counter()
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, command
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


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
        print("{}: {:.2f} s, {:.0f} MB".format(name, *run(options.model, rows)), flush=True)


if __name__ == "__main__":
    main()
