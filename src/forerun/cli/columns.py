"""Options of the commands that read a file of prompts."""

from dataclasses import dataclass
from typing import Annotated, Any

import typer

from forerun.prompts.columns import Columns


def _column(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="File of prompts", metavar="NAME", show_default=False)


@dataclass(frozen=True)
class ColumnOptions:
    prompt_column: Annotated[str | None, _column("The column, or JSON field, that holds the prompts.")] = None
    ignore_column: Annotated[list[str] | None, _column("Treat this column as mere data. Repeatable.")] = None

    @property
    def columns(self) -> Columns:
        return Columns(self.prompt_column, self.ignore_column or ())
