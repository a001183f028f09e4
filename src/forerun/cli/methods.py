"""forerun methods"""

import json
import shutil
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forerun.cli.options import AsJson
from forerun.cli.terminal import printable
from forerun.errors import check_choice

if TYPE_CHECKING:
    from forerun.recipes.named.method import Method

JSON_VERSION = 1


def methods(
    names: Annotated[list[str] | None, typer.Argument(help="Only these recipes.", show_default=False)] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown tables.")] = False,
    as_json: AsJson = False,
) -> None:
    """List every recipe with its paper, guarantee, needs and departures from the paper."""
    from forerun.recipes.catalogue import GROUPS, registered_methods

    methods_by_group = {**GROUPS, "From other packages": registered_methods()}
    rows = [_row(method, group) for group, members in methods_by_group.items() for method in members]
    by_name = {str(row["name"]): row for row in rows}
    rows = [by_name[check_choice("recipe", name, by_name)] for name in names] if names else rows
    if as_json:
        print(json.dumps({"version": JSON_VERSION, "methods": rows}))
        return
    groups: dict[Any, list[dict[str, Any]]] = {}
    for row in rows:
        groups.setdefault(row["group"], []).append(row)
    show = _as_markdown if markdown else _as_text
    sections = ["\n".join(show(group, members)) for group, members in groups.items()]
    print(printable("\n\n".join(sections)))


def _row(method: "Method", group: str) -> dict[str, Any]:
    return {
        "name": method.recipe.name,
        "group": group,
        "guarantee": method.guarantee,
        "needs": method.needs,
        "does": method.does,
        "paper": method.paper,
        "differs": method.differs,
    }


def _as_markdown(group: str, rows: list[dict[str, Any]]) -> Iterator[str]:
    yield f"### {group}\n"
    yield "| Recipe | Guarantee | Needs | What it does | Paper | Departures |\n|---|---|---|---|---|---|"
    for row in rows:
        cells = f"`{row['name']}`", row["guarantee"], ", ".join(row["needs"]), row["does"], row["paper"], row["differs"]
        yield f"| {' | '.join(cells)} |"


def _as_text(group: str, rows: list[dict[str, Any]]) -> Iterator[str]:
    width = max(40, min(120, shutil.get_terminal_size().columns))
    yield group.upper()
    for row in rows:
        needs = [f"needs {' and '.join(row['needs'])}"] if row["needs"] else []
        yield f"  {row['name']}  ({'; '.join(filter(None, [row['guarantee'], *needs, row['paper']]))})"
        for line in filter(None, (row["does"], row["differs"] and f"Departures: {row['differs']}")):
            yield textwrap.fill(line, width, initial_indent=" " * 6, subsequent_indent=" " * 6)
