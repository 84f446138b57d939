"""Finds an image's patches among a transformer's tokens, and puts them back in their grid."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from graphtap.analysis.structure.compute import shape_at
from graphtap.errors import InputError
from graphtap.graph import facts, operators, topology
from graphtap.model import Model

# Class, distillation and register tokens, which come before the patches.
_MOST_EXTRA_TOKENS = 16


@dataclass(frozen=True)
class Patches:
    """The tokens from `start` on are a grid of patches. Sizes are numbers or expressions."""

    start: int
    rows: Any
    columns: Any
    # The feature map that has the same grid, if there is one.
    feature_map: str | None = None

    def on_grid(self, x: Any) -> Any:
        """Samples × channels × tokens, as samples × channels × rows × columns."""
        own = x[:, :, self.start : self.start + self.rows * self.columns]
        return own.reshape(x.shape[0], x.shape[1], self.rows, self.columns)

    def for_any_image(self, model: Model) -> Patches:
        """The same, with the sizes of the grid as expressions."""
        if self.feature_map is None:
            raise InputError(
                "the grid of patches depends on the image's size in a way that is not known. Use "
                "`--method gradient`, or export the model for one size."
            )
        rows, columns = (model[self.feature_map].shape or ())[2:]
        return replace(self, rows=rows, columns=columns)


def find_patches(
    nodes: Sequence[ir.Node], sizes: Mapping[str, int], tokens: int, image: tuple[int, ...]
) -> Patches | None:
    """The patches among so many tokens, for an image of this height and width."""
    starts, most = _starts(nodes, sizes, tokens), min(_MOST_EXTRA_TOKENS, tokens // 4)
    for grid in _grids(nodes, sizes, *image):
        count = grid.rows * grid.columns
        if count in starts or 0 <= tokens - count <= most:
            return replace(grid, start=starts.get(count, tokens - count))
    return None


def _grids(
    nodes: Sequence[ir.Node], sizes: Mapping[str, int], height: int, width: int
) -> Iterator[Patches]:
    """The grids that the tokens could have, the likeliest first."""
    maps = [n.outputs[0] for n in reversed(nodes) if operators.family(n.op_type) == "conv"]
    # Later stages may merge neighbours.
    for k in range(5):
        for value in maps:
            match shape_at(value, sizes):
                case (_, _, int(rows), int(columns)):
                    yield Patches(0, -(-rows >> k), -(-columns >> k), None if k else value.name)
    common = math.gcd(height, width)
    yield from (Patches(0, height // p, width // p) for p in range(1, common + 1) if not common % p)
    yield from (Patches(0, -(-height >> k), -(-width >> k)) for k in range(1, 7))


def _starts(nodes: Sequence[ir.Node], sizes: Mapping[str, int], tokens: int) -> dict[int, int]:
    """Where the graph joins the tokens from parts, the start of each part by its length.

    YOLOS puts its detection tokens after the patches. A part that follows from the image counts.
    """
    from_image: set[ir.Value] = set()
    for node in nodes:
        inputs = topology.inputs_of(node)
        if node.op_type == "Concat" and sum(x in from_image for x in inputs) == 1:
            axis, shapes = facts.attribute(node, "axis"), [shape_at(x, sizes) for x in inputs]
            lengths = [(shape[axis] or 0) if shape and len(shape) == 3 else 0 for shape in shapes]
            if sum(lengths) == tokens:
                place = [x in from_image for x in inputs].index(True)
                return {lengths[place]: sum(lengths[:place])}
        if operators.family(node.op_type) == "conv" or not from_image.isdisjoint(inputs):
            from_image.update(filter(facts.is_float, node.outputs))
    return {}
