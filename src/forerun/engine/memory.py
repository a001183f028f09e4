"""How a memory budget is divided between pages and drafting."""

from typing import NamedTuple

_MOST_PAGES = 2**19
# More than any useful batch verifies at once.
MOST_DRAFT_NODES = 1024
# Enough for the default drafters' tables of every owner that is remembered.
MOST_TABLE_BYTES = 2**29
_DRAFTING_SHARE = 8  # drafting takes at most one part of the budget in this many
_TABLE_SHARE = 4  # and of that, the tables take one part in this many


class Allotment(NamedTuple):
    pages: int  # for the target, and as many for each draft model
    nodes: int  # drafted in one pass, each with its rows of logits
    table_bytes: int  # for what drafters learn from the requests of named owners


def divide(budget: int, page_bytes: int, node_bytes: int) -> Allotment:
    drafting = max(0, budget) // _DRAFTING_SHARE
    table_bytes = min(MOST_TABLE_BYTES, drafting // _TABLE_SHARE)
    nodes = min(MOST_DRAFT_NODES, (drafting - table_bytes) // node_bytes)
    pages = min(_MOST_PAGES, (budget - table_bytes - nodes * node_bytes) // page_bytes)
    return Allotment(pages, nodes, table_bytes)


def budget_for(pages: int, page_bytes: int, node_bytes: int) -> int:
    """Enough for `divide` to give this many pages."""
    size = pages * page_bytes
    return size + min(MOST_DRAFT_NODES * node_bytes + MOST_TABLE_BYTES, -(-size // (_DRAFTING_SHARE - 1)))
