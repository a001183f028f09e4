"""What a router is shown of a prompt."""

import hashlib
import json

from forerun.api.errors import ApiError
from forerun.server.host import Ticket
from forerun.server.json_text import parse_body

_PIECE, _LONGEST = 128, 2**17  # characters; a piece is about a page of the cache
_LETTERS = range(0x4E00, 0x9E00)


def prefix_of(ticket: Ticket, secret: bytes) -> str:
    """A letter for each piece, which stands for it, all before it and its owner. So the router holds no text."""
    try:
        body = parse_body(ticket.body)
        fields = body if isinstance(body, dict) else {}
        text = json.dumps([fields.get(name) for name in ("tools", "messages", "prompt")], sort_keys=True)
        digest = hashlib.blake2b(json.dumps([ticket.caller.key, fields.get("cache_salt")]).encode(), key=secret)
    except (ApiError, RecursionError):  # the replica will say what is wrong
        return ""
    letters = []
    for start in range(0, min(len(text), _LONGEST), _PIECE):
        digest.update(text[start : start + _PIECE].encode())
        letters.append(chr(_LETTERS[int.from_bytes(digest.digest()[:4]) % len(_LETTERS)]))
    return "".join(letters)
