"""The entry point. It imports next to nothing, so that Ctrl-C is quiet from the start."""

import gc
import io
import os
import sys
from types import TracebackType

# Python looks for cycles after every 700 new objects or so, which takes a tenth of a start and finds next to nothing.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def main() -> None:
    _hide_interrupts()
    if sys.argv[1:2] == ["generate"]:  # it soon exits, so no garbage can pile up
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    import logging

    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed by the shell
            setattr(sys, name, open(os.devnull, mode))  # noqa: PTH123, SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    log = logging.getLogger("forerun")
    log.setLevel(logging.INFO)
    log.addHandler(logging.StreamHandler())
    log.propagate = False
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    from forerun.cli.commands import run_command

    return run_command(arguments)


def _hide_interrupts() -> None:
    """Ctrl-C may land anywhere: in an import, in the clean-up after an earlier one, or in a finaliser."""
    show_uncaught = sys.excepthook
    show_unraisable = sys.unraisablehook

    def uncaught(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if not _comes_from_an_interrupt(error):
            show_uncaught(kind, error, traceback)

    def unraisable(event: "sys.UnraisableHookArgs") -> None:
        if not _comes_from_an_interrupt(event.exc_value):
            show_unraisable(event)

    sys.excepthook = uncaught
    sys.unraisablehook = unraisable


def _comes_from_an_interrupt(error: BaseException | None) -> bool:
    """Some libraries wrap whatever stops their import."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None
