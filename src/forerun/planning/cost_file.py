"""Keeps timings for the next start. They hold no text, and a file that cannot be used is simply learned again."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from forerun.errors import ForerunError
from forerun.files import atomic_writer, read_json_object
from forerun.planning.costs import PassCosts
from forerun.planning.source_stats import SourceStats

VERSION = 1


class CostFile:
    def __init__(self, path: Path | None, target: PassCosts, models: Sequence[SourceStats]) -> None:
        self._path, self._target, self._models = path, target, models
        with suppress(ForerunError, KeyError, TypeError, ValueError, OverflowError):
            if path and (kept := read_json_object(path))["version"] == VERSION:
                target.restore(kept["target"])
                for account, state in zip(models, kept["drafters"], strict=True):
                    account.restore(state)
        self._due = target.timings + 4

    def save_if_due(self) -> None:
        """Ever more seldom, so that a busy engine does not keep writing."""
        if self._path is None or self._target.timings < self._due:
            return
        self._due = self._target.timings + min(2000, self._target.timings)
        kept = {"version": VERSION, "target": self._target.state(), "drafters": [a.state() for a in self._models]}
        with suppress(ForerunError), atomic_writer(self._path, durable=False) as file:
            file.write(json.dumps(kept).encode())
