"""Text on standard input, which may also be a pipe that a parent process opened and will never write to."""

import io
import os
import select
import stat
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from forerun.cli.terminal import note
from forerun.errors import ForerunError
from forerun.files import decode_text

# How long to wait for a pipe that no command is known to write to. Most commands print something by then.
WAIT_SECONDS = 3.0


class PipedText:
    def __init__(self, wanted: bool | None, is_whole_prompt: bool, is_named: bool) -> None:
        """`wanted` is --stdin or --no-stdin. `is_named` says that the prompt is "-"."""
        is_absent = wanted is False or (sys.stdin.isatty() and not (wanted or is_named))
        if is_absent and is_whole_prompt:
            raise ForerunError('there is no prompt: try forerun generate "Why is the sky blue?"')
        self._is_absent = is_absent
        self._is_required = bool(wanted or is_whole_prompt)
        self._gave_up = False

    def read(self) -> str:
        if self._is_absent:
            return ""
        if not (self._is_required or _is_ready(0) or _is_output_of_a_command() or _is_ready(WAIT_SECONDS)):
            note(
                f"Nothing came on standard input in {WAIT_SECONDS:g} s, so it is left out. "
                "--stdin waits for it, and --no-stdin does not wait at all."
            )
            self._gave_up = True
            return ""
        try:
            return decode_text(sys.stdin.buffer.read(), "standard input")
        except OSError:
            if self._is_required:
                raise
            return ""  # nohup leaves it open for writing only

    def check_nothing_was_missed(self) -> None:
        """An answer that lacks part of its prompt must not pass for a success."""
        if self._gave_up and _is_ready(0) and sys.stdin.buffer.read(1):
            raise ForerunError("text came on standard input too late for this answer: run it again with --stdin")


def is_standard_input(path: Path) -> bool:
    """As /dev/stdin is. Its text must not be read twice."""
    try:
        return os.path.samestat(path.stat(), os.fstat(sys.stdin.fileno()))
    except OSError:  # no such file, or a stream in memory
        return False


def _is_output_of_a_command() -> bool:
    """True in a pipeline such as `pdftotext big.pdf - | forerun generate`. Only Linux shows this."""
    this = psutil.Process()
    callers = {this.pid, *(parent.pid for parent in this.parents())}
    pipe = os.fstat(sys.stdin.fileno())
    if not stat.S_ISFIFO(pipe.st_mode):
        return False
    for pid in set(psutil.pids()) - callers:
        with suppress(OSError):  # the process has ended, or is another user's
            if os.path.samestat(Path(f"/proc/{pid}/fd/1").stat(), pipe):
                return True
    return False


def _is_ready(seconds: float) -> bool:
    """Whether a read would return at once, with text or at its end."""
    try:
        return bool(select.select([sys.stdin], [], [], seconds)[0])
    except io.UnsupportedOperation:  # a stream in memory
        return True
