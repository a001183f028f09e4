"""Lets a stream go on from another replica, which gives it again from the start."""

import json
import zlib
from collections import Counter, defaultdict

from forerun.api.errors import ApiError


class Sent:
    """A choice's events come in one order, whatever the drafts were. The choices may interleave in any."""

    def __init__(self) -> None:
        self._digests = defaultdict[int | None, list[int]](list)
        self._seen = Counter[int | None]()

    def start_again(self) -> None:
        self._seen.clear()

    def fresh(self, events: list[str]) -> list[str]:
        """Those that the client does not have yet."""
        return [event for event in events if self._is_fresh(json.loads(event)["choices"])]

    def _is_fresh(self, choices: list[dict[str, object]]) -> bool:
        choice = choices[0] if choices else {}
        index = place if isinstance(place := choice.get("index"), int) else None
        digest = zlib.crc32(json.dumps([choice.get(name) for name in ("delta", "text", "finish_reason")]).encode())
        digests, seen = self._digests[index], self._seen[index]
        self._seen[index] += 1
        if seen == len(digests):
            digests.append(digest)
            return True
        if digests[seen] != digest:
            raise ApiError("the replica died, and another gives different text: send the request again", status=503)
        return False
