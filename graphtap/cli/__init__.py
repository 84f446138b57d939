"""The `graphtap` command. Each subcommand is the `command` of the module with its name.

Those modules import the rest of graphtap only when they run, so that `--help` is quick.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import importlib
import io
import os
import sys
from typing import Any

import click

from graphtap import __version__
from graphtap.cli.help import format_options
from graphtap.cli.output import CLOSED_PIPE_STATUS, ERROR_STATUS, INTERRUPTED_STATUS
from graphtap.errors import GraphtapError

COMMANDS = (
    "extract",
    "summary",
    "draw",
    "explain",
    "report",
    "diff",
    "quantize",
    "rank",
    "cut",
    "finetune",
    "evaluate",
    "export",
    "devices",
)


class _Failure(click.ClickException):
    exit_code = ERROR_STATUS


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{name}").command
        # Click would cut the summary off at the end of its line.
        command.short_help = (command.help or "").partition("\n")[0]
        command.format_options = functools.partial(format_options, command)  # type: ignore[method-assign]
        return command

    def main(self, *args: Any, **options: Any) -> Any:
        try:
            return super().main(*args, **options)
        except OSError as error:
            # Printing the help or an error has failed.
            with contextlib.suppress(OSError):
                _Failure(_system_message(error)).show()
            sys.exit(ERROR_STATUS)
        finally:
            _drop_unwritable_output()

    def invoke(self, ctx: click.Context) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        # Or Python would search all that was imported for cycles, only to exit.
        atexit.register(gc.freeze)
        # Imports and graphs make many objects that all stay, and few cycles that die.
        gc.set_threshold(50_000)
        try:
            return super().invoke(ctx)
        except GraphtapError as error:
            from graphtap.render.terminal import safe_lines

            raise _Failure(safe_lines(str(error))) from error
        except MemoryError as error:
            raise _Failure("memory ran out. Select fewer tensors, or reduce them.") from error
        # Click would end these with status 1, which for `diff` means drift.
        except BrokenPipeError:
            raise click.exceptions.Exit(CLOSED_PIPE_STATUS) from None
        except KeyboardInterrupt:
            click.echo("\nAborted!", err=True)
            raise click.exceptions.Exit(INTERRUPTED_STATUS) from None
        except OSError as error:
            raise _Failure(_system_message(error)) from error


def _system_message(error: OSError) -> str:
    from graphtap.render.terminal import safe

    name = "" if error.filename is None else f"{error.filename!s:.300}: "
    return safe(f"{name}{error.strerror or error}.")


def _drop_unwritable_output() -> None:
    """Discard what cannot be printed, or Python would try again at exit and change the status."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with contextlib.suppress(OSError), open(os.devnull, "wb") as null:
                os.dup2(null.fileno(), stream.fileno())


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="graphtap")
def main() -> None:
    """Every tensor inside a model, and its gradient, from one run."""
