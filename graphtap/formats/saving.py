"""Writes a model as ONNX, or as an MXNet checkpoint."""

from __future__ import annotations

import re
from pathlib import Path

from graphtap.errors import InputError
from graphtap.formats.description import KEY
from graphtap.formats.files import check_distinct, check_writable
from graphtap.formats.mxnet import editing
from graphtap.formats.mxnet.checkpoint import description_path
from graphtap.formats.onnx import writing
from graphtap.formats.source import Source
from graphtap.graph.rewrites.prune import prune

_SYMBOL = "-symbol.json"


def files(source: Source, path: Path, described: bool = False) -> list[Path]:
    """The files that saving to `path` writes. Raises if they cannot or must not be written.

    `described` says that the model will have been given a description by then.
    """
    if path.suffix.lower() in (".json", ".params"):
        if source.native is None:
            raise InputError(f"{source.name} is an ONNX model, so give a path that ends in .onnx.")
        prefix = re.sub(r"(-symbol)?\.json$|(-\d+)?\.params$", "", path.name, flags=re.IGNORECASE)
        params = path.name if path.suffix.lower() == ".params" else f"{prefix}-0000.params"
        symbol = path.name if path.suffix.lower() == ".json" else prefix + _SYMBOL
        if not symbol.endswith(_SYMBOL):
            raise InputError(f"MXNet finds a checkpoint by its name. Write to {prefix}{_SYMBOL}.")
        written = [path.with_name(symbol), path.with_name(params)]
        _check_no_later_epoch(written[1], prefix, source)
        if described or KEY in source.standard.metadata_props:
            written.append(description_path(written[0]))
    else:
        written = writing.files(source.standard, path)
    check_distinct(written)
    for file in written:
        check_writable(file, source.files)
    return written


def _check_no_later_epoch(params: Path, prefix: str, source: Source) -> None:
    """Refuse to write beside a later epoch, since loading would take that one's weights."""
    pattern = re.compile(re.escape(prefix) + r"-([0-9]+)\.params")
    own = int(match[1]) if (match := pattern.fullmatch(params.name)) else -1
    for file in sorted(params.parent.iterdir()) if params.parent.is_dir() else ():
        if (match := pattern.fullmatch(file.name)) and int(match[1]) > own:
            check_writable(params.with_name(prefix + _SYMBOL), source.files)
            raise InputError(
                f"{file} is there already, and would be loaded in place of {params.name}. Choose "
                "another name."
            )


def save(source: Source, path: Path) -> None:
    """Write ONNX, or for `NAME-symbol.json` an MXNet symbol and `NAME-0000.params`."""
    written = files(source, path)
    if written[0].name.endswith(_SYMBOL):
        editing.write(source, *written[:2])
        return
    if source.native is not None:
        graph = source.standard.clone().graph
        prune(graph)
        source.verify(graph)
    writing.write(source.standard, path)
