"""Small pictures of one sample's feature maps and attention maps."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from graphtap.analysis.report.packed_weights import PackedHead, pack
from graphtap.graph.facts import Array

_MOST_CHANNELS, _MOST_HEADS = 8, 32
_SIDE, _ATTENTION_SIDE, _STRIP = 56, 128, (48, 128)
# The attention weights that a page holds, over all layers. Each takes up to about 3 bytes.
_MOST_WEIGHTS = 3_000_000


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
    # The rows and columns of a map before it was shrunk.
    full_size: tuple[int, ...]
    # The names of the rows and of the columns, where they have any.
    labels: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())
    # For attention, each head's weights at full size.
    heads: tuple[PackedHead, ...] = ()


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
        labels = tuple(map(str, rows)), ()
        return Tiles("sequence", _shrunk(x[None, rows], _STRIP), (0,), len(x), x.shape, labels)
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
    return Tiles("features", _shrunk(x[chosen], size), tuple(chosen.tolist()), len(x), x.shape[1:])


def attention_maps(
    heads: Array, labels: tuple[tuple[str, ...], tuple[str, ...]], layers: int
) -> Tiles | None:
    """One sample's attention, given as heads × queries × keys, in one of so many `layers`."""
    if not heads.size:
        return None
    maps = _float32(heads[:_MOST_HEADS])
    packed = tuple(pack(head, _MOST_WEIGHTS // (layers * len(maps))) for head in maps)
    # A mean would dim a single strong pair.
    for axis, count in enumerate(heads.shape[1:], 1):
        starts = np.arange(0, count, math.ceil(count / _ATTENTION_SIDE))
        maps = np.maximum.reduceat(maps, starts, axis)
    numbers = tuple(range(len(maps)))
    return Tiles("attention", maps, numbers, len(heads), heads.shape[1:], labels, packed)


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
