"""What a router is shown of a prompt."""

import hashlib
import json

from forerun.api.errors import ApiError
from forerun.server.host import Ticket
from forerun.server.json_text import parse_body

_PIECE = 128  # characters, which is about a page of the KV cache
_LONGEST = 2**17  # characters; what lies beyond does not steer a call
_LETTERS = range(0x4E00, 0x9E00)  # CJK ideographs: enough letters that two pieces seldom share one


def prefix_of(ticket: Ticket, secret: bytes) -> str:
    """A letter for each piece, which stands for it, all before it and its owner. So the router holds no text."""
    try:
        body = parse_body(ticket.body)
        fields = body if isinstance(body, dict) else {}
        text = json.dumps([fields.get(name) for name in ticket.route.prefix_fields], sort_keys=True)
        owner = json.dumps([ticket.caller.key, fields.get(ticket.route.salt_field)])
    except (ApiError, RecursionError):  # the replica will say what is wrong
        return ""
    digest = hashlib.blake2b(owner.encode(), key=secret)
    letters = []
    for start in range(0, min(len(text), _LONGEST), _PIECE):
        digest.update(text[start : start + _PIECE].encode())
        letters.append(chr(_LETTERS[int.from_bytes(digest.digest()[:4]) % len(_LETTERS)]))
    return "".join(letters)
