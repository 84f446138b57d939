"""Leaves out of errors the copies of a sample that fill up a fixed batch.

Both sides run the same padded batch, even if one takes any size. A tensor that mixes samples, or a
scale that a quantiser finds for the whole batch, would otherwise differ through no fault of B's.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphtap.errors import listing
from graphtap.formats.source import Source
from graphtap.graph.facts import Array
from graphtap.inputs.sample_axis import traced_layout


@dataclass
class BatchPadding:
    """The padding of a batch of `size` samples, of which the first `real` are the user's.

    The default is a batch without padding.
    """

    size: int = 0
    real: int = 0
    # The tensors that kept their padding, since the graph does not show their sample axis.
    kept_in: dict[str, None] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.real < self.size

    def removed(self, source: Source, name: str, value: Any) -> Any:
        """A value in the layout of the tensor `name`, with only its real samples."""
        if not self or not isinstance(value, np.ndarray):
            return value
        if (layout := traced_layout(source, name, value)) is not None:
            length = value.shape[layout.axis]
            if length == self.size or (layout.merged and length % self.size == 0):
                return layout.take(value, self.size, np.arange(self.real))
        self.kept_in[name] = None
        return value

    def restored(self, source: Source, name: str, array: Array) -> Array:
        """The inverse of `removed`, with zeros for the padding."""
        if not self or name in self.kept_in or not (layout := traced_layout(source, name, array)):
            return array
        shape = list(array.shape)
        shape[layout.axis] = shape[layout.axis] // self.real * self.size
        result = np.zeros(shape, array.dtype)
        result.put(self.removed(source, name, np.arange(result.size).reshape(shape)), array)
        return result

    @property
    def notes(self) -> list[str]:
        note = (
            "A fixed batch was filled up with copies of its last sample. These tensors have no "
            f"known sample axis, so their errors include the copies: {listing(self.kept_in, 3)}."
        )
        return [note] if self.kept_in else []
