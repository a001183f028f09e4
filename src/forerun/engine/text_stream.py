"""Turns tokens into text as they come, never splitting a character or leaking a stop string."""

from collections.abc import Collection, Sequence

from forerun.models.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"
# Decoders treat a text's first token differently, so each token is decoded behind a few earlier ones.
_LOOKBEHIND = 8


class TextStream:
    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str], markers: Collection[int] = ()
    ) -> None:
        """Special tokens are left out of the text, except `markers`."""
        self.stopped = False
        self._tokenizer = tokenizer
        self._hidden = set(tokenizer.special_ids.values()).difference(markers) if markers else None
        self._stops = stops
        self._held = ""  # complete characters that may begin a stop string
        self._behind, self._anchor, self._sent = "", 0, 0
        self._rebase(prompt)

    def push(self, token: int, may_stop: bool) -> str:
        self._window.append(token)
        decoded = self._decode(self._window)
        if not (is_sound := decoded.startswith(self._behind)):
            # Some decoders give up on a whole run of bytes for one bad byte. What went before has been sent.
            decoded = self._behind + self._decode(self._window[self._anchor :])
        complete = decoded.rstrip(_INCOMPLETE)
        fresh, self._unfinished = complete[self._sent :], decoded[max(self._sent, len(complete)) :]
        self._sent += len(fresh)
        if fresh and not self._unfinished:
            if is_sound and len(self._window) < 2 * _LOOKBEHIND:
                self._behind, self._anchor = decoded, len(self._window)
            else:
                self._rebase(self._window)
        return self._release(fresh, may_stop) if self._stops else fresh

    def flush(self) -> str:
        return "" if self.stopped else self._held + self._unfinished

    def _decode(self, tokens: list[int]) -> str:
        if self._hidden is None:
            return self._tokenizer.decode(tokens)
        return self._tokenizer.decode([token for token in tokens if token not in self._hidden], keep_special=True)

    def _rebase(self, tokens: Sequence[int]) -> None:
        self._window = list(tokens[-_LOOKBEHIND:])
        self._behind = self._decode(self._window)
        while self._behind.startswith(_INCOMPLETE):  # the window began inside a character
            del self._window[0]
            self._behind = self._decode(self._window)
        self._anchor, self._sent, self._unfinished = len(self._window), len(self._behind), ""

    def _release(self, fresh: str, may_stop: bool) -> str:
        text = self._held + fresh
        if may_stop:
            # Only a match that ends in the fresh text counts, and the first to be complete wins.
            starts = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops)
            if matches := [(start + len(stop), start) for start, stop in starts if start >= 0]:
                self.stopped = True
                return text[: min(matches)[1]]
        undecided = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        safe = next(undecided, len(text))
        self._held = text[safe:]
        return text[:safe]
