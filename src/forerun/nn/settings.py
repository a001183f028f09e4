"""Checked access to the keys of a config.json."""

from typing import Any

from forerun.errors import ForerunError, UnsupportedError, check_integer, check_number


class Settings(dict[str, Any]):
    """Null counts as unset. A value of the wrong kind raises ForerunError, with its key."""

    def size(self, key: str, default: int | None = None, most: int = 2**20) -> int:
        return check_integer(key, default if self.get(key) is None else self[key], 1, most)

    def number(self, key: str, default: float) -> float:
        """A positive number. As in transformers, 0 also counts as unset."""
        return check_number(key, self[key], 1e-6, 1e9) if self.get(key) else default

    def flag(self, key: str) -> bool:
        if self.get(key) not in (None, False, True):
            raise ForerunError(f"{key} must be true or false, not {self[key]!r:.60}")
        return bool(self.get(key))

    def per_layer(self, key: str, default: list[Any], allowed: tuple[object, ...]) -> list[Any]:
        values = self.get(key) or default
        if not isinstance(values, list) or len(values) < len(default) or any(value not in allowed for value in values):
            raise self.unsupported(key)
        return values[: len(default)]

    def unsupported(self, key: str) -> UnsupportedError:
        """This error sends a model to PyTorch."""
        return UnsupportedError(f"{key} = {self[key]!r:.60} is not supported: choose a model without it")
