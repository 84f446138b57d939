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

    `maps` is pictures × rows × columns, shrunk; `numbers` are their channels or heads.
    """

    kind: str
    maps: Array
    numbers: tuple[int, ...]
    # How many channels or heads there are.
    count: int


def feature_maps(sample: Array) -> Tiles | None:
    """Thumbnails of the channels that vary most in `sample`, which has its channels first."""
    x = _finite(sample)
    x = x.reshape(len(x), *(size for size in x.shape[1:] if size != 1))
    if x.ndim == 2 and x.size:
        return Tiles("sequence", _shrunk(x[None], _STRIP, False), (0,), len(x))
    # A volume is cut through its middle.
    x = x[:, x.shape[1] // 2] if x.ndim == 4 and x.size else x
    if x.ndim != 3 or not x.size:
        return None
    with np.errstate(all="ignore"):
        chosen = np.sort(np.argsort(-x.std((1, 2)), kind="stable")[:_MOST_CHANNELS])
    zoom = min(_SIDE / max(x.shape[1:]), 1)
    size = max(round(x.shape[1] * zoom), 1), max(round(x.shape[2] * zoom), 1)
    return Tiles("features", _shrunk(x[chosen], size, True), tuple(chosen.tolist()), len(x))


def attention_maps(heads: Array) -> Tiles | None:
    """Thumbnails of one sample's attention, given as heads × queries × keys."""
    if not heads.size:
        return None
    maps = _shrunk(_finite(heads[:_MOST_HEADS]), (_ATTENTION_SIDE, _ATTENTION_SIDE), True)
    return Tiles("attention", maps, tuple(range(len(maps))), len(heads))


def _finite(x: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.nan_to_num(x.astype(np.float32), posinf=0, neginf=0)


def _shrunk(maps: Array, size: tuple[int, int], averaged: bool) -> Array:
    """`maps` at no more than `size`. Rows are picked unless `averaged`, as channels must be."""
    for axis, wanted in enumerate(size, 1):
        count = maps.shape[axis]
        if count <= wanted:
            continue
        starts = np.arange(wanted) * count // wanted
        if averaged or axis == 2:
            lengths = np.diff([*starts, count]).reshape(-1, *[1] * (2 - axis))
            maps = np.add.reduceat(maps, starts, axis, np.float64) / lengths
        else:
            maps = maps.take(starts, axis)
    return maps.astype(np.float32)
