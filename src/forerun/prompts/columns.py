"""Which fields of a file's rows are read, and as what. A JSON object's keys count as columns."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from forerun.prompts.rows import PROMPT_FIELDS, fold

_MOST_LISTED = 20  # names in one message
_LONGEST_LISTED = 40  # characters of each


@dataclass(frozen=True)
class Columns:
    """What the user has said about a file's columns."""

    prompt: str | None = None
    ignored: Collection[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "prompt", None if self.prompt is None else fold(self.prompt))
        object.__setattr__(self, "ignored", tuple(sorted(map(fold, self.ignored))))

    @property
    def prompt_names(self) -> tuple[str, ...]:
        """Where the prompts may be, in order of preference."""
        if self.prompt is not None:
            return (self.prompt,)
        return tuple(name for name in PROMPT_FIELDS if name not in self.ignored)

    def read_with(self, prompt_field: str | None, wanted: Collection[str]) -> set[str]:
        """The names that are read, where the prompt is in that field and the command also wants those."""
        names = {name for name in wanted if name not in self.ignored}
        if prompt_field is not None:
            names.add(prompt_field)
        if prompt_field == "instruction" and "input" not in self.ignored:
            names.add("input")
        return names

    def why_ambiguous(self, prompt_field: str | None, filled: Collection[str]) -> str | None:
        """An `input` may be the rest of the prompt, as it is beside an `instruction`, or may be mere data."""
        if self.prompt is not None or "input" in self.ignored or "input" not in filled:
            return None
        if prompt_field in (None, "instruction", "input", "body"):
            return None
        return (
            f"there is an input beside the {prompt_field}: to send both, name them instruction and input, "
            "or choose one with --prompt-column"
        )


def listed(names: Iterable[str]) -> str:
    """Safe for a terminal, whatever the names hold."""
    distinct = list(dict.fromkeys(names))
    shown = [repr(name[:_LONGEST_LISTED]) for name in distinct[:_MOST_LISTED]]
    if len(distinct) > _MOST_LISTED:
        shown.append(f"and {len(distinct) - _MOST_LISTED} more")
    return ", ".join(shown)
