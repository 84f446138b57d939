"""Numbers as colours, and small pictures as text that a page can hold."""

from __future__ import annotations

import base64
import io
from typing import TYPE_CHECKING

import numpy as np

from graphtap.graph.facts import Array

if TYPE_CHECKING:
    from PIL import Image

# Both keep their order in grey and for colour-blind readers.
RISING = ("#0b0724", "#4a1170", "#a62c62", "#ea6428", "#fbb81c", "#fcfdb0")
SIGNED = ("#1a5296", "#6aa6d0", "#ffffff", "#ee8a68", "#b01c2a")
# Neither scale comes near these two.
NAN, INFINITE = (0, 200, 83), (0, 229, 255)


def coloured(shares: Array, scale: tuple[str, ...]) -> Array:
    """RGB on a new last axis, for numbers from 0 to 1."""
    stops = np.array([list(bytes.fromhex(stop[1:])) for stop in scale])
    places = np.linspace(0, 1, len(scale))
    parts = [np.interp(shares, places, stops[:, part]) for part in range(3)]
    rgb: Array = np.rint(np.stack(parts, -1)).astype(np.uint8)
    return rgb


def data_url(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
