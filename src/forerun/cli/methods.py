"""forerun methods"""

import json
import shutil
import textwrap
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from forerun.cli.options import AsJson
from forerun.cli.terminal import printable
from forerun.errors import check_choice

JSON_VERSION = 1


def methods(
    names: Annotated[list[str] | None, typer.Argument(help="Only these recipes.", show_default=False)] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown tables.")] = False,
    as_json: AsJson = False,
) -> None:
    """List every recipe with its paper, guarantee, needs and departures from the paper."""
    from forerun.recipes.catalogue import GROUPS, registered_methods

    rows = [
        {"name": each.recipe.name, "group": group, "guarantee": each.guarantee, "needs": each.needs}
        | {"does": each.does, "paper": each.paper, "differs": each.differs}
        for group, own in (*GROUPS.items(), ("From other packages", registered_methods()))
        for each in own
    ]
    by_name = {str(row["name"]): row for row in rows}
    rows = [by_name[check_choice("recipe", name, by_name)] for name in names] if names else rows
    if as_json:
        print(json.dumps({"version": JSON_VERSION, "methods": rows}))
        return
    groups: dict[Any, list[dict[str, Any]]] = {}
    for row in rows:
        groups.setdefault(row["group"], []).append(row)
    show = _as_markdown if markdown else _as_text
    print(printable("\n\n".join("\n".join(show(*each)) for each in groups.items())))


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
