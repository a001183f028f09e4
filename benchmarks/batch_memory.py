"""Whether ten times the rows in `forerun batch` stay within the memory budget, with a repetition penalty or a schema.

The model is tiny and random, with a real model's vocabulary, so that what each request holds is what shows.
Each job is the command in a process of its own. A job of one row gives what starting costs. The default budget
is so small that the smaller job already fills the KV cache, so whatever the larger one adds lies outside the budget.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from _batch_job import run_batch

VOCABULARY = 151_936  # Qwen's
SCHEMA = {"enum": ["yes", "no"]}
CASES = {
    "plain": [],
    "repetition penalty": ["--repetition-penalty=1.2"],
    "schema and penalty": ["--repetition-penalty=1.2", f"--json-schema={json.dumps(SCHEMA)}"],
}


def write_model(folder: Path) -> None:
    """In a process of its own, since a child's peak starts from the size of its parent."""
    code = f"import pathlib, tiny; tiny.write_model(pathlib.Path({str(folder)!r}), vocab_size={VOCABULARY})"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1] / "tests", check=True)


def peak_megabytes(folder: Path, rows: int, options: list[str]) -> float:
    prompts = "".join(
        f"{number},Is the number {number} larger than {number * 7919 % 1000}?\n" for number in range(rows)
    )
    (folder / "in.csv").write_text(f"id,prompt\n{prompts}")
    files = [folder / "in.csv", "--out", folder / "out.jsonl", "--overwrite", "--model", folder / "model"]
    return run_batch(*files, "--max-tokens=8", *options).peak_megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--budget", type=int, default=32, help="--memory, in megabytes")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    sizes = (1, arguments.rows, 10 * arguments.rows)
    engine = [f"--memory={arguments.budget}MB", f"--threads={arguments.threads}"]
    print("| Peak, MB |", " | ".join(f"{rows:,} row{'s' * (rows > 1)}" for rows in sizes), "|\n|---|---|---|---|")
    over_budget = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder / "model")
        for case, options in CASES.items():
            peaks = [peak_megabytes(folder, rows, [*engine, *options]) for rows in sizes]
            print(f"| {case} |", " | ".join(f"{peak:.0f}" for peak in peaks), "|", flush=True)
            if peaks[2] - peaks[1] > arguments.budget:
                over_budget.append(case)
    if over_budget:
        sys.exit(f"Ten times the rows added more than the budget: {', '.join(over_budget)}")


if __name__ == "__main__":
    main()
