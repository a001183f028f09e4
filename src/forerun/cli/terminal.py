"""Writes answers and their figures."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from forerun.engine.results import Chunk, Output

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COLOURS = ("32", "36", "35", "33", "34", "31")  # ANSI: green, cyan, magenta, yellow, blue, red
_DIM = "2"
_PROGRESS_SECONDS = 5


def printable(text: str) -> str:
    """Control characters are shown, not obeyed."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r", ""))


def note(text: str) -> None:
    dim = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    print(_paint(text, _DIM) if dim else text, file=sys.stderr, flush=True)


@contextmanager
def progress(unit: str, total: int, done: int) -> Iterator[Callable[[], None]]:
    """Gives a function that counts one more. A terminal gets a bar, and a log a line now and then."""
    if sys.stderr.isatty():
        from rich import console
        from rich import progress as bars

        columns = bars.BarColumn(), bars.MofNCompleteColumn(), unit, bars.TimeRemainingColumn()
        with bars.Progress(*columns, console=console.Console(stderr=True), refresh_per_second=2, transient=True) as bar:
            task = bar.add_task(unit, total=total, completed=done)
            yield lambda: bar.advance(task)
        return
    due = 0.0

    def advance() -> None:
        nonlocal done, due
        done += 1
        if time.monotonic() >= due or done == total:
            note(f"{done}/{total} {unit}")
            due = time.monotonic() + _PROGRESS_SECONDS

    yield advance


def show_answer(chunks: Iterable["Chunk"], show_drafts: bool, pieces: list[str]) -> "Output":
    """Appends the text to `pieces` as it goes, so that an interrupted answer is not lost."""
    colours: dict[str, str] = {}
    try:
        for chunk in chunks:
            pieces.append(chunk.text)
            text = printable(chunk.text) if sys.stdout.isatty() else chunk.text
            if show_drafts and chunk.guessed_by and text:
                text = _paint(text, colours.setdefault(chunk.guessed_by, _COLOURS[len(colours) % len(_COLOURS)]))
            print(text, end="", flush=True)
    finally:
        print(flush=True)
    if colours:
        print("Guessed by:", ", ".join(_paint(name, colour) for name, colour in colours.items()), file=sys.stderr)
    assert chunk.output
    return chunk.output


def closing_line(output: "Output") -> str:
    stats = output.stats
    count = len(output.token_ids)
    figures = ["1 token" if count == 1 else f"{count} tokens"]
    if stats.passes:
        figures += [
            f"{(count - 1) / stats.decode_seconds:.1f} tokens/s",
            f"{(count - 1) / stats.passes:.2f} tokens/pass",
        ]
    figures.append(f"first token in {stats.first_token_seconds:.2f} s")
    if output.finish_reason == "length":
        figures.append("cut at the length limit")
    if output.guarantee == "lossy":
        figures.append("lossy: not the model's own answer")
    return ", ".join(figures)


def explanation(output: "Output", reasons: list[str]) -> str:
    stats = output.stats
    counts = (
        f"{source}: {sum(stats.accepted_by.get(source, ()))} of {sum(drafted)} accepted, drafted {len(drafted)} deep."
        for source, drafted in stats.drafted_by.items()
    )
    return "\n".join([*reasons, *counts])


def _paint(text: str, code: str) -> str:
    return f"\x1b[{code}m{text}\x1b[0m"
