"""The commands, and what becomes of their errors."""

import sys
from typing import Annotated

import typer

from forerun.cli.audit import audit
from forerun.cli.batch import batch
from forerun.cli.bench import bench
from forerun.cli.chat import chat
from forerun.cli.generate import generate
from forerun.cli.index import index
from forerun.cli.methods import methods
from forerun.cli.options import with_option_groups
from forerun.cli.serve import serve
from forerun.cli.terminal import printable
from forerun.cli.train import train
from forerun.errors import ForerunError

app = typer.Typer(rich_markup_mode="markdown")
for command in (generate, chat, batch, serve, bench, audit, methods, index, train):
    app.command()(with_option_groups(command))


@app.callback(invoke_without_command=True)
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
