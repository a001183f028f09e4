"""The benchmark's client, against a server on loopback that streams what it is told to."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from forerun import ForerunError
from forerun.bench.chat_client import Endpoint, timed_chat

TOKEN = {"choices": [{"delta": {"content": "a\u2028b"}}]}
USAGE = {"choices": [], "usage": {"completion_tokens": 2}}


@contextmanager
def streaming(chunks, status=200):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.end_headers()
            for chunk in chunks:
                self.wfile.write(f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        yield Endpoint("peer", f"http://127.0.0.1:{server.server_port}")


def test_a_line_separator_within_a_token_stays_there():
    with streaming([TOKEN, TOKEN, USAGE]) as endpoint:
        reply = timed_chat(endpoint, {})
    assert (reply.text, reply.tokens) == ("a\u2028ba\u2028b", 2)


@pytest.mark.parametrize(
    ("chunks", "status", "cause"),
    [([TOKEN], 200, "with its usage"), ([], 200, "with its usage"), (["busy"], 429, "peer answered 429.*busy")],
)
def test_a_reply_that_is_not_whole_is_an_error(chunks, status, cause):
    with streaming(chunks, status) as endpoint, pytest.raises(ForerunError, match=cause):
        timed_chat(endpoint, {})
