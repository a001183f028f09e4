"""forerun batch"""

import dataclasses
import json
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from forerun.cli.options import AsJson, ModelOptions, Raw, RayOptions, SamplingOptions, Speculate, System, check_raw
from forerun.cli.terminal import note, printable, progress
from forerun.errors import ForerunError


def batch(
    model: ModelOptions,
    sampling: SamplingOptions,
    many: RayOptions,
    prompts: Annotated[Path, typer.Argument(metavar="IN", help="JSON Lines, a JSON array, CSV or plain text.")],
    out: Annotated[Path, typer.Option(help="JSON Lines. If it is there from a run that stopped, this one resumes.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start again, and replace the file.")] = False,
    system: System = None,
    raw: Raw = False,
    speculate: Speculate = "auto",
    as_json: AsJson = False,
) -> None:
    """Answer a file of prompts. The exit status is 1 if any row failed."""
    from forerun.batch.calls import open_asker
    from forerun.batch.output import open_answers, row_keys
    from forerun.batch.runner import answer_rows
    from forerun.cluster.connection import connect
    from forerun.models.model import Model
    from forerun.prompts.reader import read_rows
    from forerun.recipes.catalogue import find_recipe
    from forerun.sampling.defaults import from_generation_config

    chosen, recipe, spread = sampling.chosen(), find_recipe(speculate), many.spread()
    check_raw(raw, system)
    rows = read_rows(prompts)
    if str(out) == "-" or (out.exists() and (not out.is_file() or out.samefile(prompts))):
        raise ForerunError(f"--out must be a file of its own, so that a run can resume: {out} is not")
    target, options = Model(model.model), dataclasses.asdict(model)
    defaults = from_generation_config(target.generation_config, chosen)
    name = str(Path(model.model).resolve()) if Path(model.model).exists() else model.model
    keys = row_keys(rows, [name, model.weights, chosen, system, raw])
    if not raw and target.tokenizer.chat_template is None:
        note("The model has no chat template, so it continues the text.")
        raw = True
    opener = partial(open_asker, name=target.name, recipe=recipe, defaults=defaults, system=system, raw=raw)
    with ExitStack() as stack:
        # A mistake in the options shows before --overwrite has cost anything.
        if spread:
            cluster = stack.enter_context(connect(spread, options))
            from forerun.batch.remote import answer_on, check_on

            if overwrite and out.exists():
                check_on(cluster, partial(opener, cluster.options))
            answer = partial(answer_on, cluster, partial(opener, cluster.options))
        else:
            answer = partial(answer_rows, opener(options))
        summary, start = _Summary(str(out), len(rows)), time.perf_counter()
        answers = stack.enter_context(open_answers(out, keys, overwrite))
        wanted = {index: rows[index] for index in answers.unanswered()}
        if kept := len(rows) - len(wanted):
            note(f"Resuming: {kept} of {len(rows)} rows are already answered.")
        summary.kept = kept
        with progress("rows", len(rows), kept) as advance:
            for index, result in answer(wanted):
                answers.add(index, result)
                if error := result.get("error"):
                    summary.failed += 1
                    note(printable(f"{prompts}, line {rows[index].line}: {error['message']}"))
                summary.tokens += result.get("completion_tokens", 0)
                advance()
    summary.seconds = time.perf_counter() - start
    print(json.dumps({"version": 1, **dataclasses.asdict(summary)}) if as_json else summary)
    if summary.failed:
        raise typer.Exit(1)


@dataclasses.dataclass
class _Summary:
    path: str
    rows: int
    kept: int = 0
    failed: int = 0
    tokens: int = 0
    seconds: float = 0.0

    def __str__(self) -> str:
        speed = f", at {self.tokens / self.seconds:.1f} tokens/s" if self.tokens else ""
        return f"{self.path}: {self.rows - self.failed} of {self.rows} rows answered{speed}"
