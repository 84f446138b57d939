"""A report's thumbnails, as the data that `maps.js` shows and enlarges."""

from __future__ import annotations

import base64
from typing import Any

import numpy as np
from PIL import Image

from graphtap.analysis.report.thumbnails import Tiles
from graphtap.graph.facts import Array
from graphtap.render import words
from graphtap.render.colours import INFINITE, NAN, RISING, SIGNED, coloured, data_url
from graphtap.render.terminal import safe

_SHADES = 63
COLOURS = {
    "rising": coloured(np.linspace(0, 1, 256), RISING).tolist(),
    "signed": coloured(np.linspace(0, 1, _SHADES), SIGNED).tolist(),
    "nan": NAN,
    "infinite": INFINITE,
}


def input_image(pixels: Array) -> str:
    pixels = np.where(np.isnan(pixels), NAN, np.where(np.isinf(pixels), INFINITE, pixels))
    image = Image.fromarray(pixels.astype(np.uint8))
    image.thumbnail((160, 160))
    return data_url(image)


def strip(tiles: Tiles) -> dict[str, Any]:
    """A tensor's thumbnails as one strip. Each has its own scale, with one colour for zero."""
    nans, infinities = np.isnan(tiles.maps), np.isinf(tiles.maps)
    maps = np.where(nans | infinities, 0, tiles.maps).astype(np.float64)
    signed = tiles.kind != "attention" and bool(maps.min() < -0.05 * maps.max())
    peaks = np.abs(maps).max((1, 2), keepdims=True)
    shares = maps / np.where(peaks > 0, peaks, 1)
    shares = shares / 2 + 0.5 if signed else np.maximum(shares, 0)
    # Most attention goes to a few tokens, which would leave the rest black.
    shares = np.sqrt(shares) if tiles.kind == "attention" else shares
    shades = np.select([nans, infinities], [_SHADES, _SHADES + 1], np.rint(shares * (_SHADES - 1)))
    image = Image.fromarray(np.hstack(list(shades)).astype(np.uint8))
    scale = coloured(np.linspace(0, 1, _SHADES), SIGNED if signed else RISING)
    image.putpalette(scale.tobytes() + bytes(NAN + INFINITE))
    colours = "Red is positive, blue negative" if signed else "Black is 0"
    colours += ", green NaN" if nans.any() else ""
    colours += ", cyan infinite" if infinities.any() else ""
    what = _subject(tiles, bool(nans.any() or infinities.any()))
    return {
        "url": data_url(image),
        "kind": tiles.kind,
        "numbers": tiles.numbers,
        "size": maps.shape[1:],
        "full": tiles.full_size,
        "peaks": [float(f"{peak:.4g}") for peak in peaks.ravel()],
        "signed": signed,
        "nan": nans.any((1, 2)).tolist(),
        "infinite": infinities.any((1, 2)).tolist(),
        "labels": [list(map(safe, labels)) for labels in tiles.labels],
        "heads": [[base64.b64encode(h.codes).decode(), h.floor] for h in tiles.heads],
        "caption": f"{what}. First sample. {colours}. A click enlarges.",
    }


def _subject(tiles: Tiles, has_faults: bool) -> str:
    shown = len(tiles.numbers)
    if tiles.kind == "attention":
        return f"Attention of {_part(shown, tiles.count, 'head')}: rows attend to columns"
    if tiles.kind == "sequence":
        return f"{_part(tiles.maps.shape[1], tiles.count, 'channel')} down, positions across"
    chosen = "are not finite or vary most" if has_faults else "vary most"
    return _part(shown, tiles.count, "channel") + (
        f", those that {chosen}" if shown < tiles.count else ""
    )


def _part(shown: int, count: int, noun: str) -> str:
    return (f"{shown} of " if shown < count else "") + words.several(count, noun)
