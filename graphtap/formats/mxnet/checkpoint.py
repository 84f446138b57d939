"""Finds the symbol and the weights that a path stands for."""

from __future__ import annotations

import os
import re
from pathlib import Path

from graphtap.errors import ModelError, listing
from graphtap.formats.files import head

_SYMBOL = "-symbol.json"


def is_checkpoint(path: Path) -> bool:
    if path.suffix.lower() in (".json", ".params"):
        return True
    return not os.path.isfile(path) and os.path.isfile(f"{path}{_SYMBOL}")


def description_path(symbol: Path) -> Path:
    """The file that holds a checkpoint's classes and preprocessing."""
    return symbol.with_name(f"{_prefix(symbol)}-graphtap.json")


def _prefix(symbol: Path) -> str:
    return re.sub(r"[-_.]symbol$", "", symbol.stem)


def locate(path: Path, epoch: int | None, weighted: bool) -> tuple[Path, Path | None]:
    """The symbol's file and the weights' file. With `weighted`, no weights are looked for."""
    if path.suffix.lower() == ".params":
        symbol = path.with_name(re.sub(r"-\d+$", "", path.stem) + _SYMBOL)
        head(path, ModelError)
        if not os.path.exists(symbol):
            raise ModelError(
                f"{path} holds weights but no graph, and {symbol.name} is not beside it. Give the "
                "symbol's .json file, and this one as `--weights` (`weights=` in Python)."
            )
        if epoch is None:
            return symbol, None if weighted else path
    else:
        symbol = path if path.suffix.lower() == ".json" else Path(f"{path}{_SYMBOL}")
    if weighted or not os.path.isfile(symbol):
        return symbol, None
    prefix = _prefix(symbol)
    pattern = re.compile(re.escape(prefix) + r"-([0-9]+)\.params")
    matches = ((pattern.fullmatch(file.name), file) for file in sorted(symbol.parent.iterdir()))
    epochs = {int(match[1]): file for match, file in matches if match}
    if epoch is not None and epoch not in epochs:
        there = f"There are the epochs {listing(sorted(epochs))}" if epochs else "There is none"
        raise ModelError(f"there is no .params file of epoch {epoch} beside {symbol}. {there}.")
    if epochs:
        return symbol, epochs[max(epochs) if epoch is None else epoch]
    plain = symbol.with_name(f"{prefix}.params")
    return symbol, plain if plain.exists() else None
