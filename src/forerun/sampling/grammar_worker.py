"""The program that runs llguidance, apart from the engine, since a grammar can crash it or keep it busy for minutes.

It builds the vocabulary once, and then forks a process for each grammar. Each process ends when its connection closes.
This module imports little, so that it starts quickly.
"""

import json
import os
import resource
import signal
import socket
import struct
import threading
import time
from array import array
from collections import OrderedDict
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# A reply is one of these bytes, then a bit for each token (no bits means no token) or an error's text.
OK = b"+"
COSTLY = b"~"
FAILED = b"-"
# A request for a mask is this header, which names the sequence, then the ids of all its output tokens.
SEQUENCE = struct.Struct("Q")
TOKEN_TYPE = "I"

MEMORY_BYTES = 512 * 2**20  # for one grammar, beyond the vocabulary
# Every request in a step waits for a mask, so masks get little CPU time. An ordinary one takes about a millisecond.
MASK_SECONDS = 0.5
MEAN_MASK_SECONDS = 0.025
_COSTLY_SECONDS = 0.003  # while recent masks take more than this on average, no drafts are worth theirs
_RECENT_MASKS = 8  # that average covers about this many
_SECONDS_PER_TOKEN = 0.001  # added for each token that a matcher must consume first
_MOST_MATCHERS = 48  # more than run at once; a sequence that has lost its matcher is parsed again


class _Parser:
    """A matcher that can move to any text, by rolling back to what the two have in common."""

    def __init__(self, start: "LLMatcher") -> None:
        self.matcher = start.deep_copy()
        self._consumed = array(TOKEN_TYPE)

    def roll_back_for(self, tokens: "array[int]") -> list[int]:
        """Returns the tokens that are left to consume."""
        kept = min(len(tokens), len(self._consumed))
        while tokens[:kept] != self._consumed[:kept]:
            kept -= 1
        self.matcher.rollback(len(self._consumed) - kept)
        del self._consumed[kept:]
        return tokens[kept:].tolist()

    def mask_after(self, tokens: list[int]) -> bytes:
        count = self.matcher.try_consume_tokens(tokens)
        self._consumed.extend(tokens[:count])
        return self.matcher.compute_bitmask() if count == len(tokens) else b""


def main() -> None:
    """Standard input is a socket, which brings the vocabulary and then a new connection for each grammar."""
    from llguidance import LLTokenizer

    control = socket.socket(fileno=0)
    with Connection(os.dup(0)) as engine:
        size, end_tokens = json.loads(engine.recv_bytes())
        try:
            vocabulary = LLTokenizer(engine.recv_bytes().decode(), size, end_tokens)
        except ValueError as error:
            engine.send_bytes(FAILED + str(error).encode())
            return
        engine.send_bytes(OK)
    _limit_resources()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the children
    while True:
        _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if not descriptors:  # the engine has gone
            return
        if os.fork() == 0:
            try:
                control.close()
                _serve_grammar(Connection(descriptors[0]), vocabulary)
            finally:
                os._exit(0)
        os.close(descriptors[0])


def _limit_resources() -> None:
    import psutil

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold users' text
    most = psutil.Process().memory_info().vms + MEMORY_BYTES
    with suppress(ValueError):  # the hard limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (most, most))


def _serve_grammar(engine: Connection, vocabulary: "LLTokenizer") -> None:
    from llguidance import LLMatcher, LLParserLimits

    seconds, grammar = json.loads(engine.recv_bytes())
    threading.Thread(target=_exit_if_abandoned, args=[engine], daemon=True).start()
    _die_after(seconds)
    start = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    start.compute_bitmask()  # a grammar that matches nothing fails only here
    _die_after(0)
    engine.send_bytes(_reply(start, OK, b""))
    if not start.is_error():
        _serve_masks(engine, start)


def _serve_masks(engine: Connection, start: "LLMatcher") -> None:
    parsers = OrderedDict[int, _Parser]()
    allowance = MASK_SECONDS
    recent_seconds = 0.0
    while True:
        message = engine.recv_bytes()
        (sequence,) = SEQUENCE.unpack_from(message)
        _die_after(allowance)
        parser = parsers.pop(sequence, None) or _Parser(start)
        new_tokens = parser.roll_back_for(array(TOKEN_TYPE, message[SEQUENCE.size :]))

        allowance += len(new_tokens) * _SECONDS_PER_TOKEN
        _die_after(allowance)
        began = time.thread_time()
        mask = parser.mask_after(new_tokens)
        seconds = time.thread_time() - began
        _die_after(0)
        allowance = min(MASK_SECONDS, max(0, allowance - seconds) + MEAN_MASK_SECONDS)
        recent_seconds += (seconds - recent_seconds) / _RECENT_MASKS
        engine.send_bytes(_reply(parser.matcher, COSTLY if recent_seconds > _COSTLY_SECONDS else OK, mask))

        if not parser.matcher.is_error():  # a state that a matcher never leaves
            parsers[sequence] = parser
        if len(parsers) > _MOST_MATCHERS:
            parsers.popitem(last=False)


def _reply(matcher: "LLMatcher", status: bytes, mask: bytes) -> bytes:
    return FAILED + matcher.get_error().encode() if matcher.is_error() else status + mask


def _die_after(cpu_seconds: float) -> None:
    """SIGPROF ends the process even inside native code. Zero turns the timer off."""
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)


def _exit_if_abandoned(engine: Connection) -> None:
    """Watches the connection while the main thread compiles, and returns when the first request comes."""
    with socket.socket(fileno=os.dup(engine.fileno())) as watched:
        if not watched.recv(1, socket.MSG_PEEK):
            os._exit(0)


if __name__ == "__main__":
    main()
