"""Orders prompts so that those with a common prefix run together, before its pages can be evicted (BatchLLM)."""

from collections.abc import Sequence


def by_prefix(prompts: Sequence[Sequence[int]], page_slots: int) -> list[int]:
    """A walk of the prompts' tree of pages. Branches come in order of first use, so early rows are answered early."""
    first_use: dict[tuple[int, ...], int] = {}
    paths = []
    for number, prompt in enumerate(prompts):
        path = [-1]  # the root, and then for each page the first prompt that had the same prefix
        for end in range(page_slots, len(prompt) + 1, page_slots):
            page = prompt[end - page_slots : end]
            parent = path[-1]
            path.append(first_use.setdefault((end, parent, *page), number))
        paths.append([*path, number])
    return sorted(range(len(prompts)), key=paths.__getitem__)
