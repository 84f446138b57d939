"""Which positions of a tensor are padding.

A mask is an input of samples × tokens. Its token axis is followed through the graph, so each token
axis of each tensor has its own mask, or none. `source.axes.padding` answers for a model:

    padding.masks                    # every mask of the model
    padding.token_axes(value)        # [2, 3] for attention scores
    padding.masks_of(value)          # {2: mask, 3: mask}: the token axes that a mask fits
    padding.real_tokens(value, feeds)    # the same with arrays: samples × tokens, False at padding
    mask.real(array), mask.real_in_graph(builder)

`find_masks` decides which inputs are masks, and of which kind.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.graph.builder import Builder, Tensor
from graphtap.graph.facts import Array, DataType, rank_of, shape_of
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.axis_links import Axis, AxisLinks
from graphtap.graph.topology import name_of

# A mask that is added to attention scores hides a position with this number or a lower one.
HIDING = -100
_MASK_NAME = re.compile(r"(^|[_:./])(attention|attn|input)_?mask(:\d+)?$|^mask$", re.IGNORECASE)


@dataclass(frozen=True)
class Mask:
    """A model input of samples × tokens that marks the padding.

    A mask that multiplies is 0 at padding. An `additive` one is 0 at real tokens, and `HIDING` or
    lower at padding.
    """

    input: ir.Value
    additive: bool = False

    @property
    def name(self) -> str:
        return name_of(self.input)

    def real(self, array: Any) -> Array:
        """True at the real tokens of an array that was fed to this input."""
        array = np.asarray(array)
        return np.asarray(array > HIDING if self.additive else array != 0)

    def real_in_graph(self, builder: Builder) -> Tensor:
        """A boolean tensor that is true at the real tokens."""
        mask = builder[self.input]
        return mask.cast(DataType.FLOAT) > HIDING if self.additive else mask.cast(DataType.BOOL)


def find_masks(graph: ir.Graph) -> list[Mask]:
    """The masks among a graph's inputs: the first matrix with a name like `attention_mask`."""
    named = (value for value in graph.inputs if _MASK_NAME.search(name_of(value)))
    return [Mask(value) for value in named if rank_of(value) == 2][:1]


class Padding:
    """The masks of a graph whose facts are inferred, and the axes that each belongs to."""

    def __init__(
        self, graph: ir.Graph, links: AxisLinks, batch_axis: Callable[[ir.Value], int | None]
    ) -> None:
        self._graph, self._links, self._batch_axis = graph, links, batch_axis
        self.masks = find_masks(graph)

    def token_axes(self, value: ir.Value) -> list[int]:
        """The axes that run along the tokens of a mask, or along a part or a summary of them."""
        return [axis for axis in self._traced.get(value, ()) if axis != self._batch_axis(value)]

    def masks_of(self, value: ir.Value) -> dict[int, Mask]:
        """The mask of each token axis that still has one entry for each token of the input."""
        masks = {axis: self._traced[value][axis] for axis in self.token_axes(value)}
        return {axis: mask for axis, mask in masks.items() if _fits(mask, value, axis)}

    def real_tokens(self, value: ir.Value, feeds: Mapping[str, Any]) -> dict[int, Array]:
        """For each axis in `masks_of`, samples × tokens that is False at padding in these feeds.

        A decoder's mask starts with the tokens of its cache, so it can be longer than the axis.
        """
        masks = self.masks_of(value).items()
        return {axis: mask.real(feeds[mask.name]) for axis, mask in masks if mask.name in feeds}

    @functools.cached_property
    def _traced(self) -> dict[ir.Value, dict[int, Mask]]:
        found: dict[ir.Value, dict[int, Mask]] = {}
        for mask in self.masks:
            for value, axes in self._links.spread_with_size(self._seeds(mask)).items():
                for axis in axes:
                    found.setdefault(value, {}).setdefault(axis, mask)
        return found

    def _seeds(self, mask: Mask) -> list[Axis]:
        """The token axes of a mask and of the inputs that it describes."""
        # The mask may meet the tokens only in the attention scores, so start from both.
        shapes = {v: shape for v in self._graph.inputs if len(shape := shape_of(v) or ()) > 1}
        length = shapes.pop(mask.input)[1]
        described = [value for value, shape in shapes.items() if shape[1] == length]
        if not described and isinstance(length, dims.Sym):
            described = [v for v, shape in shapes.items() if isinstance(shape[1], dims.Sym)][:1]
        return [(value, 1) for value in (mask.input, *described)]


def _fits(mask: Mask, value: ir.Value, axis: int) -> bool:
    dim = (shape_of(value) or ())[axis]
    if isinstance(dim, int):
        return dim == (shape_of(mask.input) or ())[1]
    # A size that equals the dynamic sizes at two lengths is one of them, not a formula of them.
    lengths = [dims.evaluate(dim, {}, n) for n in (7, 10)]
    return dims.shown(dim) is not None and lengths == [7, 10]
