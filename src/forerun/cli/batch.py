"""forerun batch"""

import dataclasses
import json
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from forerun.cli.columns import ColumnOptions
from forerun.cli.options import AsJson, ModelOptions, Raw, RayOptions, SamplingOptions, Speculate, System, check_raw
from forerun.cli.terminal import note, printable, progress
from forerun.errors import ForerunError


def batch(
    model: ModelOptions,
    sampling: SamplingOptions,
    table: ColumnOptions,
    many: RayOptions,
    prompts: Annotated[Path, typer.Argument(metavar="IN", help="JSON Lines, a JSON array, CSV or plain text.")],
    out: Annotated[
        Path, typer.Option(help="JSON Lines, or a .csv or .tsv. If it is there from an earlier run, this one resumes.")
    ],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start again, and replace the file.")] = False,
    system: System = None,
    raw: Raw = False,
    speculate: Speculate = "auto",
    as_json: AsJson = False,
) -> None:
    """Answer a file of prompts. The exit status is 1 if any row failed or was cut."""
    from forerun.batch.calls import open_translator
    from forerun.batch.fields import read_batch
    from forerun.batch.formats import format_for
    from forerun.batch.job import Job
    from forerun.batch.output import open_answers
    from forerun.batch.runner import answer_rows
    from forerun.batch.version1 import version1_settings
    from forerun.cluster.connection import connect
    from forerun.models.model import Model
    from forerun.recipes.catalogue import find_recipe

    chosen = sampling.chosen()
    recipe = find_recipe(speculate)
    spread = many.spread()
    check_raw(raw, system)
    rows = read_batch(prompts, table.columns, [*chosen, *(["system"] if system is not None else [])])
    if str(out) == "-" or (out.exists() and (not out.is_file() or out.samefile(prompts))):
        raise ForerunError(f"--out must be a file of its own, so that a run can resume: {out} is not")
    out_format = format_for(out, rows)
    old_settings = version1_settings(model.model, model.weights, chosen, system, raw)
    target = Model(model.model)
    if not raw and target.tokenizer.chat_template is None:
        if system is not None:
            raise ForerunError(f"--system needs a chat template, and {target.name} has none: leave it out")
        note("The model has no chat template, so it continues the text.")
        raw = True
    opener = partial(
        open_translator,
        name=target.name,
        recipe=recipe,
        chosen=chosen,
        system=system,
        raw=raw,
        first_turn_only=table.columns.prompt == "turns",
    )
    options = dataclasses.asdict(model)
    with ExitStack() as stack:
        # The model loads first, so a mistake in the options shows before --overwrite has cost anything.
        if spread:
            cluster = stack.enter_context(connect(spread, options))
            from forerun.batch.remote import answer_on, setup_on

            setup = setup_on(cluster, partial(opener, cluster.options))
            answer = partial(answer_on, cluster, partial(opener, cluster.options))
        else:
            translator = opener(options)
            setup = translator.setup()
            answer = partial(answer_rows, translator)
        start = time.perf_counter()
        answers = stack.enter_context(open_answers(out, out_format, Job(rows, setup, old_settings), overwrite))
        wanted = answers.unanswered()
        summary = _Summary(str(out), len(rows), kept=len(rows) - len(wanted))
        if summary.kept:
            note(f"Resuming: {summary.kept} of {len(rows)} rows are already answered.")
        with progress("rows", len(rows), summary.kept) as advance:
            for position, result in answer((position, rows[position]) for position in wanted):
                line = answers.add(position, result)
                if error := line.get("error"):
                    summary.failed += 1
                    note(printable(f"{prompts}, {rows[position].place}: {error['message']}"))
                summary.cut += line.get("cut", False)
                summary.tokens += line.get("completion_tokens", 0)
                advance()
    summary.seconds = time.perf_counter() - start
    if summary.cut:
        note("To finish the answers that were cut, run it again with a higher --max-tokens, or the rows' own.")
    print(json.dumps({"version": 1, **dataclasses.asdict(summary)}) if as_json else summary)
    if summary.failed or summary.cut:
        raise typer.Exit(1)


@dataclasses.dataclass
class _Summary:
    path: str
    rows: int
    kept: int = 0
    failed: int = 0
    cut: int = 0
    tokens: int = 0
    seconds: float = 0.0

    def __str__(self) -> str:
        cut = f", {self.cut} cut by the token limit" if self.cut else ""
        speed = f", at {self.tokens / self.seconds:.1f} tokens/s" if self.tokens else ""
        return f"{self.path}: {self.rows - self.failed - self.cut} of {self.rows} rows answered{cut}{speed}"
