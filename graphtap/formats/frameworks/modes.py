"""Which layers work differently in training mode, and the notes that say so."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Sequence
from typing import Any

from graphtap.errors import listing
from graphtap.support.notes import Note, NoteKind

# What the frameworks call a dropout's rate.
_RATES = ("p", "rate")
# They read the mode only to choose a faster kernel.
_INDIFFERENT = ("torch.nn.modules.transformer",)


def mode_matters(layer: Any) -> bool:
    """Whether a PyTorch or MLX layer's own code reads its mode, and its settings let that count."""
    kind: type = type(layer)
    if not _reads_mode(kind) or getattr(layer, "track_running_stats", True) is False:
        return False
    numbers = {name: x for name, x in vars(layer).items() if type(x) in (int, float)}
    rates = [x for name, x in numbers.items() if "drop" in name.lower()]
    if "drop" in kind.__name__.lower():
        rates += [numbers[name] for name in _RATES if name in numbers]
        # MLX stores the share that is kept.
        rates += [1 - numbers["_p_1"]] if "_p_1" in numbers else []
    return any(rates) or not rates


@functools.lru_cache(maxsize=1024)
def _reads_mode(kind: type) -> bool:
    own = [
        base
        for base in kind.__mro__
        if base.__module__ not in (*_INDIFFERENT, "torch.nn.modules.module", "mlx.nn.layers.base")
    ]
    members = (item for base in own for name, item in vars(base).items() if name != "train")
    codes = [inspect.unwrap(item).__code__ for item in members if inspect.isfunction(item)]
    while codes:
        code = codes.pop()
        if "training" in code.co_names:
            return True
        codes += filter(inspect.iscode, code.co_consts)
    return False


def turned_off(model: str, layers: Sequence[str], flags: Iterable[str] = ()) -> list[str]:
    """A note that `layers` were in training mode, or that `flags` overrode their defaults."""
    notes = []
    if layers:
        notes.append(
            f"{model} is in training mode, which was turned off at {listing(layers, 3)}, so the "
            "model itself gives other values. Call its `eval()`, or record it as it is with "
            "`training=True`."
        )
    if given := listing(flags):
        notes.append(
            f"{model} trains by default, and was called with {given}, so a plain call gives other "
            "values. Pass that yourself, or record it as it is with `training=True`."
        )
    return [Note(note, NoteKind.MODE) for note in notes]


def left_on(model: str, layers: Sequence[str]) -> list[str]:
    """A note that values were recorded with `layers` in training mode."""
    text = (
        f"{model} ran in training mode at {listing(layers, 3)}, so its values may be random, or "
        "depend on the rest of the batch."
    )
    return [Note(text, NoteKind.MODE)] if layers else []
