"""The `graphtap` command. Each subcommand is the `command` of the module with its name.

Those modules import the rest of graphtap only when they run, so that `--help` is quick.
"""

from __future__ import annotations

import atexit
import gc
import importlib
import io
import sys
from typing import Any

import click

from graphtap import __version__
from graphtap.errors import GraphtapError

COMMANDS = (
    "extract",
    "summary",
    "draw",
    "explain",
    "report",
    "diff",
    "rank",
    "cut",
    "finetune",
    "export",
)
ERROR_STATUS = 2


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
        return command

    def invoke(self, ctx: click.Context) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        # Or Python would search all that was imported for cycles, only to exit.
        atexit.register(gc.freeze)
        try:
            return super().invoke(ctx)
        except GraphtapError as error:
            from graphtap.render.terminal import safe_lines

            raise _Failure(safe_lines(str(error))) from error
        except MemoryError as error:
            raise _Failure("memory ran out. Select fewer tensors, or reduce them.") from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="graphtap")
def main() -> None:
    """Every tensor inside a model, and its gradient, from one run."""
