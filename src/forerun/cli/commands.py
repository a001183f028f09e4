"""The commands, and what becomes of their errors."""

import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated

import typer

from forerun.cli.options import with_option_groups
from forerun.cli.terminal import printable
from forerun.errors import ForerunError

# Each is the function of that name in the module of that name.
_COMMANDS = ("generate", "chat", "batch", "serve", "bench", "audit", "methods", "index", "train")


def make_app(names: Iterable[str] = _COMMANDS) -> typer.Typer:
    app = typer.Typer(rich_markup_mode="markdown")
    app.callback(invoke_without_command=True)(_start)
    for name in names:
        command = getattr(import_module(f"forerun.cli.{name}"), name)
        app.command()(with_option_groups(command))
    return app


def _start(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Show it.")] = False
) -> None:
    """A language model's own answer, sooner."""
    if version:
        from importlib import metadata

        print(f"forerun {metadata.version('forerun')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def run_command(arguments: list[str]) -> int:
    # Setting up the other commands would only delay the one that is named.
    app = make_app(arguments[:1]) if arguments and arguments[0] in _COMMANDS else make_app()
    try:
        # Calling `app` itself would replace the hook that keeps Ctrl-C quiet.
        return int(typer.main.get_command(app)(arguments, prog_name="forerun", standalone_mode=False) or 0)
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except (ForerunError, OSError) as error:
        message = str(error)
    except MemoryError:
        message = "out of memory: try --weights q8, a smaller model or a shorter prompt"
    except Exception as error:
        if hasattr(error, "format_message"):  # usage errors; their class has moved between Typer's releases
            message = error.format_message()
        elif type(error).__name__ == "OutOfMemoryError":  # PyTorch's, which may not be installed
            message = "the GPU is out of memory: try a lower --memory, a smaller model or a shorter prompt"
        else:
            raise
    print("forerun:", printable(" ".join(message.splitlines())), file=sys.stderr)
    return 2
