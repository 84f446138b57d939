"""The printing that all commands share."""

from __future__ import annotations

import json
import shutil
import sys
import traceback
from collections.abc import Iterable, Sequence
from typing import Any

import click

from graphtap.errors import GraphtapError

ERROR_STATUS = 2
# As a shell reports a command that Ctrl-C ended, and one whose reader has gone.
INTERRUPTED_STATUS, CLOSED_PIPE_STATUS = 130, 141


class CommandWithVerdict(click.Command):
    """A command whose status 1 is an answer. Python ends with that status on a bug too."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (GraphtapError, OSError, MemoryError, click.ClickException, click.exceptions.Exit):
            raise
        except Exception:
            traceback.print_exc()
            raise click.exceptions.Exit(ERROR_STATUS) from None


def width() -> int | None:
    """The terminal's width. Into a file or a pipe, nothing is shortened."""
    return shutil.get_terminal_size().columns if sys.stdout and sys.stdout.isatty() else None


def height() -> int:
    return shutil.get_terminal_size().lines


def show_table(lines: Sequence[str]) -> None:
    click.echo("\n".join([click.style(lines[0], bold=True), *lines[1:]]))


def show_notes(notes: Iterable[str], colour: str | None = None, *, err: bool = False) -> None:
    from graphtap.render.terminal import safe

    for note in notes:
        click.secho(safe(note), fg=colour, err=err)


def show_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=1, allow_nan=False))
