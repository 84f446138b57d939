"""Small pictures of one sample's feature maps and attention maps."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphtap.graph.facts import Array

_MOST_CHANNELS, _MOST_HEADS = 8, 32
_SIDE, _ATTENTION_SIDE, _STRIP = 56, 96, (48, 128)


@dataclass(frozen=True)
class Tiles:
    """The thumbnails of one tensor.

    `maps` is pictures × rows × columns, shrunk; `numbers` are their channels or heads. NaN and
    infinity stay, and fill the cell that they fall in.
    """

    kind: str
    maps: Array
    numbers: tuple[int, ...]
    # How many channels or heads there are.
    count: int


def feature_maps(sample: Array) -> Tiles | None:
    """Thumbnails of the channels that vary most in `sample`, which has its channels first.

    Channels with a NaN or an infinity come before all others.
    """
    x = _float32(sample)
    x = x.reshape(len(x), *(size for size in x.shape[1:] if size != 1))
    if x.ndim == 2 and x.size:
        groups = np.array_split(np.arange(len(x)), min(len(x), _STRIP[0]))
        faulty: Array = np.asarray(~np.isfinite(x).all(1))
        rows = [group[faulty[group].argmax()] for group in groups]
        return Tiles("sequence", _shrunk(x[None, rows], _STRIP), (0,), len(x))
    if x.ndim == 4 and x.size:
        # A volume is cut through its middle, unless that would hide a NaN or an infinity.
        faulty, middle = np.asarray(~np.isfinite(x).all((0, 2, 3))), x.shape[1] // 2
        x = x[:, int(faulty.argmax()) if faulty.any() and not faulty[middle] else middle]
    if x.ndim != 3 or not x.size:
        return None
    with np.errstate(all="ignore"):
        spread = np.nan_to_num(x.std((1, 2)), nan=np.inf)
    chosen = np.sort(np.argsort(-spread, kind="stable")[:_MOST_CHANNELS])
    zoom = min(_SIDE / max(x.shape[1:]), 1)
    size = max(round(x.shape[1] * zoom), 1), max(round(x.shape[2] * zoom), 1)
    return Tiles("features", _shrunk(x[chosen], size), tuple(chosen.tolist()), len(x))


def attention_maps(heads: Array) -> Tiles | None:
    """Thumbnails of one sample's attention, given as heads × queries × keys."""
    if not heads.size:
        return None
    maps = _shrunk(_float32(heads[:_MOST_HEADS]), (_ATTENTION_SIDE, _ATTENTION_SIDE))
    return Tiles("attention", maps, tuple(range(len(maps))), len(heads))


def _float32(x: Array) -> Array:
    if x.dtype == np.float64:
        largest = np.finfo(np.float32).max
        x = np.where(np.isinf(x), x, x.clip(-largest, largest))
    return x.astype(np.float32, copy=False)


def _shrunk(maps: Array, size: tuple[int, int]) -> Array:
    """`maps` averaged down to no more than `size`."""
    # Infinities of both signs would add up to NaN.
    maps = np.where(np.isinf(maps), np.inf, maps)
    for axis, wanted in enumerate(size, 1):
        if (count := maps.shape[axis]) > wanted:
            starts = np.arange(wanted) * count // wanted
            lengths = np.diff([*starts, count]).reshape(-1, *[1] * (2 - axis))
            maps = np.add.reduceat(maps, starts, axis, np.float64) / lengths
    return maps.astype(np.float32)
