"""One head's attention weights, packed small enough for a page. `maps.js` unpacks them.

A weight is a 16-bit code for its first four significant digits, so every digit shown is right.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass

import numpy as np

from graphtap.graph.facts import Array

_ZERO, _LEFT_OUT, _FIRST, _NAN = 0, 1, 2, 65535
# The code `_FIRST` is 1.000e-7, and each power of ten has the digits 1000 to 9999.
_LEAST_EXPONENT, _PER_DECADE = -7, 9000


@dataclass(frozen=True)
class PackedHead:
    """`codes` are deflated, high bytes first. Weights that were left out are at most `floor`."""

    codes: bytes
    floor: float


def pack(weights: Array, most: int) -> PackedHead:
    """A head's weights. If more than `most` are not zero, only the `most` largest are kept."""
    x = weights.ravel()
    floor = 10.0**_LEAST_EXPONENT
    if (large := x[x > floor]).size > most:
        floor = float(np.partition(large, -most - 1)[-most - 1])
    codes = np.where(x > 0, _LEFT_OUT, _ZERO).astype(np.uint16)
    finite = np.isfinite(x)
    is_kept = finite & (x > floor)
    kept = x[is_kept].astype(np.float64)
    exponents = np.floor(np.log10(kept))
    digits = np.rint(kept * 10 ** (3 - exponents))
    steps = (exponents - _LEAST_EXPONENT) * _PER_DECADE + digits - 1000
    codes[is_kept] = np.clip(_FIRST + steps, _FIRST, _NAN - 1)
    codes[~finite] = _NAN
    planes = np.concatenate([codes >> 8, codes & 255]).astype(np.uint8)
    return PackedHead(zlib.compress(planes.tobytes()), floor)
