"""A pair of corresponding tensors, one from each side."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.base import Activations
from graphtap.analysis.diff.pairing.layouts import LayoutChange, layouts
from graphtap.graph.facts import Array


@dataclass(frozen=True)
class TensorPair:
    """A tensor of the candidate, its partner in the reference, and the layout change between them.

    `layout` turns the partner into the tensor's layout. It is None where none applies.
    """

    tensor: str
    partner: str
    layout: LayoutChange | None = None

    def partner_value(self, reference: Activations) -> Any:
        """The partner's value, in the layout of the tensor."""
        value = reference.values[self.partner]
        return value if self.layout is None else self.layout.apply(value)

    def refitted(self, ref: Any, cand: Any) -> TensorPair:
        """The pair for another batch, in which the partner is `ref` and the tensor is `cand`.

        The sizes may differ from those that `layout` was chosen for, so it is chosen again.
        """
        if self.layout is None or not isinstance(ref, np.ndarray):
            return self
        ways = layouts(ref.shape, np.shape(cand)) if ref.size else ()
        if self.layout in ways:
            return self
        if not self.layout.reorders:
            return replace(self, layout=next((way for way in ways if not way.reorders), None))
        best = min(ways, key=lambda way: measure.error(way.apply(ref), cand), default=None)
        return replace(self, layout=best)

    def laid_out_like(self, ref: Any, cand: Any) -> Any:
        """The partner's value `ref` from another batch, in the layout of the tensor's `cand`."""
        layout = self.refitted(ref, cand).layout
        return ref if layout is None or not isinstance(ref, np.ndarray) else layout.apply(ref)

    def to_partner_layout(self, value: Array, reference: Activations) -> Array:
        """Convert an array from the layout of the tensor to that of the partner."""
        shape = reference.values[self.partner].shape
        return value if self.layout is None else self.layout.inverse(shape).apply(value)
