"""forerun index"""

import json
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from forerun.cli.columns import ColumnOptions
from forerun.cli.options import AsJson
from forerun.cli.terminal import note
from forerun.errors import ForerunError
from forerun.models import DEFAULT_MODEL
from forerun.prompts.documents import read_pieces

_PIECES_AT_ONCE = 16
_MOST_TOKENS = 2**31 - 2  # positions in an index are 32-bit


def index(
    paths: Annotated[list[Path], typer.Argument(help="Text, code, folders of them, or files of prompts or answers.")],
    out: Annotated[Path, typer.Option(help="The index to write. Use it as --draft.")],
    table: ColumnOptions,
    model: Annotated[str, typer.Option("--model", "-m", help="Whose tokenizer to use.")] = DEFAULT_MODEL,
    as_json: AsJson = False,
) -> None:
    """Build a corpus to draft from. The index holds the text."""
    import numpy as np

    from forerun.drafting.corpus import BUILD_BYTES_PER_TOKEN, INDEX, SEPARATOR, write_corpus
    from forerun.machine import format_size, free_memory
    from forerun.models.model import Model

    INDEX.check_replaceable(out)
    if missing := [path for path in paths if not path.exists()]:
        raise ForerunError(f"there is no file or folder {missing[0]}")
    target = Model(model)
    skipped: list[str] = []
    pieces = read_pieces(paths, skipped, table.columns)
    most = min(_MOST_TOKENS, free_memory() // BUILD_BYTES_PER_TOKEN)
    encoded = []
    count = 0
    while batch := list(islice(pieces, _PIECES_AT_ONCE)):
        for tokens in target.tokenizer.encode_all(batch):
            encoded.append(np.array([*tokens, SEPARATOR], np.int32))
            count += len(encoded[-1])
        if count > most:
            raise ForerunError(f"the corpus has more than the {most} tokens that memory can sort: index less of it")
    if skipped:
        note(f"Skipped {len(skipped)} of the folders' files. The first: {skipped[0]}")
    if not encoded:
        raise ForerunError("there is no text to index")
    note(f"Sorting {count} tokens")
    write_corpus(out, target, np.concatenate(encoded))
    size = out.stat().st_size
    text_tokens = count - len(encoded)  # without the separators
    if as_json:
        summary = {"version": 1, "path": str(out), "tokens": text_tokens, "bytes": size, "skipped": len(skipped)}
        print(json.dumps(summary))
    else:
        print(f"{out}: {text_tokens} tokens, {format_size(size)}")
