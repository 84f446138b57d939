"""Checks a command's outputs against the files that its arguments name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from graphtap.datasets.dataset import Dataset
    from graphtap.formats.source import Source

# The parameters, of any command, whose values may name a file that is read.
_READ = (
    *("path", "a", "b", "weights", "weights_b", "custom_ops", "inputs", "patches", "baseline"),
    *("data", "labels", "tokenizer", "names", "validation", "validation_labels"),
)


def check(
    files: Sequence[Path | None],
    sources: Iterable[Source],
    data: Dataset | None = None,
    *,
    metrics: str | None = None,
    masks: str | None = None,
    store: Path | None = None,
) -> None:
    """Fail before the work is done, if an output cannot or must not be written."""
    from graphtap.formats.files import check_writable

    written = [file for file in files if file is not None]
    for file in written:
        check_writable(file)
    # Its folder may be the store, which does not exist yet.
    written += [] if metrics is None else [Path(metrics)]
    pictures = [] if masks is None else [Path(masks)]
    if written or pictures or store:
        from graphtap.runs.outputs import check_outputs

        check_outputs(written, sources, data, pictures=pictures, store=store, inputs=_named())


def _named() -> Iterator[Path]:
    parameters = click.get_current_context().params
    for value in map(parameters.get, _READ):
        for text in filter(None, value if isinstance(value, tuple) else [value]):
            # In NAME=FILE, both parts can hold `=`.
            parts = str(text).split("=")
            ends = ("=".join(parts[start:]) for start in range(len(parts)))
            yield from map(Path, filter(None, ends))
