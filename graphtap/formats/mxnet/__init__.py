"""MXNet checkpoints and live MXNet objects."""

from __future__ import annotations

import operator
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from graphtap.errors import InputError, ModelError
from graphtap.formats.files import head
from graphtap.formats.mxnet.checkpoint import description_path, is_checkpoint, locate
from graphtap.formats.mxnet.library import import_mxnet
from graphtap.formats.mxnet.live import is_live, snapshot, to_weights
from graphtap.formats.mxnet.params import read_params
from graphtap.formats.mxnet.symbol import parse_symbol
from graphtap.formats.source import Source
from graphtap.support.memory import check_fits

__all__ = ["read", "recognises"]

# Parsed JSON takes about this many times the room of its text.
_JSON_GROWTH = 30


def recognises(source: Any) -> bool:
    """Whether `source` is a symbol's or its weights' file, their prefix, or a live object."""
    if isinstance(source, str | os.PathLike):
        return is_checkpoint(Path(source))
    return "mxnet" in sys.modules and is_live(source)


def read(
    source: Any,
    example: Any = None,
    *,
    weights: Any = None,
    epoch: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    random_weights: bool = False,
    on_mxnet: bool = False,
) -> Source:
    """Read a checkpoint or a live object. `on_mxnet` says that MXNet itself will run it.

    The shapes of the inputs are those of `example`, else `shapes`, else ones that fit.
    """
    from graphtap.formats.mxnet.oracle import ask_mxnet
    from graphtap.formats.mxnet.reading import SymbolReader

    if epoch is not None and (weights is not None or not isinstance(source, str | os.PathLike)):
        raise InputError("`epoch` picks a checkpoint's .params file, so it does not apply here.")
    if on_mxnet:
        import_mxnet()
    files, bound, arrays, description = [], {}, None, None
    if isinstance(source, str | os.PathLike):
        path, found = locate(Path(source), epoch, weighted=weights is not None)
        head(path, ModelError)
        check_fits(path.stat().st_size * _JSON_GROWTH, f"reading {path}")
        symbol, weights = parse_symbol(path.read_bytes(), str(path)), found or weights
        files.append(path)
    else:
        taken = snapshot(source, example)
        symbol = parse_symbol(taken.json, f"the {type(source).__name__}")
        bound, arrays = taken.shapes, taken.weights
    if isinstance(weights, str | os.PathLike):
        files.append(Path(weights))
        arrays = read_params(Path(weights))
    elif weights is not None:
        arrays = to_weights(weights)
    if isinstance(source, str | os.PathLike) and (beside := description_path(path)).is_file():
        description = beside.read_text("utf-8-sig", "replace")
        files.append(beside)
    oracle = ask_mxnet if on_mxnet else None
    reader = SymbolReader(symbol, arrays, files, random_weights, oracle, description)
    return reader.read({**bound, **_checked(shapes), **reader.shapes_of(example)})


def _checked(shapes: Mapping[str, Sequence[int]] | None) -> dict[str, tuple[int, ...]]:
    try:
        found = {name: tuple(map(operator.index, s)) for name, s in dict(shapes or {}).items()}
        if all(0 < size < 2**31 for shape in found.values() for size in shape):
            return found
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"shapes maps input names to positive sizes, as in {{'data': (1, 3, 224, 224)}}, not "
        f"{shapes!r:.80}."
    )
